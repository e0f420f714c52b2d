"""What adapters cost in the `batch` workload, and how long a weight update takes beside a cold start."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import peft
import torch
from huggingface_hub.utils.tqdm import disable_progress_bars
from transformers import AutoModelForCausalLM

from benchmarks.machine import describe_hardware
from benchmarks.models import model_folder, word_token_ids
from benchmarks.report import table
from benchmarks.runners.tideloop_runner import sampling_params
from benchmarks.workloads import MAX_CONCURRENT_REQUESTS, WORKLOADS
from deploy.cli.arguments import positive_int
from engine import DynamicInferenceEngine

ADAPTERS, RANK = 8, 16
COLD_START = """
import os, sys
from engine import DynamicInferenceEngine
engine = DynamicInferenceEngine.from_pretrained(sys.argv[1], device="cpu")
os._exit(0)
"""


def interleaved_seconds(cases: dict[str, Callable[[int], object]], rounds: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for index in range(rounds):
        for name in reversed(cases) if index % 2 else cases:
            started = time.perf_counter()
            cases[name](index)
            seconds[name].append(time.perf_counter() - started)
    return seconds


def compared(seconds: dict[str, list[float]]) -> str:
    first = statistics.median(next(iter(seconds.values())))
    rows = [
        [
            name,
            f"{(median := statistics.median(own)):.2f}",
            f"{min(own):.2f} to {max(own):.2f}",
            f"{median / first:.2f}",
        ]
        for name, own in seconds.items()
    ]
    return table(("", "Seconds", "Range", "÷ the first"), rows)


def measure_adapters(folder: Path, rounds: int) -> str:
    """Each adapts every projection, and the requests take turns among them."""
    workload, token_ids = WORKLOADS["batch"], word_token_ids(folder)
    options = {"max_batch_size": MAX_CONCURRENT_REQUESTS, "speculation": "off", "prefix_cache_bytes": 0}
    with DynamicInferenceEngine.from_pretrained(folder, device="cpu", **options) as engine:
        settings = peft.LoraConfig(r=RANK, target_modules="all-linear", init_lora_weights=False)
        with tempfile.TemporaryDirectory() as adapter:
            peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), settings).save_pretrained(adapter)
            for index in range(ADAPTERS):  # each gets its own copy in memory
                engine.load_adapter(str(index), adapter)

        def run(names: tuple[str | None, ...], index: int) -> None:
            requests = workload.requests(token_ids, str(index))
            params = [
                replace(sampling_params(request.output_length), lora_name=names[place % len(names)])
                for place, request in enumerate(requests)
            ]
            results = engine.generate([request.prompt for request in requests], params)
            if sum(result.generated_length for result in results) != workload.generated_tokens:
                raise RuntimeError("a request ended early")

        cases = {"batch": partial(run, (None,)), f"batch with {ADAPTERS} adapters": partial(run, engine.adapters)}
        return compared(interleaved_seconds({**cases}, rounds))


def measure_updates(folder: Path, rounds: int) -> str:
    states = {
        dtype: AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False).state_dict()
        for dtype in (torch.bfloat16, torch.float32)
    }
    with DynamicInferenceEngine.from_pretrained(folder, device="cpu") as engine:
        cases: dict[str, Callable[[int], object]] = {
            "cold start": lambda _: subprocess.run([sys.executable, "-c", COLD_START, folder], check=True),
            "update from a path": lambda _: engine.update_weights(folder),
            "update from bfloat16 tensors": lambda _: engine.update_weights(states[torch.bfloat16]),
            "update from float32 tensors": lambda _: engine.update_weights(states[torch.float32]),
        }
        return compared(interleaved_seconds(cases, rounds))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.changes", description=__doc__)
    parser.add_argument("--only", choices=("adapters", "updates"))
    parser.add_argument("--rounds", type=positive_int, default=5)
    flags = parser.parse_args()
    disable_progress_bars()
    print(describe_hardware())
    for name, measure in (("adapters", measure_adapters), ("updates", measure_updates)):
        if flags.only in (None, name):
            print(f"\n{measure(model_folder('135m'), flags.rounds)}")


if __name__ == "__main__":
    main()
