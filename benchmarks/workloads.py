"""The five workloads. Only the standard library is used, since peers' environments import this too."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

MAX_CONCURRENT_REQUESTS = 32
TEMPERATURE = 0.8
TOP_P = 0.95


class Lengths(NamedTuple):
    prompt: int
    output: int


class Request(NamedTuple):
    prompt: list[int]
    output_length: int


@dataclass(frozen=True)
class Workload:
    name: str
    lengths: tuple[Lengths, ...]
    sampled: bool = False  # TEMPERATURE, TOP_P and log-probs instead of greedy

    @property
    def generated_tokens(self) -> int:
        return sum(request.output for request in self.lengths)

    def shortened(self, factor: int) -> "Workload":
        """The same number of requests, each `factor` times shorter but still with a decode step."""
        lengths = (Lengths(max(2, prompt // factor), max(2, out // factor)) for prompt, out in self.lengths)
        return replace(self, lengths=tuple(lengths))

    def warm_ups(self) -> tuple["Workload", "Workload"]:
        """Cheap runs with this load's batch size and prefill size, for engines that compile per shape."""
        return self.shortened(16), replace(self, lengths=(Lengths(min(self.lengths[0].prompt, 256), 2),))

    def requests(self, token_ids: Sequence[int], round_name: str) -> list[Request]:
        """Random prompts that differ between rounds and between workloads, so that no cache helps."""
        generator = random.Random(f"{self.name}/{round_name}")
        return [Request(generator.choices(token_ids, k=prompt), output) for prompt, output in self.lengths]


def _mixed_lengths() -> tuple[Lengths, ...]:
    generator = random.Random(0)
    return tuple(Lengths(generator.randint(16, 256), generator.randint(8, 128)) for _ in range(64))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", (Lengths(128, 128),)),
        Workload("batch", (Lengths(128, 64),) * 32),
        Workload("mixed", _mixed_lengths()),
        Workload("long", (Lengths(2048, 64),) * 4),
        Workload("sampled", (Lengths(128, 64),) * 32, sampled=True),
    )
}
LONGEST_REQUEST = max(sum(lengths) for workload in WORKLOADS.values() for lengths in workload.lengths)
