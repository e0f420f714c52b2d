"""The host's time for a step of the cuda backend, with the kernels stubbed out, beside that of another checkout."""

import argparse
import contextlib
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from huggingface_hub.utils.tqdm import disable_progress_bars

from benchmarks.host_time import LOADS, StepTime, measure, use_checkout
from benchmarks.machine import describe_hardware
from benchmarks.models import LLAMA_1B, model_folder
from benchmarks.models.random_checkpoint import write_random_checkpoint
from benchmarks.report import table
from deploy.cli.arguments import positive_int

# The host's work depends on the number of layers, and not on their width.
NARROW_1B = replace(LLAMA_1B, hidden=64, intermediate=64, heads=4, kv_heads=1)
COLUMNS = ("Step", "Checkout", "Engine, ms", "Range", "Of the other's", "Readers, ms", "Launches", "Waits")


def rows(name: str, times: dict[str, list[StepTime]]) -> list[list[str]]:
    medians = {side: StepTime(*map(statistics.median, zip(*rounds, strict=True))) for side, rounds in times.items()}
    other = medians.get("other")
    return [
        [
            name,
            side,
            f"{median.engine_seconds * 1e3:.2f}",
            f"{min(times[side]).engine_seconds * 1e3:.2f} to {max(times[side]).engine_seconds * 1e3:.2f}",
            f"{median.engine_seconds / other.engine_seconds:.2f}" if other and side == "this" else "",
            f"{median.reader_seconds * 1e3:.2f}" if LOADS[name].streamed else "",
            f"{median.launches:.0f}",
            f"{median.waits:.0f}",
        ]
        for side, median in medians.items()
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_time", description=__doc__)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="its rounds alternate with this one's")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS), metavar="LOAD")
    parser.add_argument("--rounds", type=positive_int, default=5, help="after one to warm up")
    arguments = parser.parse_args(argv)
    checkouts = {"this": Path(__file__).parents[2]} | ({"other": arguments.beside} if arguments.beside else {})
    disable_progress_bars()
    with contextlib.ExitStack() as stack:
        model = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tideloop-bench-")))
        write_random_checkpoint(NARROW_1B, model, "cpu", template=model_folder("135m"))
        spawn = multiprocessing.get_context("spawn")
        workers = {
            side: stack.enter_context(ProcessPoolExecutor(1, spawn, use_checkout, (folder.resolve(),)))
            for side, folder in checkouts.items()
        }
        lines = []
        for name in arguments.loads:
            times: dict[str, list[StepTime]] = {side: [] for side in workers}
            for seed in range(1 + arguments.rounds):
                for side, worker in workers.items():
                    times[side].append(worker.submit(measure, model, LOADS[name], seed).result())
            lines += rows(name, {side: rounds[1:] for side, rounds in times.items()})
    print(f"{describe_hardware()}\n\n{table(COLUMNS, lines)}")


if __name__ == "__main__":
    main()
