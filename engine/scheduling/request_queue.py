"""The order in which waiting requests are admitted."""

import heapq
import itertools
from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")

OLDEST_EVERY = 4


class RequestQueue(Generic[T]):
    """Lowest priority number first, but every fourth turn goes to the oldest, so nobody starves."""

    def __init__(self) -> None:
        self._tickets: OrderedDict[T, int] = OrderedDict()
        self._holders: dict[int, T] = {}
        self._heap: list[tuple[int, int]] = []
        self._next_ticket = itertools.count()
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._tickets)

    def __contains__(self, item: T) -> bool:
        return item in self._tickets

    def push(self, item: T, priority: int) -> None:
        ticket = self._tickets[item] = next(self._next_ticket)
        self._holders[ticket] = item
        heapq.heappush(self._heap, (priority, ticket))

    def peek(self) -> T:
        if self._overtakes >= OLDEST_EVERY - 1:
            return next(iter(self._tickets))
        while self._heap[0][1] not in self._holders:
            heapq.heappop(self._heap)
        return self._holders[self._heap[0][1]]

    def pop(self) -> T:
        item = self.peek()
        self._overtakes = 0 if item is next(iter(self._tickets)) else self._overtakes + 1
        self.remove(item)
        return item

    def remove(self, item: T) -> None:
        del self._holders[self._tickets.pop(item)]
        if len(self._heap) > 2 * len(self._holders) + 16:
            self._heap = sorted(entry for entry in self._heap if entry[1] in self._holders)
