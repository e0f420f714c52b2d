"""transformers' `generate` on padded batches."""

import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.machine import usable_cores
from benchmarks.runners.base import Completion, Runner
from benchmarks.workloads import MAX_CONCURRENT_REQUESTS, Decoding, Request


class _StepClock(transformers.generation.BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        if value.ndim == 1:  # the prompts come first, as a matrix
            self.times.append(time.monotonic())

    def end(self) -> None:
        pass


class TransformersRunner(Runner):
    def __init__(self, folder: Path, weight_format: str, device: str) -> None:
        torch.set_num_threads(usable_cores())
        self._folder = folder
        self._device = device
        self._batch_dtype = weight_format
        # Without bf16 arithmetic, batches are fastest in fp32, but one request gains more by reading less.
        self._single_dtype = "float16" if weight_format == "float32" else weight_format
        self._load(self._batch_dtype)
        self.description = (
            f"transformers {transformers.__version__}, padded batches in {self._batch_dtype}, "
            f"one request in {self._single_dtype}"
        )

    def prepare(self, requests: list[Request]) -> None:
        dtype = self._single_dtype if len(requests) == 1 else self._batch_dtype
        if dtype != self._dtype:
            del self._model
            self._load(dtype)

    def _load(self, dtype: str) -> None:
        self._dtype: str = dtype
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(self._folder, dtype=dtype)
        self._model.to(self._device).generation_config.eos_token_id = None

    def generate(self, requests: list[Request], decoding: Decoding) -> list[Completion]:
        # A batch runs until its longest request ends, so requests of similar length go together.
        order = sorted(range(len(requests)), key=lambda index: requests[index].output_length)
        done: dict[int, Completion] = {}
        for start in range(0, len(order), MAX_CONCURRENT_REQUESTS):
            batch = order[start : start + MAX_CONCURRENT_REQUESTS]
            done.update(zip(batch, _run_batch(self._model, [requests[i] for i in batch], decoding), strict=True))
        return [done[index] for index in range(len(requests))]


@torch.inference_mode()
def _run_batch(model: Any, requests: list[Request], decoding: Decoding) -> list[Completion]:
    width = max(len(request.prompt) for request in requests)
    padded = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt, _ in requests], device=model.device)
    sampled = decoding.temperature > 0
    sampling = {"temperature": decoding.temperature, "top_p": decoding.top_p, "top_k": 0}
    clock = _StepClock()
    output = model.generate(
        padded.clamp(min=0),
        attention_mask=(padded >= 0).long(),
        max_new_tokens=max(request.output_length for request in requests),
        do_sample=sampled,
        output_logits=decoding.log_probs,
        streamer=clock,
        return_dict_in_generate=True,
        **(sampling if sampled else {}),
    )
    tokens = output.sequences[:, width:]
    log_probs = [
        logits.log_softmax(-1).gather(1, tokens[:, step, None]) for step, logits in enumerate(output.logits or ())
    ]
    return [
        Completion(len(row[:wanted]), len(log_probs[:wanted]), clock.times[:wanted])
        for row, (_, wanted) in zip(tokens, requests, strict=True)
    ]
