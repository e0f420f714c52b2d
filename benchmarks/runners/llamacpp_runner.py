"""llama.cpp through its C API, with the continuous batching that its own server does."""

import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import llama_cpp as llama
import numpy as np

from benchmarks.machine import usable_cores
from benchmarks.runners.base import Completion, Runner
from benchmarks.workloads import MAX_CONCURRENT_REQUESTS, TEMPERATURE, TOP_P, Request

TOKENS_PER_CALL = 2048  # llama.cpp's default, which it splits further by itself


@dataclass
class _Sequence:
    unfed: list[int]
    output_length: int
    position: int = 0
    completion: Completion = field(default_factory=Completion)


class LlamaCppRunner(Runner):
    def __init__(self, folder: Path, weight_format: str, device: str) -> None:
        llama.llama_backend_init()
        params = llama.llama_model_default_params()
        self._model = llama.llama_model_load_from_file(bytes(folder / "model.gguf"), params)
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {folder}")
        self._vocabulary_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        self._batch = llama.llama_batch_init(TOKENS_PER_CALL, 0, 1)
        self._sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        llama.llama_sampler_chain_add(self._sampler, llama.llama_sampler_init_temp(TEMPERATURE))
        llama.llama_sampler_chain_add(self._sampler, llama.llama_sampler_init_top_p(TOP_P, 1))
        llama.llama_sampler_chain_add(self._sampler, llama.llama_sampler_init_dist(0))
        self._context = None
        self.description = f"llama-cpp-python {llama.__version__} built for this CPU, {weight_format}, flash attention"

    def prepare(self, requests: list[Request]) -> None:
        if self._context:
            llama.llama_free(self._context)
        longest = max(len(request.prompt) + request.output_length for request in requests)
        params = llama.llama_context_default_params()
        params.n_seq_max = min(len(requests), MAX_CONCURRENT_REQUESTS)
        params.n_ctx = params.n_seq_max * -(-longest // 256) * 256
        params.n_batch = TOKENS_PER_CALL
        params.n_threads = params.n_threads_batch = usable_cores()
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        # A shared cache makes each sequence scan the others' cells: much slower on `mixed` and `long`.
        params.kv_unified = False
        self._context = llama.llama_init_from_model(self._model, params)
        if not self._context:
            raise RuntimeError("llama.cpp could not create a context")

    def generate(self, requests: list[Request], sampled: bool) -> list[Completion]:
        sequences = [_Sequence(request.prompt, request.output_length) for request in requests]
        waiting = deque(sequences)
        running: dict[int, _Sequence] = {}
        while waiting or running:
            for slot in range(llama.llama_n_seq_max(self._context)):
                if waiting and slot not in running:
                    running[slot] = waiting.popleft()
            logit_rows = self._fill_batch(running)
            if status := llama.llama_decode(self._context, self._batch):
                raise RuntimeError(f"llama_decode returned {status}")
            for slot, row in logit_rows.items():
                sequence = running[slot]
                sequence.unfed = [self._choose_token(row, sampled, sequence.completion)]
                sequence.completion.extend(1, time.monotonic())
                if sequence.completion.length == sequence.output_length:
                    llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), slot, -1, -1)
                    del running[slot]
        return [sequence.completion for sequence in sequences]

    def _fill_batch(self, running: dict[int, _Sequence]) -> dict[int, int]:
        """Returns the row of logits for each slot that gets a new token from this batch."""
        batch, row, logit_rows = self._batch, 0, {}
        # In slot order, because llama.cpp computes only consecutive slots together.
        for slot, sequence in sorted(running.items()):
            chunk = sequence.unfed[: TOKENS_PER_CALL - row]
            sequence.unfed = sequence.unfed[len(chunk) :]
            for token in chunk:
                batch.token[row], batch.pos[row], batch.logits[row] = token, sequence.position, False
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, slot
                sequence.position += 1
                row += 1
            if chunk and not sequence.unfed:
                batch.logits[row - 1] = True
                logit_rows[slot] = row - 1
        batch.n_tokens = row
        return logit_rows

    def _choose_token(self, row: int, sampled: bool, completion: Completion) -> int:
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, row), (self._vocabulary_size,))
        if not sampled:
            return int(logits.argmax())  # faster than llama.cpp's greedy sampler, which copies the row
        token = llama.llama_sampler_sample(self._sampler, self._context, row)
        shifted = logits - logits.max()
        log_prob = shifted[token] - np.log(np.exp(shifted).sum())
        completion.log_prob_count += int(np.isfinite(log_prob))
        return token
