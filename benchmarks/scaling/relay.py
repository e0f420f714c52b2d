"""The tokens/s that the front can relay, from simulated replicas to callers on one event loop."""

import asyncio
import time
from pathlib import Path

from benchmarks.report import table
from benchmarks.scaling import simulated_replica
from engine import DynamicInferenceEngine, SamplingParams
from engine.config import EngineConfig
from engine.replicas.fleet import Fleet
from engine.replicas.local_transport import LocalTransport
from engine.scheduling.scheduler import Scheduler

REPLICAS = 4
CALLERS = (256, 1024, 8192)
PROMPT = list(range(1000, 1128))
NEW_TOKENS = 200


async def _caller(engine: DynamicInferenceEngine, index: int, streams: bool, new_tokens: int) -> tuple[int, int]:
    """How many tokens it got, and in how many outputs."""
    prompt, params = [index, *PROMPT], SamplingParams(num_tokens_to_generate=new_tokens)
    if not streams:
        return (await engine.async_generate([prompt], params))[0].generated_length, 1
    counts = [len(output.tokens) async for output in engine.stream(prompt, params)]
    return sum(counts), len(counts)


async def _measure(engine: DynamicInferenceEngine, callers: int, streams: bool, new_tokens: int) -> list[str]:
    start, start_cpu = time.perf_counter(), time.process_time()
    counts = await asyncio.gather(*(_caller(engine, index, streams, new_tokens) for index in range(callers)))
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - start_cpu
    tokens, outputs = map(sum, zip(*counts, strict=True))
    if tokens != callers * new_tokens:
        raise RuntimeError(f"{tokens} of {callers * new_tokens} tokens arrived")
    return [
        f"{callers:,} {'streams' if streams else 'whole answers'}",
        f"{callers * simulated_replica.STEPS_PER_SECOND:,}",
        f"{tokens / seconds:,.0f}",
        f"{tokens / outputs:.1f}",
        f"{cpu_seconds / seconds:.0%}",
        f"{cpu_seconds / tokens * 1e6:.1f}",
    ]


def measure_relay(folder: Path, *, quick: bool) -> None:
    replicas, loads, new_tokens = (1, CALLERS[:1], 20) if quick else (REPLICAS, CALLERS, NEW_TOKENS)
    config = EngineConfig(device="cpu", data_parallel_size=replicas, max_batch_size=max(loads))
    transport = LocalTransport(config, f"{simulated_replica.__name__}:main")
    with DynamicInferenceEngine(Fleet(folder, config, Scheduler, transport), config) as engine:
        rows = [asyncio.run(_measure(engine, n, streams, new_tokens)) for streams in (True, False) for n in loads]
    print(f"{engine.description}, at {simulated_replica.STEPS_PER_SECOND} steps/s; answers of {new_tokens} tokens\n")
    headers = (
        "Callers",
        "Offered tokens/s",
        "Relayed tokens/s",
        "Tokens per output",
        "Front's CPU",
        "CPU µs per token",
    )
    print(table(headers, rows))
