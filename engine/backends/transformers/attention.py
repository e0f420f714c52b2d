"""Attention over a paged KV cache, registered with transformers in place of a model's own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from engine.backends.protocol import BLOCK_SIZE
from engine.backends.transformers.spans import Span, similar_lengths

_IMPLEMENTATION = "tideloop"
# How many cache slots are gathered for one call: on a CPU they should stay in its cache, and a GPU wants few calls.
_GATHERED_SLOTS = {"cpu": 2**10, "cuda": 2**16}
_MAX_SCORES_PER_HEAD = 2**22
_HARMLESS_TENSORS = {"position_ids", "cache_position"}

LayerCache = tuple[torch.Tensor, torch.Tensor]  # keys and values, each [slots, KV heads, head size]

# Some models hand no keyword arguments down to their attention. Each thread sees its own value.
_current_pass: ContextVar["PagedPass"] = ContextVar("paged_pass")


class _Window(NamedTuple):
    """Stands in for a layer's mask: how many positions a token sees, itself included; 0 for all."""

    size: int


class _Group(NamedTuple):
    """Queries that attend in one call: part of one sequence's prefill, or several sequences' decodes."""

    rows: torch.Tensor  # [sequences, queries]: tokens of the pass
    slots: torch.Tensor  # [sequences, keys]
    visible: torch.Tensor  # [sequences, 1, queries, keys]


class Gatherer:
    """Copies cache slots into buffers that it keeps: on a CPU, fresh memory costs more than the attention does."""

    def __init__(self) -> None:
        self._buffers: dict[torch.dtype, torch.Tensor] = {}

    def __call__(self, cache: torch.Tensor, slots: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """[sequences, heads, slots, head size], valid until the next call."""
        shape = torch.Size((slots.numel(), *cache.shape[1:]))
        found = torch.index_select(cache, 0, slots.view(-1), out=self._buffer(shape, cache.dtype, cache.device))
        if dtype != cache.dtype:
            found = self._buffer(shape, dtype, cache.device).copy_(found)
        return found.unflatten(0, slots.shape).transpose(1, 2)

    def _buffer(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        size = shape.numel()
        if dtype not in self._buffers or len(self._buffers[dtype]) < size:
            self._buffers[dtype] = torch.empty(size + size // 4, dtype=dtype, device=device)  # sequences grow
        return self._buffers[dtype][:size].view(shape)


class PagedPass:
    """One forward pass. Each attention call takes the next of the caches, whichever module makes it."""

    def __init__(
        self,
        spans: list[Span],
        next_cache: Callable[..., LayerCache],
        gatherers: tuple[Gatherer, Gatherer],
        device: torch.device,
    ) -> None:
        self._gather_keys, self._gather_values = gatherers
        self._spans, self._next_cache, self._device = spans, next_cache, device
        self._first_rows = np.cumsum([0, *(len(span.tokens) for span in spans)]).tolist()
        self._slots = [
            (span.blocks[:, None].astype(int) * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel() for span in spans
        ]
        new_slots = [slots[span.start : span.end] for span, slots in zip(spans, self._slots, strict=True)]
        self._new_slots = torch.as_tensor(np.concatenate(new_slots), device=device)
        self._groups: dict[int, list[_Group]] = {}

    @contextmanager
    def serving(self, config: Any) -> Iterator[None]:
        """Meanwhile, the model with this configuration attends through this pass."""
        own, config._attn_implementation = config._attn_implementation, _IMPLEMENTATION
        token = _current_pass.set(self)
        try:
            yield
        finally:
            _current_pass.reset(token)
            config._attn_implementation = own

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int, **scoring: Any
    ) -> torch.Tensor:
        """All are [tokens, heads, head size]."""
        keys, values = self._next_cache(key, value)
        keys.index_copy_(0, self._new_slots, key)
        values.index_copy_(0, self._new_slots, value)
        if window not in self._groups:
            self._groups[window] = list(self._plan(window))
        out = query.new_empty(*query.shape[:2], value.shape[-1])
        for rows, slots, visible in self._groups[window]:
            # On a CPU, torch attends from a lone query several times slower in 16 bits, even counting the widening.
            dtype = torch.float32 if query.is_cpu and rows.shape[1] == 1 else query.dtype
            seen = self._gather_keys(keys, slots, dtype), self._gather_values(values, slots, dtype)
            out[rows] = _attend(query[rows].transpose(1, 2).to(dtype), *seen, visible, **scoring).to(out.dtype)
        return out

    def _plan(self, window: int) -> Iterator[_Group]:
        def seen(index: int) -> int:
            return min(self._spans[index].end, window or self._spans[index].end)

        decodes = [index for index, span in enumerate(self._spans) if len(span.tokens) == 1]
        for members in similar_lengths(decodes, seen, _GATHERED_SLOTS[self._device.type]):
            yield self._group(members, np.arange(1), window)
        for index, span in enumerate(self._spans):
            if len(span.tokens) > 1:
                tile = max(1, _MAX_SCORES_PER_HEAD // span.end)
                for first in range(0, len(span.tokens), tile):
                    yield self._group([index], np.arange(first, min(first + tile, len(span.tokens))), window)

    def _group(self, members: list[int], offsets: np.ndarray, window: int) -> _Group:
        queries = np.array([[self._spans[index].start] for index in members]) + offsets
        oldest = (queries[:, :1] + 1 - window).clip(min=0) if window else np.zeros_like(queries[:, :1])
        newest = queries[:, -1:]
        keys = oldest + np.arange((newest - oldest).max() + 1)
        # Padding repeats the sequence's own last slot. Any other could hold a NaN, which no mask hides.
        slots = np.stack(
            [self._slots[index][own] for index, own in zip(members, np.minimum(keys, newest), strict=True)]
        )
        rows = np.array([[self._first_rows[index]] for index in members]) + offsets
        rows_, slots_, query_at, key_at = (
            torch.as_tensor(array, device=self._device)
            for array in (rows, slots, queries[:, None, :, None], keys[:, None, None])
        )
        visible = key_at <= query_at
        return _Group(rows_, slots_, visible & (key_at > query_at - window) if window else visible)


def _attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    visible: torch.Tensor,
    *,
    scale: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Takes [sequences, heads, tokens, head size], and returns the heads after the tokens."""
    sequences, heads, count, size = query.shape
    kv_heads = keys.shape[1]
    # The heads that share keys become more queries of one head, so that keys are never repeated.
    query = query.reshape(sequences, kv_heads, -1, size)
    if count > 1 and heads > kv_heads:
        visible = visible.repeat(1, 1, heads // kv_heads, 1)
    if softcap is None and sinks is None:
        mixed = functional.scaled_dot_product_attention(query, keys, values, attn_mask=visible, scale=scale)
    else:
        scores = (query @ keys.mT).float() * scale
        if softcap is not None:
            scores = (scores / softcap).tanh() * softcap
        scores.masked_fill_(~visible, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:  # each head has one more score, with no value behind it
            total = total.logaddexp(sinks.float().repeat_interleave(count).view(kv_heads, -1, 1))
        mixed = (scores - total).exp().to(values.dtype) @ values
    return mixed.reshape(sequences, heads, count, -1).transpose(1, 2)


def _mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Window:
    if use_vmap:
        raise NotImplementedError("the model adds to the attention mask")
    return _Window(local_size or 0)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    unknown = {name for name, item in others.items() if isinstance(item, torch.Tensor)} - _HARMLESS_TENSORS
    if unknown or not isinstance(attention_mask, _Window):
        raise NotImplementedError(f"the model's attention takes {', '.join(sorted(unknown)) or 'a mask of its own'}")
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return _current_pass.get().attend(
        query, key, value, attention_mask.size, scale=scale, softcap=softcap, sinks=s_aux
    )[None], None


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
