"""Checks and measures the cuda backend on a GPU, in stages that each take under eight minutes and can run alone."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

STAGE_SECONDS = 460
GRACE_SECONDS = 15  # after an interrupt, for pytest or a benchmark to report what it has
CUDA_TESTS = "tests/engine/backends/cuda"


def tests(*names):
    files = [f"{CUDA_TESTS}/device/test_{name}.py" for name in names]
    return ["pytest", "-v", "--tb=short", f"--confcutdir={CUDA_TESTS}", "--junitxml={output}/tests.xml", *files]


def comparison(model):
    return ["benchmarks", "--device", "cuda", "--models", model, "--output", "{output}"]


def load(model):
    return ["benchmarks.gpu_load", "--model", model]


# The most valuable first.
STAGES = {
    "engines": tests("engines"),
    "load-1b": load("1b"),
    "scale": tests("scale"),
    "compare-1b": comparison("1b"),
    "kernels": tests("kernels", "sampling"),
    "load-8b": load("8b"),
    "compare-8b": comparison("8b"),
    "products": tests("products"),
    "families": tests("families"),
    "changes": tests("changes"),
}


def run_stage(module_and_arguments, output, seconds):
    """Its log grows as it runs. Returns how it ended."""
    output.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-u", "-m", *(part.replace("{output}", str(output)) for part in module_and_arguments)]
    with (output / "log.txt").open("w") as log:
        stage = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, start_new_session=True)
    try:
        return f"failed with status {status}" if (status := stage.wait(seconds)) else "passed"
    except subprocess.TimeoutExpired:
        stage.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            stage.wait(GRACE_SECONDS)
        return "ran out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):  # nothing that it started may keep the GPU
            os.killpg(stage.pid, signal.SIGKILL)
        stage.wait()


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)} (default: all, in that order)")
    parser.add_argument("--output", type=Path, default=Path("bench-results/gpu-check"), help="a folder for the results")
    parser.add_argument("--seconds", type=float, default=STAGE_SECONDS, help="after which a stage is interrupted")
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.stages if name not in STAGES]:
        parser.error(f"{unknown[0]} is not one of {', '.join(STAGES)}")
    endings = []
    for name in arguments.stages or STAGES:
        started, output = time.monotonic(), arguments.output / name
        print(f"{name}: writing to {output / 'log.txt'}", flush=True)
        endings.append(run_stage(STAGES[name], output, arguments.seconds))
        line = f"{name}: {endings[-1]} after {time.monotonic() - started:.0f} s"
        with (arguments.output / "summary.txt").open("a") as summary:
            print(line, file=summary)
        print(*(output / "log.txt").read_text(errors="replace").splitlines()[-20:], line, "", sep="\n", flush=True)
    return int(any(ending != "passed" for ending in endings))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
