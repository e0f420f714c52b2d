"""llama.cpp through its C API, with the continuous batching that its own server does."""

import time
from collections import deque
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from benchmarks.machine import usable_cores
from benchmarks.runners.base import Completion, Runner
from benchmarks.workloads import MAX_CONCURRENT_REQUESTS, Decoding, Request

TOKENS_PER_CALL = 2048  # llama.cpp's default, which it splits further by itself
LOOKUP_NGRAM = 3
LOOKUP_DRAFT_LENGTH = 3


@dataclass
class _Sequence:
    unfed: list[int]
    output_length: int
    position: int = 0
    completion: Completion = field(default_factory=Completion)


@cache
def _sampler(decoding: Decoding) -> Any:
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_temp(decoding.temperature))
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_top_p(decoding.top_p, 1))
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_dist(0))
    return chain


class LlamaCppRunner(Runner):
    def __init__(self, folder: Path, weight_format: str, device: str) -> None:
        llama.llama_backend_init()
        params = llama.llama_model_default_params()
        params.load_mode = llama.LLAMA_LOAD_MODE_NONE  # read, since a mapped file gets no huge pages
        self._model = llama.llama_model_load_from_file(bytes(folder / "model.gguf"), params)
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {folder}")
        self._vocabulary_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        self._batch = llama.llama_batch_init(TOKENS_PER_CALL, 0, 1)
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

    def generate(self, requests: list[Request], decoding: Decoding) -> list[Completion]:
        sequences = [_Sequence(request.prompt, request.output_length) for request in requests]
        waiting = deque(sequences)
        running: dict[int, _Sequence] = {}
        while waiting or running:
            for slot in range(llama.llama_n_seq_max(self._context)):
                if waiting and slot not in running:
                    running[slot] = waiting.popleft()
            logit_rows = self._fill_batch(running)
            self._decode()
            for slot, row in logit_rows.items():
                sequence = running[slot]
                sequence.unfed = [self._choose_token(row, decoding, sequence.completion)]
                if sequence.completion.stopped or sequence.completion.length == sequence.output_length:
                    llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), slot, -1, -1)
                    del running[slot]
        return [sequence.completion for sequence in sequences]

    def score(self, tokens: list[int]) -> list[float]:
        """The log-prob of each token after the first."""
        self.prepare([Request(tokens, 0)])
        self._feed(tokens[:-1], 0, scored=len(tokens) - 1)
        return [_log_prob(self._logits(row), token) for row, token in enumerate(tokens[1:])]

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

    def _feed(self, tokens: list[int], position: int, scored: int) -> None:
        """Runs tokens of the first slot, and keeps the logits of the last `scored`."""
        batch = self._batch
        for row, token in enumerate(tokens):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position + row, row >= len(tokens) - scored
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
        batch.n_tokens = len(tokens)
        self._decode()

    def _decode(self) -> None:
        if status := llama.llama_decode(self._context, self._batch):
            raise RuntimeError(f"llama_decode returned {status}")

    def _logits(self, row: int) -> np.ndarray:
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, row), (self._vocabulary_size,))

    def _choose_token(self, row: int, decoding: Decoding, completion: Completion) -> int:
        logits = self._logits(row)
        if decoding.temperature:
            token = llama.llama_sampler_sample(_sampler(decoding), self._context, row)
        else:
            token = int(logits.argmax())  # faster than llama.cpp's greedy sampler, which copies the row
        if decoding.log_probs:
            completion.log_prob_count += int(np.isfinite(_log_prob(logits, token)))
        completion.extend(1, time.monotonic())
        completion.stopped = token == decoding.stop_token
        return token


def _log_prob(logits: np.ndarray, token: int) -> float:
    shifted = logits - logits.max()
    return float(shifted[token] - np.log(np.exp(shifted).sum()))


class LlamaCppRunnerWithLookup(LlamaCppRunner):
    """Drafts with the package's prompt lookup, and checks a draft in one batch, as llama.cpp's server does."""

    def __init__(self, folder: Path, weight_format: str, device: str) -> None:
        super().__init__(folder, weight_format, device)
        self._lookup = LlamaPromptLookupDecoding(LOOKUP_NGRAM, LOOKUP_DRAFT_LENGTH)
        self.description += f", prompt lookup of {LOOKUP_DRAFT_LENGTH} tokens"

    def generate(self, requests: list[Request], decoding: Decoding) -> list[Completion]:
        ((prompt, output_length),) = requests
        text, completion, fed = list(prompt), Completion(), 0
        while not completion.stopped and completion.length < output_length:
            draft = self._lookup(np.array(text, np.intc)).tolist()[: output_length - completion.length - 1]
            self.drafted_tokens += len(draft)
            llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), 0, fed, -1)
            self._feed(text[fed:] + draft, fed, scored=len(draft) + 1)
            for row, drafted in enumerate([*draft, None], start=len(text) - fed - 1):
                text.append(self._choose_token(row, decoding, completion))
                if completion.stopped or text[-1] != drafted:
                    break
                self.accepted_tokens += 1
            fed = len(text) - 1
        return [completion]
