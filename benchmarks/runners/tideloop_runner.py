"""Our engine, in process, through its public API."""

import asyncio
import threading
from pathlib import Path
from typing import Any

from benchmarks.machine import has_bf16_arithmetic
from benchmarks.runners.base import Completion, Runner
from benchmarks.workloads import GREEDY, MAX_CONCURRENT_REQUESTS, TEMPERATURE, Decoding, Request
from engine import DynamicInferenceEngine, SamplingParams

KV_POLL_SECONDS = 0.25
STEPS_TO_BUILD_COPY = 96


def sampling_params(output_length: int, decoding: Decoding = GREEDY, seed: int | None = None) -> SamplingParams:
    sampling: dict[str, Any] = {"temperature": decoding.temperature, "top_p": decoding.top_p, "seed": seed}
    return SamplingParams(
        num_tokens_to_generate=output_length,
        termination_id=-1 if decoding.stop_token is None else decoding.stop_token,
        return_log_probs=decoding.log_probs,
        skip_prompt_log_probs=decoding.log_probs,
        **(sampling if decoding.temperature else {"top_k": 1}),
    )


def load_engine(
    folder: Path, weight_format: str = "bfloat16", device: str = "cpu", **options: Any
) -> DynamicInferenceEngine:
    return DynamicInferenceEngine.from_pretrained(
        str(folder),
        device=device,
        backend="cuda" if device == "cuda" else "auto",  # by name, so that a fallback is never measured
        # Without bf16 arithmetic, a model that transformers runs gets float32.
        dtype="bfloat16" if device == "cuda" or has_bf16_arithmetic() else "auto",
        max_batch_size=MAX_CONCURRENT_REQUESTS,
        quantization=None if weight_format == "bfloat16" else weight_format,
        **options,
    )


async def read_streams(engine: DynamicInferenceEngine, requests: list[Request]) -> list[list[int]]:
    async def read(request: Request) -> list[int]:
        stream = engine.stream(request.prompt, sampling_params(request.output_length))
        return [token async for output in stream for token in output.tokens]

    return await asyncio.gather(*map(read, requests))


class TideloopRunner(Runner):
    speculation = "off"

    def __init__(self, folder: Path, weight_format: str, device: str) -> None:
        # Chat prompts share their system message, which the peers are made to compute each time too.
        self._engine = load_engine(folder, weight_format, device, speculation=self.speculation, prefix_cache_bytes=0)
        self.description = f"{self._engine.description}, speculation={self.speculation}"

    def generate(self, requests: list[Request], decoding: Decoding) -> list[Completion]:
        finished = threading.Event()
        threading.Thread(target=self._watch_kv_use, args=(finished,), daemon=True).start()
        # Seeded by the prompt, so that speculation is timed on the same answer as plain decoding.
        params = [sampling_params(length, decoding, seed=sum(prompt)) for prompt, length in requests]
        results = self._engine.generate([request.prompt for request in requests], params)
        finished.set()
        if error := next((result.error for result in results if result.error), None):
            raise RuntimeError(f"a request failed: {error}")
        stats = self._engine.stats()
        self.drafted_tokens, self.accepted_tokens = stats.drafted_tokens, stats.accepted_tokens
        return [
            Completion(
                length=len(result.generated_tokens),
                log_prob_count=len(result.generated_log_probs or ()),
                token_times=list(result.token_times),
                stopped=result.generated_tokens[-1] == decoding.stop_token,
            )
            for result in results
        ]

    def close(self) -> None:
        self._engine.close()

    def _watch_kv_use(self, finished: threading.Event) -> None:
        self.peak_kv_bytes = 0
        while not finished.wait(KV_POLL_SECONDS):
            stats = self._engine.stats()
            self.peak_kv_bytes = max(self.peak_kv_bytes, stats.used_kv_blocks * stats.kv_block_bytes)


class TideloopRunnerWithSpeculation(TideloopRunner):
    speculation = "auto"
    _is_warm = False

    def prepare(self, requests: list[Request]) -> None:
        """The draft copy is built a layer a step, and the warm-ups of random ids have too few steps for that."""
        if not self._is_warm:
            self._engine.generate([[1]], sampling_params(STEPS_TO_BUILD_COPY, Decoding(TEMPERATURE), seed=0))
            self._is_warm = True
