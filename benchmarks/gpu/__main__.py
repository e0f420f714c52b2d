"""Measures tideloop beside transformers, and vLLM if it is installed, on one GPU."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.gpu.checkpoint import SHAPES, write_checkpoint
from benchmarks.gpu.contenders import CONTENDERS
from benchmarks.gpu.report import Rates, report
from benchmarks.peers import PRIVATE_ENVIRONMENT
from benchmarks.workloads import WORKLOADS
from deploy.cli.arguments import positive_int

OFFLINE = {**PRIVATE_ENVIRONMENT, "HF_HUB_OFFLINE": "1"}


def parse_arguments() -> argparse.Namespace:
    installed = [name for name in CONTENDERS if name != "vllm" or find_spec("vllm")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="1b")
    parser.add_argument("--engines", nargs="+", choices=installed, default=installed)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=positive_int, default=3)
    parser.add_argument("--seconds", type=float, default=560, help="engines still running after this are stopped")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries the benchmark out")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    return arguments


def measure(engine: str, folder: str, arguments: argparse.Namespace, deadline: float) -> bool:
    command = [sys.executable, "-m", "benchmarks.gpu.worker", engine, folder, arguments.device, str(arguments.rounds)]
    worker = subprocess.Popen(command + arguments.workloads, env=os.environ | OFFLINE, stdout=2, process_group=0)
    try:
        return worker.wait(max(0, deadline - time.monotonic())) == 0
    except subprocess.TimeoutExpired:
        print(f"{engine} ran out of time", file=sys.stderr)
        return False
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)  # vLLM has children, which would keep the GPU's memory
        worker.wait()


def hardware(device: str) -> tuple[str, float | None]:
    """Its name, and its rated memory bandwidth in bytes per second."""
    if device == "cpu":
        return "the CPU", None
    gpu = torch.cuda.get_device_properties(0)
    if not hasattr(gpu, "memory_clock_rate"):  # older builds of torch do not tell
        return f"{gpu.name} (bandwidth unknown)", None
    transfers_per_second = 2 * 1000 * gpu.memory_clock_rate  # the clock is in kHz, and both its edges carry data
    return gpu.name, transfers_per_second * gpu.memory_bus_width / 8


def main() -> int:
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.seconds
    name, bandwidth = hardware(arguments.device)
    rates: Rates = {}
    failed = []
    with tempfile.TemporaryDirectory(prefix="tideloop-gpu-") as folder:
        step_bytes = write_checkpoint(SHAPES[arguments.model], Path(folder), arguments.device)
        torch.cuda.empty_cache()
        for engine in arguments.engines:
            if not measure(engine, folder, arguments, deadline):
                failed.append(engine)
            saved = Path(folder, f"{engine}.json")
            rates[engine] = json.loads(saved.read_text()) if saved.exists() else {}
    print(f"The {arguments.model} shape in bfloat16 on {name}, torch {torch.__version__}\n")
    print(report(rates, arguments.workloads, step_bytes, bandwidth))
    if failed:
        print(f"Did not finish: {', '.join(failed)}")
    return 1 if set(failed) - {"vllm"} else 0


if __name__ == "__main__":
    sys.exit(main())
