"""Two one-core replicas against one, on the same 64 concurrent requests."""

import asyncio
import statistics
import time
from pathlib import Path

from benchmarks.models import word_token_ids
from benchmarks.report import table
from benchmarks.workloads import Lengths, Workload
from engine import DynamicInferenceEngine, SamplingParams, Stream

TARGET = 1.7
REQUESTS = 64
ROUNDS = 9
LENGTHS = Lengths(16, 48)
QUICK_LENGTHS = Lengths(2, 2)


async def _read(stream: Stream) -> list[int]:
    return [token async for output in stream for token in output.tokens]


async def _run(engine: DynamicInferenceEngine, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
    params = SamplingParams(top_k=1, termination_id=-1, num_tokens_to_generate=new_tokens)
    return await asyncio.gather(*[_read(engine.stream(prompt, params)) for prompt in prompts])


def measure_speedup(folder: Path, *, quick: bool) -> float:
    """The one replica is an engine in this process: it pays nothing for a front, so it is the harder baseline."""
    lengths = QUICK_LENGTHS if quick else LENGTHS
    workload, token_ids = Workload("scaling", (lengths,) * REQUESTS), word_token_ids(folder)
    options = {"device": "cpu", "num_threads": 1, "max_batch_size": REQUESTS}
    with (
        DynamicInferenceEngine.from_pretrained(folder, **options) as one,
        DynamicInferenceEngine.from_pretrained(folder, **options, data_parallel_size=2) as two,
    ):
        rates: dict[DynamicInferenceEngine, list[float]] = {one: [], two: []}
        for engine in rates:
            asyncio.run(_run(engine, [token_ids[:4]] * 2, 2))  # warms up
        for round_number in range(1 if quick else ROUNDS):
            prompts = [request.prompt for request in workload.requests(token_ids, str(round_number))]
            answers = []
            for engine, measured in rates.items():  # in turn, so that both meet the same noise
                start = time.perf_counter()
                answers.append(asyncio.run(_run(engine, prompts, lengths[1])))
                measured.append(sum(map(len, answers[-1])) / (time.perf_counter() - start))
            if answers[0] != answers[1] or any(len(tokens) != lengths[1] for tokens in answers[0]):
                raise RuntimeError("one replica and two did not give the same, whole answers")
    speedup = statistics.median(rates[two]) / statistics.median(rates[one])
    rows = [
        [engine.description, f"{statistics.median(measured):.0f}", f"{min(measured):.0f} to {max(measured):.0f}"]
        for engine, measured in rates.items()
    ]
    print(f"{REQUESTS} streams, each with a prompt of {lengths[0]} tokens and an answer of {lengths[1]}\n")
    print(table(("Engine", "Output tokens/s", "Range"), rows))
    print(f"\nTwo replicas give {speedup:.2f}x; the target is {TARGET}x.\n")
    return speedup
