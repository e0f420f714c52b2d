"""Our engine alone, with its default sizes, from one request to a thousand. Each row is printed once it is known."""

import argparse
import random
import statistics
import time
from itertools import pairwise
from typing import NamedTuple

from benchmarks.machine import describe_hardware, measure_limits
from benchmarks.models import RANDOM_MODELS, open_model, word_token_ids
from benchmarks.runners.tideloop_runner import sampling_params
from benchmarks.workloads import GREEDY, TEMPERATURE, TOP_P, Decoding, Lengths, Workload
from deploy.cli.arguments import positive_int
from engine import DynamicInferenceEngine

SAMPLED = Decoding(TEMPERATURE, TOP_P)
COLUMNS = ("Load", "Tokens/s", "Range", "Median step, ms", "Share of bandwidth", "Preemptions")


class Round(NamedTuple):
    tokens_per_second: float
    step_seconds: float


def _mixed(count: int) -> tuple[Lengths, ...]:
    generator = random.Random(0)
    return tuple(Lengths(generator.randint(16, 1024), generator.randint(8, 256)) for _ in range(count))


LOADS = [
    *(Workload(f"{count:,} short", (Lengths(128, 128),) * count, GREEDY) for count in (1, 64, 256, 1024)),
    *(Workload(f"{count:,} mixed", _mixed(count), SAMPLED) for count in (256, 2048)),
    *(Workload(f"{count:,} long", (Lengths(3900, 128),) * count, GREEDY) for count in (1, 64)),
]


def run(engine: DynamicInferenceEngine, load: Workload, token_ids: list[int], name: str) -> Round:
    requests = load.requests(token_ids, name)
    params = [sampling_params(length, load.decoding, seed=0) for _, length in requests]
    started = time.perf_counter()
    results = engine.generate([prompt for prompt, _ in requests], params)
    seconds = time.perf_counter() - started
    if error := next((result.error for result in results if result.error), None):
        raise RuntimeError(f"a request failed: {error}")
    gaps = [after - before for result in results for before, after in pairwise(result.token_times)]
    return Round(load.generated_tokens / seconds, statistics.median(gaps))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_load", description=__doc__)
    parser.add_argument("--model", choices=RANDOM_MODELS, default="1b")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries this program out")
    parser.add_argument("--rounds", type=positive_int, default=3, help="after one to warm up")
    parser.add_argument("--shorten", type=positive_int, default=1, help="divides every length")
    arguments = parser.parse_args(argv)
    device, shape = arguments.device, RANDOM_MODELS[arguments.model]
    bandwidth = measure_limits(device).bytes_per_second
    with open_model(arguments.model, device) as folder:
        started, token_ids = time.perf_counter(), word_token_ids(folder)
        # By name, so that a fallback is never measured.
        with DynamicInferenceEngine.from_pretrained(folder, device=device, backend=device, speculation="off") as engine:
            print(f"{describe_hardware(device)}; {engine.description}, {engine.max_batch_size} requests at once")
            print(f"Loaded in {time.perf_counter() - started:.1f} s\n")
            print("|", " | ".join(COLUMNS), f"|\n|{'-|' * len(COLUMNS)}", flush=True)
            for load in (load.shortened(arguments.shorten) for load in LOADS):
                preemptions = engine.stats().preemptions
                _, *rounds = (run(engine, load, token_ids, str(index)) for index in range(1 + arguments.rounds))
                speed, step = map(statistics.median, zip(*rounds, strict=True))
                # What a decode step must read, halfway through the answers. It is known where all run in step.
                context = sum(prompt + output // 2 for prompt, output in load.lengths)
                step_bytes = shape.weight_bytes(16) + 4 * shape.layers * shape.kv_width * context
                in_step = len(set(load.lengths)) == 1 and len(load.lengths) <= engine.max_batch_size
                cells = (
                    load.name,
                    f"{speed:,.0f}",
                    f"{min(rounds).tokens_per_second:,.0f} to {max(rounds).tokens_per_second:,.0f}",
                    f"{step * 1e3:.2f}",
                    f"{step_bytes / step / bandwidth:.0%}" if in_step else "",
                    str(engine.stats().preemptions - preemptions),
                )
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
