"""Measures this machine's limits, then tideloop and each installed peer side by side."""

import argparse
import signal
import sys
import time
from dataclasses import replace
from functools import reduce
from pathlib import Path

from huggingface_hub.utils.tqdm import disable_progress_bars

from benchmarks.comparison import Comparison
from benchmarks.engines import ENGINES, OURS, TRANSFORMERS, Engine
from benchmarks.machine import describe_hardware, measure_limits
from benchmarks.models import ALL_MODELS, MODELS
from benchmarks.plot import save_plot
from benchmarks.report import render_report
from benchmarks.results import Results
from benchmarks.workloads import WORKLOADS
from deploy.cli.arguments import positive_int

QUICK_SHORTENED_BY = 8


def chosen_engine(text: str) -> Engine:
    name, _, only = text.partition(":")
    if name not in ENGINES:
        raise argparse.ArgumentTypeError(f"must be among {', '.join(ENGINES)}")
    engine = ENGINES[name]
    workloads = tuple(only.split(",")) if only else tuple(engine.workloads)
    if not set(workloads) <= set(engine.workloads):
        raise argparse.ArgumentTypeError(f"{name} runs only {', '.join(engine.workloads)}")
    return replace(engine, workloads=workloads)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    installed = [engine for engine in ENGINES.values() if engine.is_installed]
    add = parser.add_argument
    add("--quick", action="store_true", help="under a minute: short requests, one round, beside transformers")
    add("--models", nargs="+", choices=ALL_MODELS, default=MODELS)
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    engines_help = f"among {', '.join(ENGINES)}; NAME:single,batch limits one's workloads (default: all installed)"
    add("--engines", nargs="+", type=chosen_engine, default=installed, help=engines_help)
    add("--rounds", type=positive_int, default=3)
    add("--timeout", type=positive_int, help="seconds for one round (default: scaled to the workload)")
    add("--output", type=Path, default=Path("bench-results"), help="folder for JSON, Markdown, plot and logs")
    add("--report", nargs="+", type=Path, metavar="JSON", help="only report on these runs; later files win")
    if parser.parse_args().quick:
        workloads = ["single", "batch", "mixed"]
        engines = [ENGINES[OURS], ENGINES[TRANSFORMERS]]
        parser.set_defaults(models=["135m"], workloads=workloads, engines=engines, rounds=1)
    return parser


def measure(arguments: argparse.Namespace, path: Path) -> int:
    engines = list({engine.name: engine for engine in arguments.engines}.values())
    workloads = [name for name in WORKLOADS if name in arguments.workloads]
    results = Results(describe_hardware(), measure_limits(), QUICK_SHORTENED_BY if arguments.quick else 1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for model in dict.fromkeys(arguments.models):
            Comparison(model, results, path, arguments.timeout).run(engines, workloads, arguments.rounds)
            # A ceiling measured at a busy moment would flatter every engine.
            results.limits = results.limits.best_with(measure_limits())
    except KeyboardInterrupt:
        return 130
    finally:
        results.save(path)
        publish(results, path)
    return int(any(series.failure and ENGINES[series.engine].is_ours for series in results.series))


def publish(results: Results, path: Path) -> None:
    report = render_report(results)
    path.with_suffix(".md").write_text(report)
    save_plot(results, path.with_suffix(".png"))
    print(report)
    print(f"Saved as {path.with_suffix('')}.*", file=sys.stderr)


def main() -> int:
    parser = build_parser()
    arguments = parser.parse_args()
    if missing := [engine.name for engine in arguments.engines if not engine.is_installed]:
        parser.error(f"{missing[0]} is not installed; run `python -m benchmarks.install_peers`")
    arguments.output.mkdir(parents=True, exist_ok=True)
    if not arguments.report:
        disable_progress_bars()
        return measure(arguments, arguments.output / time.strftime("run-%Y%m%d-%H%M%S.json"))
    try:
        results = reduce(Results.updated_with, map(Results.load, arguments.report))
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"--report cannot use these files: {error}")
    publish(results, arguments.output / "report")
    return 0


if __name__ == "__main__":
    sys.exit(main())
