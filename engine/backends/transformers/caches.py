"""Joins several sequences' transformers caches into one left-padded batch, and parts them again."""

import copy
from typing import Any

import torch
from transformers import DynamicCache

# The layers that hold nothing but what is handled here.
_JOINABLE = {"DynamicLayer", "LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer", "DummyLayer"}
_PER_TOKEN = ("keys", "values")  # [sequences, heads, tokens, head size]
_STATES = ("conv_states", "recurrent_states")  # dictionaries of [sequences, ...]
_COUNTER = "cumulative_length_linear"


def size(cache: Any, depth: int = 4) -> int:
    """The bytes of the tensors in a cache of any kind."""
    if isinstance(cache, torch.Tensor):
        return cache.nbytes
    parts = cache if isinstance(cache, list | tuple | dict) else getattr(cache, "__dict__", ())
    return sum(size(part, depth - 1) for part in (parts.values() if isinstance(parts, dict) else parts)) if depth else 0


def can_join(cache: Any) -> bool:
    return type(cache) is DynamicCache and all(type(layer).__name__ in _JOINABLE for layer in cache.layers)


def join(caches: list[Any]) -> Any:
    """The longest comes first."""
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


def take_back(cache: Any, joined: Any, row: int, length: int) -> None:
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
