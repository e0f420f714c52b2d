"""For any model: each sequence keeps the cache that the model itself makes, be it keys or a recurrent state."""

import sys
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
import torch

from engine.backends.protocol import BLOCK_SIZE
from engine.backends.transformers import caches
from engine.backends.transformers.model import Model
from engine.backends.transformers.spans import Span, similar_lengths

_MAX_PADDED_TOKENS = 2**15
_BYTES_PER_TOKEN_ID = 8


class Reuse(Enum):
    """The most tokens that the model's cache can be trusted to go on by. A longer span starts its sequence over."""

    ANY = sys.maxsize
    ONE_TOKEN = 1
    NEVER = 0


@dataclass
class _Sequence:
    tokens: list[int] = field(default_factory=list)
    cache: Any = None


class Separate:
    def __init__(self, model: Model, reuse: Reuse, *, batch_decodes: bool = False) -> None:
        self._model, self._reuse, self._batch_decodes = model, reuse, batch_decodes
        self._sequences: dict[int, _Sequence] = {}  # by first block, which is its own as no prefix is shared
        self.description = "padded batches" if batch_decodes else "one sequence at a time"
        self.block_bytes = BLOCK_SIZE * _BYTES_PER_TOKEN_ID
        if reuse is Reuse.NEVER:
            self.description += " with no cache"
            return
        short, long = (self._start([0] * length, np.zeros(1, np.int32))[1] for length in (1, 2))
        if long is None or (batch_decodes and not caches.can_join(long)):
            raise NotImplementedError("the model's cache is of an unknown kind")
        self.block_bytes += BLOCK_SIZE * (caches.size(long) - caches.size(short))

    def allocate(self, num_blocks: int) -> None:
        """Blocks only count tokens here. The caches grow with their sequences."""
        self._sequences = {}

    def begin_step(self, spans: list[Span]) -> None:
        self._sequences = {
            span.blocks[0]: self._sequences[span.blocks[0]] if span.start else _Sequence() for span in spans
        }

    def forward(self, spans: list[Span]) -> torch.Tensor:
        logits: dict[int, torch.Tensor] = {}
        if self._batch_decodes:
            cached = {block for block, sequence in self._sequences.items() if sequence.cache is not None}
            decodes = [index for index, span in enumerate(spans) if span.blocks[0] in cached and len(span.tokens) == 1]
            for members in similar_lengths(decodes, lambda index: spans[index].end, _MAX_PADDED_TOKENS):
                if len(members) > 1:
                    logits |= zip(members, self._decode([spans[index] for index in members]), strict=True)
        return torch.cat([logits[index] if index in logits else self._alone(span) for index, span in enumerate(spans)])

    def _extend(self, span: Span) -> _Sequence:
        sequence = self._sequences[span.blocks[0]]
        if len(sequence.tokens) != span.start:
            raise RuntimeError(f"a sequence with {len(sequence.tokens)} tokens cannot go on at {span.start}")
        sequence.tokens += span.tokens.tolist()
        return sequence

    def _alone(self, span: Span) -> torch.Tensor:
        sequence = self._extend(span)
        if sequence.cache is not None and len(span.tokens) <= self._reuse.value:
            inputs = span.tokens[None], span.logit_rows, np.array([span.start])
            logits, sequence.cache = self._model.run_cached(*inputs, sequence.cache)
            return logits[0]
        sequence.cache = None
        if self._reuse is not Reuse.ANY and not len(span.logit_rows):  # the next chunk would start over anyway
            return torch.empty(
                0, self._model.text_config.vocab_size, dtype=self._model.dtype, device=self._model.device
            )
        logits, sequence.cache = self._start(sequence.tokens, span.logit_rows + span.start)
        return logits[0]

    def _start(self, tokens: list[int], rows: np.ndarray) -> tuple[torch.Tensor, Any]:
        if self._reuse is Reuse.NEVER:
            return self._model.run(np.array([tokens]), rows, use_cache=False).logits, None
        return self._model.run_cached(np.array([tokens]), rows, np.zeros(1, int), None)

    def _decode(self, spans: list[Span]) -> list[torch.Tensor]:
        """The longest comes first."""
        sequences = [self._extend(span) for span in spans]
        tokens, starts = np.stack([span.tokens for span in spans]), np.array([span.start for span in spans])
        joined = caches.join([sequence.cache for sequence in sequences])
        logits, joined = self._model.run_cached(tokens, np.zeros(1, int), starts, joined)
        for row, (sequence, span) in enumerate(zip(sequences, spans, strict=True)):
            caches.take_back(sequence.cache, joined, row, span.end)
        return [own[: len(span.logit_rows)] for own, span in zip(logits, spans, strict=True)]
