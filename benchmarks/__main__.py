"""Measures this machine's limits, then tideloop and each installed peer side by side."""

import argparse
import importlib
import math
import signal
import sys
import time
from dataclasses import replace
from functools import reduce
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub.utils.tqdm import disable_progress_bars

from benchmarks.harness.comparison import Comparison
from benchmarks.harness.engines import ENGINES, OURS, TRANSFORMERS, Engine, engines_on
from benchmarks.harness.jobs import Jobs
from benchmarks.harness.results import Results
from benchmarks.machine import describe_hardware, measure_limits
from benchmarks.models import CHAT_MODELS, HUB_MODELS, MODELS, RANDOM_MODELS, open_model
from benchmarks.report import render_report
from benchmarks.workloads import NATURAL_WORKLOADS, WORKLOAD_NAMES, WORKLOADS
from deploy.cli.arguments import positive_int, positive_seconds

QUICK_SHORTENED_BY = 8
QUICK_DEFAULTS = {"models": ["135m"], "workloads": ["single", "batch", "mixed"], "engines": [OURS, TRANSFORMERS]}
GPU_DEFAULTS = {"models": ["1b"], "sequential": True, "seconds": 400, "timeout": 400}


def build_parser(argv: list[str] | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="under a minute: short requests, one round, beside transformers")
    add("--device", choices=("cpu", "cuda"), default="cpu", help=f"cuda has the defaults {GPU_DEFAULTS}")
    add("--models", nargs="+", choices=[*HUB_MODELS, *RANDOM_MODELS], default=MODELS)
    add("--workloads", nargs="+", help=f"of {', '.join(WORKLOAD_NAMES)}; NAME:5 sets the rounds of one (default: all)")
    add("--engines", nargs="+", help=f"of {', '.join(ENGINES)}; NAME:single,batch limits one (default: all installed)")
    add("--rounds", type=positive_int, default=3)
    add("--prompts", type=positive_int, default=4, help="prompts in each round of a natural workload")
    add("--sequential", action="store_true", help="load one engine at a time, so that it has all the memory")
    add("--timeout", type=positive_int, help="seconds for one round (default: scaled to the workload)")
    add("--seconds", type=positive_seconds, default=math.inf, help="engines still running after this are stopped")
    add("--output", type=Path, default=Path("bench-results"), help="folder for JSON, Markdown, plot and logs")
    add("--report", nargs="+", type=Path, metavar="JSON", help="only report on these runs; later files win")
    if parser.parse_args(argv).quick:
        parser.set_defaults(**QUICK_DEFAULTS, rounds=1)
    if parser.parse_args(argv).device == "cuda":
        parser.set_defaults(**GPU_DEFAULTS)
    return parser


def choose_engines(texts: list[str] | None, device: str) -> list[Engine]:
    offered, chosen = engines_on(device), {}
    for text in texts or [name for name, engine in offered.items() if not engine.missing]:
        name, _, only = text.partition(":")
        if not (engine := offered.get(name)):
            raise ValueError(f"--engines on {device} must be among {', '.join(offered)}")
        if engine.missing:
            raise ValueError(f"{name} is not installed; {engine.missing}")
        chosen[name] = replace(engine, workloads=tuple(only.split(","))) if only else engine
        if not set(chosen[name].workloads) <= set(engine.workloads):
            raise ValueError(f"{name} runs only {', '.join(engine.workloads)}")
    if device == "cuda" and not importlib.import_module("torch").cuda.is_available():
        raise ValueError("torch sees no GPU")
    return list(chosen.values())


def choose_rounds(arguments: argparse.Namespace) -> dict[str, int]:
    """The number of rounds of each chosen workload."""
    rounds = {}
    for text in arguments.workloads or WORKLOAD_NAMES:
        name, _, count = text.partition(":")
        if name not in WORKLOAD_NAMES:
            raise ValueError(f"--workloads must be among {', '.join(WORKLOAD_NAMES)}")
        if count and not (count.isdecimal() and int(count)):
            raise ValueError(f"--workloads {text}: the number of rounds must be a positive integer")
        rounds[name] = int(count or arguments.rounds)
        if name not in NATURAL_WORKLOADS:
            continue
        if not set(arguments.models) & set(CHAT_MODELS):
            if arguments.workloads:
                raise ValueError(f"{name} runs only on the models {' and '.join(CHAT_MODELS)}")
        elif rounds[name] * arguments.prompts > (count_of_prompts := len(NATURAL_WORKLOADS[name].messages)):
            raise ValueError(f"{name} has only {count_of_prompts} prompts; lower --prompts or its number of rounds")
    return {name: rounds[name] for name in WORKLOAD_NAMES if name in rounds}


def measure(arguments: argparse.Namespace, engines: list[Engine], rounds: dict[str, int], path: Path) -> int:
    deadline, device = time.monotonic() + arguments.seconds, arguments.device
    shortened_by = QUICK_SHORTENED_BY if arguments.quick else 1
    results = Results(describe_hardware(device), measure_limits(device), shortened_by, device=device)
    try:
        for model in dict.fromkeys(arguments.models):
            with open_model(model, device) as folder:
                jobs = Jobs(folder, device, shortened_by, arguments.prompts)
                suited = {name: rounds[name] for name in rounds if name in WORKLOADS or model in CHAT_MODELS}
                comparison = Comparison(model, folder, jobs, results, path, arguments.timeout, deadline)
                for group in [[engine] for engine in engines] if arguments.sequential else [engines]:
                    comparison.run(group, suited)
            # A ceiling measured at a busy moment would flatter every engine.
            results.limits = results.limits.best_with(measure_limits(device))
    except KeyboardInterrupt:
        return 130
    finally:
        results.save(path)
        publish(results, path)
    dropped = {series.engine for series in results.series if series.failure}
    return int(any(ENGINES[name].is_ours or (device, name) == ("cuda", TRANSFORMERS) for name in dropped))


def publish(results: Results, path: Path) -> None:
    report = render_report(results)
    path.with_suffix(".md").write_text(report)
    if find_spec("matplotlib"):  # a GPU machine may have only what the engine needs
        from benchmarks.report.plot import save_plot

        save_plot(results, path.with_suffix(".png"))
    print(report)
    print(f"Saved as {path.with_suffix('')}.*", file=sys.stderr)


def main(argv: list[str] | None = None) -> int:
    parser = build_parser(argv)
    arguments = parser.parse_args(argv)
    try:
        engines, rounds = choose_engines(arguments.engines, arguments.device), choose_rounds(arguments)
    except ValueError as error:
        parser.error(str(error))
    arguments.output.mkdir(parents=True, exist_ok=True)
    if not arguments.report:
        disable_progress_bars()
        return measure(arguments, engines, rounds, arguments.output / time.strftime("run-%Y%m%d-%H%M%S.json"))
    try:
        results = reduce(Results.updated_with, map(Results.load, arguments.report))
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"--report cannot use these files: {error}")
    publish(results, arguments.output / "report")
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
