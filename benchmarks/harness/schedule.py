"""The order of a run. The machine's speed drifts, so the two sides of a ratio run close together."""

from collections.abc import Iterator
from typing import NamedTuple

COMPARED_WITH = {"sampled": "batch"}  # each engine runs these back to back


class Turn(NamedTuple):
    engine: str
    workload: str
    round_index: int


def schedule(offered: dict[str, list[str]], rounds: dict[str, int]) -> Iterator[Turn]:
    """`offered` has the workloads of each engine, and `rounds` the number of rounds of each workload."""
    groups: dict[str, list[str]] = {}
    for workload in rounds:
        groups.setdefault(COMPARED_WITH.get(workload, workload), []).append(workload)
    for index in range(max(rounds.values(), default=0)):
        for group in groups.values():
            due = [workload for workload in group if index < rounds[workload]]
            turns = [Turn(engine, name, index) for engine in offered for name in due if name in offered[engine]]
            # Alternate the order, so that nothing always runs first.
            yield from reversed(turns) if index % 2 else turns
