"""Which replica gets a request: one that has seen its prefix, unless that one is overloaded."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol, TypeVar

SHORTEST_PREFIX = 64  # tokens
REMEMBERED_MARKS = 16384  # for each replica


def marks_of(tokens: Sequence[int], cache_key: str | None) -> list[int]:
    """Hashes of the first 64, 128, 256... tokens, and last of the key. A later mark is the stronger tie."""
    marks, length = [], SHORTEST_PREFIX
    while length <= len(tokens):
        marks.append(hash(tuple(tokens[:length])))
        length *= 2
    return marks if cache_key is None else [*marks, hash(cache_key)]


class Seen:
    """The marks of a replica's latest requests. It is a guess at its cache, and a wrong one only costs time."""

    def __init__(self) -> None:
        self._marks: OrderedDict[int, None] = OrderedDict()

    def add(self, marks: list[int]) -> None:
        for mark in marks:
            self._marks[mark] = None
            self._marks.move_to_end(mark)
        while len(self._marks) > REMEMBERED_MARKS:
            self._marks.popitem(last=False)

    def strength(self, marks: list[int]) -> int:
        return sum(1 << place for place, mark in enumerate(marks) if mark in self._marks)


class Candidate(Protocol):
    seen: Seen

    @property
    def load(self) -> int: ...


C = TypeVar("C", bound=Candidate)


def route(replicas: Sequence[C], marks: list[int], max_batch_size: int) -> C:
    """A replica is overloaded when it is well ahead of the idlest, or has a full batch while that one has room."""
    chosen = min(replicas, key=lambda replica: replica.load)
    if marks:
        limit = chosen.load + max(4, max_batch_size // 4)
        if chosen.load < max_batch_size:
            limit = min(limit, max_batch_size)
        able = (replica for replica in replicas if replica.load < limit)
        chosen = min(able, key=lambda replica: (-replica.seen.strength(marks), replica.load))
        chosen.seen.add(marks)
    return chosen
