"""A step's flat batch as one span of tokens per sequence."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from engine.backends.protocol import Batch


class Span(NamedTuple):
    tokens: NDArray[np.int32]
    start: int  # the position of its first token
    blocks: NDArray[np.int32]
    logit_rows: NDArray[np.int32]  # indices into `tokens`

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def cut(self, first: int, last: int) -> "Span":
        rows = self.logit_rows[(first <= self.logit_rows) & (self.logit_rows < last)]
        return Span(self.tokens[first:last], self.start + first, self.blocks, rows - first)


class Batching(Protocol):
    """A way to run many sequences through a transformers model. It holds their cache."""

    description: str
    block_bytes: int

    def allocate(self, num_blocks: int) -> None:
        """Drops what was cached."""

    def begin_step(self, spans: list[Span]) -> None:
        """These are all the sequences that still run."""

    def forward(self, spans: list[Span]) -> torch.Tensor:
        """The logits that the spans ask for, in order. A sequence has at most one of the spans."""


def spans_of(batch: Batch) -> list[Span]:
    whole = Span(batch.tokens, 0, batch.blocks, batch.logit_rows)
    starts, tables = batch.token_starts.tolist(), np.split(batch.blocks, batch.block_starts[1:-1])
    return [
        whole.cut(first, last)._replace(start=int(batch.positions[first]), blocks=table)
        for first, last, table in zip(starts, starts[1:], tables, strict=False)
    ]


def passes(spans: list[Span], max_logit_rows: int) -> Iterator[list[Span]]:
    """Divides a step into forward passes, so that the logits of each fit in memory."""
    current: list[Span] = []
    room = max_logit_rows
    for span in spans:
        while len(span.logit_rows) > room:
            middle = int(span.logit_rows[room])
            yield [*current, span.cut(0, middle)] if middle else current
            span, current, room = span.cut(middle, len(span.tokens)), [], max_logit_rows
        current.append(span)
        room -= len(span.logit_rows)
    yield current


def similar_lengths(items: Iterable[int], length: Callable[[int], int], max_padded: int) -> list[list[int]]:
    """Groups, longest first. Padding at most doubles an item, and a group of several pads to at most `max_padded`."""
    groups: list[list[int]] = []
    for item in sorted(items, key=length, reverse=True):
        longest = length(groups[-1][0]) if groups else 0
        if groups and longest <= 2 * length(item) and (len(groups[-1]) + 1) * longest <= max_padded:
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups
