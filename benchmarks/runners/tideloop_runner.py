"""Our engine, in process, through its public API."""

import asyncio
import threading
from pathlib import Path

from benchmarks.machine import has_bf16_arithmetic
from benchmarks.runners.base import Completion, Runner
from benchmarks.workloads import MAX_CONCURRENT_REQUESTS, TEMPERATURE, TOP_P, Request
from engine import DynamicInferenceEngine, SamplingParams

KV_POLL_SECONDS = 0.25


def sampling_params(output_length: int, sampled: bool = False) -> SamplingParams:
    if not sampled:
        return SamplingParams(num_tokens_to_generate=output_length, termination_id=-1, top_k=1)
    return SamplingParams(
        num_tokens_to_generate=output_length,
        termination_id=-1,
        temperature=TEMPERATURE,
        top_p=TOP_P,
        return_log_probs=True,
        skip_prompt_log_probs=True,
    )


def load_engine(folder: Path, weight_format: str = "bfloat16", device: str = "cpu") -> DynamicInferenceEngine:
    return DynamicInferenceEngine.from_pretrained(
        str(folder),
        device=device,
        backend="cuda" if device == "cuda" else "auto",  # by name, so that a fallback is never measured
        # Without bf16 arithmetic, a model that transformers runs gets float32.
        dtype="bfloat16" if device == "cuda" or has_bf16_arithmetic() else "auto",
        max_batch_size=MAX_CONCURRENT_REQUESTS,
        quantization="int8" if weight_format == "int8" else None,
    )


async def read_streams(engine: DynamicInferenceEngine, requests: list[Request]) -> list[list[int]]:
    async def read(request: Request) -> list[int]:
        stream = engine.stream(request.prompt, sampling_params(request.output_length))
        return [token async for output in stream for token in output.tokens]

    return await asyncio.gather(*map(read, requests))


class TideloopRunner(Runner):
    def __init__(self, folder: Path, weight_format: str, device: str) -> None:
        self._engine = load_engine(folder, weight_format, device)
        self.description = self._engine.description

    def generate(self, requests: list[Request], sampled: bool) -> list[Completion]:
        finished = threading.Event()
        threading.Thread(target=self._watch_kv_use, args=(finished,), daemon=True).start()
        params = [sampling_params(request.output_length, sampled) for request in requests]
        results = self._engine.generate([request.prompt for request in requests], params)
        finished.set()
        if error := next((result.error for result in results if result.error), None):
            raise RuntimeError(f"a request failed: {error}")
        return [
            Completion(len(r.generated_tokens), len(r.generated_log_probs or ()), list(r.token_times)) for r in results
        ]

    def close(self) -> None:
        self._engine.close()

    def _watch_kv_use(self, finished: threading.Event) -> None:
        self.peak_kv_bytes = 0
        while not finished.wait(KV_POLL_SECONDS):
            stats = self._engine.stats()
            self.peak_kv_bytes = max(self.peak_kv_bytes, stats.used_kv_blocks * stats.kv_block_bytes)
