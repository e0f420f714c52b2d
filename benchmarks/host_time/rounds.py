"""One round of one load, through the engine's public API. It also works with the engine of an earlier checkout."""

import asyncio
import random
import statistics
import threading
import time
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from benchmarks import prompts
from benchmarks.host_time import Load, StepTime, stub_gpu
from engine import DynamicInferenceEngine, SamplingParams

PROMPT_TOKENS, DECODE_STEPS = 128, 64
MIXED_PROMPTS, MIXED_ANSWERS, MIXED_REQUESTS_PER_CLIENT = (16, 256), (8, 128), 2
# The stubbed GPU takes this long over a step, so that a stream's reader sees each token by itself.
STEP_SECONDS, STEP_SECONDS_PER_STREAM = 500e-6, 40e-6
SENDING_TIMEOUT = 60.0


class _Probe:
    """Reads the clocks at the end of each step, and supplies its tokens: those of natural text."""

    def __init__(self, model: Path) -> None:
        stub_gpu.install()
        from engine.backends.cuda import backend, first_start

        text = " ".join([*prompts.CHAT, *prompts.EDIT])
        self.text = np.array(Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids, np.int32)
        self.pause = 0.0
        self.all_sent = threading.Event()  # or the first answers could end before the batch is full
        self.steps: list[tuple[tuple[int, int], StepTime]] = []  # the sequences and tokens launched, and totals so far
        self._launched = (0, 0)
        launch, collect = backend.CudaBackend.launch, backend.CudaBackend.collect

        def noting_launch(self_: Any, rows: Any, forward: Any) -> None:
            batch = forward and forward.batch
            self._launched = (len(batch.token_starts) - 1, len(batch.tokens)) if batch else (0, 0)
            launch(self_, rows, forward)

        for name in ("_check_decoder", "_check_sampler"):
            setattr(first_start, name, lambda *arguments: None)
        for name, method in {"launch": noting_launch, "collect": lambda self_: self._end(collect(self_))}.items():
            setattr(backend.CudaBackend, name, method)
        self._own_seconds = 0.0

    def _end(self, sampled: Any) -> Any:
        now, calls = time.thread_time(), stub_gpu.calls
        totals = StepTime(now - self._own_seconds, time.process_time() - now, calls["launches"], calls["waits"])
        self.steps.append((self._launched, totals))
        places = len(self.steps) + 37 * np.arange(len(sampled.tokens))
        sampled.tokens[:] = self.text[places % len(self.text)]
        if self.pause:
            self.all_sent.wait(SENDING_TIMEOUT)
            time.sleep(self.pause)
        self._own_seconds += time.thread_time() - now
        return sampled


_probe = cache(_Probe)


@cache
def _engine(model: Path, requests: int) -> DynamicInferenceEngine:
    options = {"max_batch_size": requests, "max_step_tokens": 4096, "max_seq_len": 1024, "kv_cache_bytes": 2**30}
    return DynamicInferenceEngine.from_pretrained(model, backend="cuda", device="cpu", dtype="float16", **options)


def run(model: Path, load: Load, seed: int) -> StepTime:
    probe = _probe(model)
    engine, generator, words = _engine(model, load.requests), random.Random(seed), probe.text.tolist()

    def request(prompt: int, answer: int) -> tuple[list[int], SamplingParams]:
        params = SamplingParams(num_tokens_to_generate=answer, temperature=0.8, top_p=0.95, seed=seed)
        return generator.choices(words, k=prompt), params

    if load.mixed:
        draw, turns = generator.randint, range(MIXED_REQUESTS_PER_CLIENT)
        clients = [[request(draw(*MIXED_PROMPTS), draw(*MIXED_ANSWERS)) for _ in turns] for _ in range(load.requests)]
    else:
        prefill_steps = load.requests * PROMPT_TOKENS // 3072 + 1
        clients = [[request(PROMPT_TOKENS, DECODE_STEPS + prefill_steps)] for _ in range(load.requests)]

    probe.steps.clear()
    probe.all_sent.clear()
    probe.pause = STEP_SECONDS + STEP_SECONDS_PER_STREAM * load.requests if load.streamed else 0
    if load.streamed:
        results = asyncio.run(_read_streams(engine, clients, probe.all_sent))
    else:
        results = engine.generate([prompt for ((prompt, _),) in clients], [params for ((_, params),) in clients])
    if failed := next((result for result in results if result.finish_reason != "length"), None):
        raise RuntimeError(f"a request ended with {failed.finish_reason}: {failed.error}")
    return _mean_step(probe.steps, load)


async def _read_streams(
    engine: DynamicInferenceEngine, clients: list[list[tuple[list[int], Any]]], all_sent: threading.Event
) -> list[Any]:
    results = []

    async def read(requests: list[tuple[list[int], SamplingParams]]) -> None:
        for request in requests:
            async for output in engine.stream(*request):
                if output.result is not None:
                    results.append(output.result)

    readers = asyncio.gather(*map(read, clients))
    await asyncio.sleep(0)  # in which each sends its first request
    all_sent.set()
    await readers
    return results


def _mean_step(steps: list[tuple[tuple[int, int], StepTime]], load: Load) -> StepTime:
    """Over the steps that the load is about: full decode steps, or those with a prompt beside mostly decodes."""

    def counts(sequences: int, tokens: int) -> bool:
        if load.mixed:
            return tokens > sequences > 0.8 * load.requests
        return tokens == sequences == load.requests

    spans = [np.subtract(after, before) for (_, before), (launched, after) in pairwise(steps) if counts(*launched)]
    return StepTime(*map(statistics.fmean, zip(*spans, strict=True)))
