"""For any model: each sequence keeps the cache that the model itself makes, be it keys or a recurrent state."""

import copy
import sys
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from engine.backends.protocol import BLOCK_SIZE
from engine.backends.transformers.model import Model
from engine.backends.transformers.spans import Span, similar_lengths

_MAX_PADDED_TOKENS = 2**15
_BYTES_PER_TOKEN_ID = 8
# The cache layers that hold nothing but what is handled here.
_JOINABLE = {"DynamicLayer", "LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer", "DummyLayer"}
_PER_TOKEN = ("keys", "values")  # [sequences, heads, tokens, head size]
_STATES = ("conv_states", "recurrent_states")  # dictionaries of [sequences, ...]
_COUNTER = "cumulative_length_linear"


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
        if long is None or (batch_decodes and not _can_join(long)):
            raise NotImplementedError("the model's cache is of an unknown kind")
        self.block_bytes += BLOCK_SIZE * (_size(long) - _size(short))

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
            model = self._model
            return torch.empty(0, model.text_config.vocab_size, dtype=model.dtype, device=model.device)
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
        joined = _join([sequence.cache for sequence in sequences])
        logits, joined = self._model.run_cached(tokens, np.zeros(1, int), starts, joined)
        for row, (sequence, span) in enumerate(zip(sequences, spans, strict=True)):
            _take_back(sequence.cache, joined, row, span.end)
        return [own[: len(span.logit_rows)] for own, span in zip(logits, spans, strict=True)]


def _size(cache: Any, depth: int = 4) -> int:
    """The bytes of the tensors in a cache of any kind."""
    if isinstance(cache, torch.Tensor):
        return cache.nbytes
    parts = cache if isinstance(cache, list | tuple | dict) else getattr(cache, "__dict__", ())
    return sum(_size(part, depth - 1) for part in (parts.values() if isinstance(parts, dict) else parts) if depth)


def _can_join(cache: Any) -> bool:
    return type(cache) is DynamicCache and all(type(layer).__name__ in _JOINABLE for layer in cache.layers)


def _join(caches: list[Any]) -> Any:
    """One left-padded batch of several sequences' caches. The longest comes first."""
    joined = copy.copy(caches[0])
    joined.layers = [copy.copy(layer) for layer in joined.layers]
    for layer, *owners in zip(joined.layers, *(cache.layers for cache in caches), strict=True):
        for name in _PER_TOKEN:
            if (longest := getattr(layer, name, None)) is not None:
                padded = longest.new_zeros(len(owners), *longest.shape[1:])
                for row, owner in zip(padded, owners, strict=True):
                    own = getattr(owner, name)[0]
                    row[:, row.shape[1] - own.shape[1] :] = own
                setattr(layer, name, padded)
        for name in _STATES:
            if hasattr(layer, name):
                states = {
                    key: None if state is None else torch.cat([getattr(owner, name)[key] for owner in owners])
                    for key, state in getattr(layer, name).items()
                }
                setattr(layer, name, states)
        if hasattr(layer, _COUNTER):
            setattr(layer, _COUNTER, getattr(layer, _COUNTER).clone())
    return joined


def _take_back(cache: Any, joined: Any, row: int, length: int) -> None:
    """Makes `cache` a view of one row of the batch, which has gone on to `length` tokens."""
    own = slice(row, row + 1)
    for layer, batch in zip(cache.layers, joined.layers, strict=True):
        for name in _PER_TOKEN:
            if (padded := getattr(batch, name, None)) is not None:
                setattr(layer, name, padded[own, :, -length:])
        for name in _STATES:
            for key, state in getattr(batch, name, {}).items():
                getattr(layer, name)[key] = None if state is None else state[own]
        if getattr(layer, _COUNTER, 0):
            getattr(layer, _COUNTER).fill_(length)
