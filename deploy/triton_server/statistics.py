"""A model's statistics, in the forms that Triton's tools read.

Triton takes a request for answered, and for a success, as soon as the proxy has forwarded it. So the dispatcher
counts here, and the front puts these figures in place of Triton's.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

# Triton's reasons for a failure, by the error's code. Any other code is a failure of the backend.
_REASON_OF_CODE = {"CANCELLED": "CANCELED", "UNAVAILABLE": "REJECTED"}
_REASONS = ("BACKEND", "CANCELED", "OTHER", "REJECTED")


@dataclass
class ModelStatistics:
    """As in Triton, the times of the stages and the count of rows cover successful requests only."""

    last_inference_ms: int = 0
    executions: int = 0
    rows: int = 0
    successes: int = 0
    queue_ns: int = 0
    compute_ns: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    failure_ns: int = 0

    def record(self, outcome: str, rows: int, queue_ns: int, compute_ns: int) -> None:
        self.last_inference_ms = time.time_ns() // 10**6
        if outcome == "OK":
            self.rows += rows
            self.successes += 1
            self.queue_ns += queue_ns
            self.compute_ns += compute_ns
        else:
            self.failures[_REASON_OF_CODE.get(outcome, "BACKEND")] += 1
            self.failure_ns += queue_ns + compute_ns

    def as_route_entry(self) -> dict[str, Any]:
        stages = {"queue": self.queue_ns, "compute_input": 0, "compute_infer": self.compute_ns, "compute_output": 0}
        return {
            "last_inference": self.last_inference_ms,
            "inference_count": self.rows,
            "execution_count": self.executions,
            "inference_stats": {
                "success": {"count": self.successes, "ns": self.queue_ns + self.compute_ns},
                "fail": {"count": self.failures.total(), "ns": self.failure_ns},
                **{stage: {"count": self.successes, "ns": ns} for stage, ns in stages.items()},
                **{stage: {"count": 0, "ns": 0} for stage in ("cache_hit", "cache_miss")},
            },
            "batch_stats": [],
        }

    def as_metrics(self) -> Iterator[tuple[str, str, int]]:
        """Each sample's name after `nv_inference_`, its further labels, and its value."""
        yield "request_success", "", self.successes
        for reason in _REASONS:
            yield "request_failure", f'reason="{reason}",', self.failures[reason]
        yield "count", "", self.rows
        yield "exec_count", "", self.executions
        yield "request_duration_us", "", (self.queue_ns + self.compute_ns) // 1000
        yield "queue_duration_us", "", self.queue_ns // 1000
        yield "compute_input_duration_us", "", 0
        yield "compute_infer_duration_us", "", self.compute_ns // 1000
        yield "compute_output_duration_us", "", 0


def correct_route(reply: dict[str, Any], statistics: Mapping[str, ModelStatistics]) -> dict[str, Any]:
    return {"model_stats": [entry | statistics[entry["name"]].as_route_entry() for entry in reply["model_stats"]]}


def correct_metrics(page: str, statistics: Mapping[str, ModelStatistics], version: int) -> str:
    ours = {
        f'nv_inference_{name}{{model="{model}",{labels}version="{version}"}}': value
        for model, figures in statistics.items()
        for name, labels, value in figures.as_metrics()
    }
    samples = (line.rpartition(" ") for line in page.splitlines())
    return "".join(f"{sample} {ours.get(sample, value)}\n" for sample, _, value in samples)
