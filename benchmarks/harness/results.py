"""What a run records, and its JSON form."""

import json
import statistics
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.harness.limits import limit_tokens_per_second
from benchmarks.machine import MachineLimits
from benchmarks.models.shape import ModelShape
from benchmarks.runners.base import Completion
from benchmarks.workloads import WORKLOADS, Workload


@dataclass(frozen=True)
class Measurement:
    """One round of one workload. Times are in seconds, and None where the engine hides token times."""

    tokens_per_second: float
    peak_memory_bytes: int = 0
    peak_kv_bytes: int = 0
    first_token_p50: float | None = None  # includes queueing, where requests arrive at once
    token_gap_p50: float | None = None
    token_gap_p99: float | None = None
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    @classmethod
    def of(
        cls,
        completions: list[Completion],
        arrivals: list[float],
        seconds: float,
        peak_memory_bytes: int,
        peak_kv_bytes: int,
        drafted_tokens: int = 0,
        accepted_tokens: int = 0,
    ) -> "Measurement":
        timelines = [completion.token_times for completion in completions]
        waits = [times[0] - arrival for times, arrival in zip(timelines, arrivals, strict=True) if times]
        generated_tokens = sum(completion.length for completion in completions)
        gaps = [later - earlier for times in timelines for earlier, later in pairwise(times)]
        return cls(
            tokens_per_second=generated_tokens / seconds,
            peak_memory_bytes=peak_memory_bytes,
            peak_kv_bytes=peak_kv_bytes,
            first_token_p50=_percentile(waits, 50),
            token_gap_p50=_percentile(gaps, 50),
            token_gap_p99=_percentile(gaps, 99),
            generated_tokens=generated_tokens,
            drafted_tokens=drafted_tokens,
            accepted_tokens=accepted_tokens,
        )


def _percentile(values: list[float], percent: int) -> float | None:
    return float(np.percentile(values, percent)) if values else None


@dataclass
class Series:
    """Every round of one engine on one model and workload."""

    model: str
    workload: str
    engine: str
    run: str
    description: str = ""
    load_seconds: float | None = None
    failure: str | None = None
    rounds: list[Measurement] = field(default_factory=list)

    @property
    def speeds(self) -> list[float]:
        return [measurement.tokens_per_second for measurement in self.rounds]

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)

    @property
    def acceptance(self) -> float | None:
        """The share of drafted tokens that were kept, over all rounds."""
        drafted = sum(measurement.drafted_tokens for measurement in self.rounds)
        return sum(measurement.accepted_tokens for measurement in self.rounds) / drafted if drafted else None


@dataclass
class Results:
    hardware: str
    limits: MachineLimits
    shortened_by: int = 1
    shapes: dict[str, ModelShape] = field(default_factory=dict)
    series: list[Series] = field(default_factory=list)
    device: str = "cpu"

    def workload(self, name: str) -> Workload:
        return WORKLOADS[name].shortened(self.shortened_by)

    def limit(self, model: str, workload: str, bits: int) -> float:
        """Only for random ids: speculation can pass it, and the lengths of natural answers are not fixed."""
        return limit_tokens_per_second(self.workload(workload), self.shapes[model], self.limits, bits)

    def measured(self, model: str, workload: str) -> dict[str, Series]:
        """By engine, the series that have at least one round."""
        return {s.engine: s for s in self.series if (s.model, s.workload) == (model, workload) and s.rounds}

    def updated_with(self, later: "Results") -> "Results":
        """A later series replaces an earlier one. Rounds are never pooled: the code may have changed."""
        if (self.hardware, self.shortened_by) != (later.hardware, later.shortened_by):
            raise ValueError("runs on different hardware, or quick and full runs, cannot be combined")
        series = {(s.model, s.workload, s.engine): s for s in self.series}
        series |= {(s.model, s.workload, s.engine): s for s in later.series if s.rounds or s.failure}
        limits = self.limits.best_with(later.limits)
        return replace(self, limits=limits, shapes=self.shapes | later.shapes, series=[*series.values()])

    def save(self, path: Path) -> None:
        unfinished = path.with_suffix(".partial")
        unfinished.write_text(json.dumps(asdict(self), indent=1) + "\n")
        unfinished.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        saved = json.loads(path.read_text())
        saved["limits"] = MachineLimits(**saved["limits"])
        saved["shapes"] = {model: ModelShape(**shape) for model, shape in saved["shapes"].items()}
        saved["series"] = [Series(**s | {"rounds": [Measurement(**m) for m in s["rounds"]]}) for s in saved["series"]]
        return cls(**saved)
