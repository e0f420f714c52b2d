"""Results as Markdown."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import astuple

from benchmarks.harness.engines import ENGINES
from benchmarks.harness.results import Results, Series
from benchmarks.report.targets import best_peer, judge
from benchmarks.workloads import WORKLOAD_NAMES, WORKLOADS

ABSENT = "-"
SPEED_COLUMNS = (
    "Workload",
    "Engine",
    "Tokens/s",
    "Range",
    "Rounds",
    "÷ best peer",
    "Of limit",
    "Drafts kept",
    "First token p50, ms",
    "Between tokens p50, ms",
    "p99, ms",
    "Peak PSS, MB",
)


def render_report(results: Results) -> str:
    limits = results.limits
    bandwidth = f"{limits.bytes_per_second / 1e9:.1f} GB/s"
    rates = f"{limits.float_ops_per_second / 1e9:.0f} GFLOP/s, {limits.int8_ops_per_second / 1e9:.0f} GOP/s in int8"
    parts = [
        "# Benchmark",
        f"{results.hardware}. Measured limits: {bandwidth}, {rates}."
        if results.device == "cpu"
        else f"{results.hardware}. The limits count only memory, at its rated {bandwidth}.",
        "Figures are medians over the rounds. Tokens/s counts generated tokens, with prefill in the time. "
        "The time to the first token includes queueing. Each engine is set against the peers and the limit "
        "of its own weight width. On random ids, an engine that speculates is set against neither.",
    ]
    if results.shortened_by > 1:
        parts.append(f"**Quick run, with requests {results.shortened_by} times shorter and no targets.**")
    for model in results.shapes:
        parts += [f"## {model}", _speed_table(results, model), _engine_table(results, model)]
        if results.shortened_by == 1 and (verdicts := judge(results, model)):
            parts.append(table(("Target", "Needed", "Measured", "Result"), map(astuple, verdicts)))
    return "\n\n".join(parts) + "\n"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _speed_table(results: Results, model: str) -> str:
    rows = []
    for workload in WORKLOAD_NAMES:
        measured = results.measured(model, workload)
        rows += [_speed_row(results, measured[engine]) for engine in ENGINES if engine in measured]
    return table(SPEED_COLUMNS, rows)


def _speed_row(results: Results, series: Series) -> list[str]:
    engine, random_ids = ENGINES[series.engine], series.workload in WORKLOADS
    flattered = random_ids and engine.speculates
    peer = None if flattered else best_peer(results.measured(series.model, series.workload), engine.bits)
    limit = results.limit(series.model, series.workload, engine.bits) if random_ids and not flattered else None
    return [
        series.workload,
        series.engine,
        f"{series.speed:.1f}",
        f"{min(series.speeds):.1f} to {max(series.speeds):.1f}",
        str(len(series.rounds)),
        f"{series.speed / peer.speed:.2f}" if peer else ABSENT,
        f"{series.speed / limit:.0%}" if limit else ABSENT,
        ABSENT if series.acceptance is None else f"{series.acceptance:.0%}",
        _milliseconds(measurement.first_token_p50 for measurement in series.rounds),
        _milliseconds(measurement.token_gap_p50 for measurement in series.rounds),
        _milliseconds(measurement.token_gap_p99 for measurement in series.rounds),
        f"{max(measurement.peak_memory_bytes for measurement in series.rounds) / 1e6:,.0f}",
    ]


def _milliseconds(seconds: Iterable[float | None]) -> str:
    known = [value for value in seconds if value is not None]
    return f"{statistics.median(known) * 1000:,.1f}" if known else ABSENT


def _engine_table(results: Results, model: str) -> str:
    rows = []
    for engine in ENGINES:
        if own := [series for series in results.series if (series.model, series.engine) == (model, engine)]:
            latest = max(own, key=lambda series: series.run)
            failures = dict.fromkeys(f"**Dropped** after {series.failure}" for series in own if series.failure)
            notes = "; ".join(filter(None, [latest.description, *failures])).replace("|", "/")
            rows.append([engine, f"{latest.load_seconds:.1f}" if latest.load_seconds else ABSENT, notes])
    return table(("Engine", "Launch to ready, s", "Configuration"), rows)
