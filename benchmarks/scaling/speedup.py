"""Two one-core replicas against one, on the same 64 concurrent requests."""

import asyncio
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.models import word_token_ids
from benchmarks.report import table
from benchmarks.runners.tideloop_runner import read_streams, sampling_params
from benchmarks.workloads import Lengths, Request, Workload
from engine import DynamicInferenceEngine

TARGET = 1.7
REQUESTS = 64
ROUNDS = 9
LENGTHS = Lengths(16, 48)
QUICK_LENGTHS = Lengths(2, 2)
ONE, REPLICAS = "One core", "Two one-core replicas"


def _halved(engines: list[DynamicInferenceEngine], requests: list[Request]) -> list[list[int]]:
    """With no front and no streams, so this is as much as the machine's second core can give."""
    prompts, params = [request.prompt for request in requests], sampling_params(requests[0].output_length)
    halves = [prompts[: len(prompts) // 2], prompts[len(prompts) // 2 :]]
    with ThreadPoolExecutor() as threads:
        results = threads.map(lambda engine, half: engine.generate(half, params), engines, halves)
        return [result.generated_tokens for half in results for result in half]


def measure_speedup(folder: Path, *, quick: bool) -> float:
    """The one replica is an engine in this process: it pays nothing for a front, so it is the harder baseline."""
    lengths = QUICK_LENGTHS if quick else LENGTHS
    workload, token_ids = Workload("scaling", (lengths,) * REQUESTS), word_token_ids(folder)
    load = partial(
        DynamicInferenceEngine.from_pretrained,
        folder,
        device="cpu",
        num_threads=1,
        max_batch_size=REQUESTS,
        speculation="off",
    )
    with load() as one, load() as another, load(data_parallel_size=2) as two:
        ways = {
            ONE: lambda requests: asyncio.run(read_streams(one, requests)),
            REPLICAS: lambda requests: asyncio.run(read_streams(two, requests)),
            "Two separate engines, unstreamed": lambda requests: _halved([one, another], requests),
        }
        rates: dict[str, list[float]] = {name: [] for name in ways}
        for run in ways.values():
            run([Request(token_ids[:4], lengths.output)] * 2)  # warms up
        for round_number in range(1 if quick else ROUNDS):
            requests = workload.requests(token_ids, str(round_number))
            answers = []
            for name, run in ways.items():  # in turn, so that all meet the same noise
                start = time.perf_counter()
                answers.append(run(requests))
                rates[name].append(sum(map(len, answers[-1])) / (time.perf_counter() - start))
            if answers.count(answers[0]) < len(ways) or any(len(tokens) != lengths.output for tokens in answers[0]):
                raise RuntimeError("the engines did not give the same, whole answers")
    medians = {name: statistics.median(measured) for name, measured in rates.items()}
    rows = [
        [name, f"{median:.0f}", f"{min(rates[name]):.0f} to {max(rates[name]):.0f}", f"{median / medians[ONE]:.2f}"]
        for name, median in medians.items()
    ]
    speedup = medians[REPLICAS] / medians[ONE]
    print(f"{REQUESTS} streams of {lengths.prompt} tokens in and {lengths.output} out, on {one.description}\n")
    print(table(("Engine", "Output tokens/s", "Range", "Against one"), rows))
    print(f"\nTwo replicas give {speedup:.2f}x; the target is {TARGET}x.\n")
    return speedup
