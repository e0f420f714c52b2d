"""How late the caller's event loop runs while the engine is busy, and what a cached prefix saves."""

import argparse
import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable

import numpy as np

from benchmarks.harness.worker_handle import check_completions
from benchmarks.machine import describe_hardware
from benchmarks.models import MODELS, model_folder, word_token_ids
from benchmarks.report import table
from benchmarks.runners.base import Completion
from benchmarks.runners.tideloop_runner import load_engine, read_streams, sampling_params
from benchmarks.workloads import WORKLOADS, Job, Lengths, Request, Workload
from engine import DynamicInferenceEngine

TICK_SECONDS = 0.010
LATENESS_TARGET_MS = 20
PREFIX_TOKENS = 1024
SUFFIX_TOKENS = 32
PREFIX_ROUNDS = 5
PREFIX_SPEEDUP_TARGET = 5

# Runs requests to their end and returns the tokens of each.
Caller = Callable[[DynamicInferenceEngine, list[Request]], Awaitable[list[list[int]]]]


async def through_async_generate(engine: DynamicInferenceEngine, requests: list[Request]) -> list[list[int]]:
    params = [sampling_params(request.output_length) for request in requests]
    results = await engine.async_generate([request.prompt for request in requests], params)
    return [result.generated_tokens for result in results]


async def tick_lateness(caller: Caller, engine: DynamicInferenceEngine, requests: list[Request]) -> list[float]:
    """By how many milliseconds each tick overslept while `caller` ran on the same loop."""
    work = asyncio.ensure_future(caller(engine, requests))
    lateness = []
    while not work.done():
        due = time.monotonic() + TICK_SECONDS
        await asyncio.sleep(TICK_SECONDS)
        lateness.append((time.monotonic() - due) * 1000)
    check_completions(Job(requests), [Completion(len(tokens)) for tokens in work.result()])
    return lateness


def first_token_ms(engine: DynamicInferenceEngine, token_ids: list[int]) -> tuple[float, float]:
    """Medians for a prompt with a new prefix, and for a second prompt that shares that prefix."""
    pieces = Workload("prefix", (Lengths(PREFIX_TOKENS, 1), Lengths(SUFFIX_TOKENS, 1), Lengths(SUFFIX_TOKENS, 1)))
    cold: list[float] = []
    cached: list[float] = []
    for round_index in range(PREFIX_ROUNDS):
        prefix, *suffixes = (request.prompt for request in pieces.requests(token_ids, str(round_index)))
        for times, suffix in zip((cold, cached), suffixes, strict=True):
            start = time.monotonic()
            (result,) = engine.generate([prefix + suffix], sampling_params(1))
            times.append((result.token_times[0] - start) * 1000)
    return statistics.median(cold), statistics.median(cached)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.responsiveness", description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="135m")
    folder = model_folder(parser.parse_args().model)
    token_ids = word_token_ids(folder)
    mixed = WORKLOADS["mixed"]
    rows = []
    with load_engine(folder, speculation="off") as engine:
        print(f"{describe_hardware()}; {engine.description}\n")
        asyncio.run(through_async_generate(engine, mixed.shortened(16).requests(token_ids, "warm-up")))
        for name, caller in {"async_generate": through_async_generate, "streams": read_streams}.items():
            lateness = asyncio.run(tick_lateness(caller, engine, mixed.requests(token_ids, name)))
            p50, p99, worst = np.percentile(lateness, [50, 99, 100])
            measured = f"p99 {p99:.1f} ms (p50 {p50:.1f}, worst {worst:.1f}, {len(lateness)} ticks)"
            status = "met" if p99 <= LATENESS_TARGET_MS else "missed"
            rows.append([f"ticker lateness during mixed, {name}", f"≤ {LATENESS_TARGET_MS} ms", measured, status])
        cold, cached = first_token_ms(engine, token_ids)
    measured = f"{cold / cached:.1f}x ({cold:,.0f} ms to {cached:,.0f} ms)"
    status = "met" if cold / cached >= PREFIX_SPEEDUP_TARGET else "missed"
    rows.append([f"first token, {PREFIX_TOKENS:,} tokens cached", f"{PREFIX_SPEEDUP_TARGET}x", measured, status])
    print(table(("Target", "Needed", "Measured", "Result"), rows))


if __name__ == "__main__":
    main()
