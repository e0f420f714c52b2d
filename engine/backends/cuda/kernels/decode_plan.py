"""Divides a step's decode contexts into parts of similar length, so that a long one does not hold up the rest.

The plan is made on the device, and its size depends only on the number of tiles. So one CUDA graph serves contexts of
every length, and the host does not look at them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

TILE_FIELDS = tl.constexpr(3)  # first token, number of tokens, start of the block table
PART_FIELDS = tl.constexpr(6)  # token, start of the block table, first key, end of the keys, rank, number of parts
MERGE_FIELDS = tl.constexpr(3)  # token, first part, number of parts
MAX_SPLITS = tl.constexpr(64)
MIN_PART_KEYS = 128  # a shorter part would cost more to start and to merge than it saves
_TILES_AT_ONCE = 256


class DecodePlan(NamedTuple):
    counts: torch.Tensor  # how many of `parts` and of `merges` are in use
    parts: torch.Tensor  # those of split contexts come first, and so start first
    merges: torch.Tensor  # one for each split context
    split_parts: int  # the most parts that split contexts can have


@triton.jit
def _contexts(
    tiles: tl.tensor, positions: tl.tensor, first: tl.tensor, count: tl.tensor, window: tl.tensor, AT_ONCE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Some tiles' tokens and tables, and the end and number of their visible keys. Padding has none."""
    indices = first + tl.arange(0, AT_ONCE)
    fields = tiles + TILE_FIELDS * indices
    is_real = tl.load(fields + 1, indices < count, 0) > 0
    token = tl.load(fields, is_real, 0)
    end = tl.load(positions + token, is_real, -1) + 1
    return token, tl.load(fields + 2, is_real, 0), end, tl.minimum(end, window)


@triton.jit
def _divide(length: tl.tensor, longest: tl.tensor, KEYS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The number of parts, and the keys in each: whole passes of attention's loop."""
    splits = tl.minimum(tl.maximum(tl.cdiv(length, longest), 1), MAX_SPLITS)
    keys = tl.maximum(tl.cdiv(length, splits * KEYS), 1) * KEYS
    return tl.cdiv(length, keys), keys


@triton.jit(do_not_specialize=["count", "window"])
def _plan_decodes(
    tiles: tl.tensor,
    positions: tl.tensor,
    counts: tl.tensor,
    parts: tl.tensor,
    merges: tl.tensor,
    count: tl.tensor,
    window: tl.tensor,
    SHARES: tl.constexpr,
    MIN_KEYS: tl.constexpr,
    KEYS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    total = tl.zeros([], tl.int64)
    for first in range(0, count, AT_ONCE):
        total += tl.sum(_contexts(tiles, positions, first, count, window, AT_ONCE)[3].to(tl.int64), 0)
    longest = tl.maximum(tl.cdiv(total, SHARES), MIN_KEYS).to(tl.int32)

    next_whole = tl.zeros([], tl.int32)
    for first in range(0, count, AT_ONCE):
        splits = _divide(_contexts(tiles, positions, first, count, window, AT_ONCE)[3], longest, KEYS)[0]
        next_whole += tl.sum(tl.where(splits > 1, splits, 0), 0)

    next_split = tl.zeros([], tl.int32)
    next_merge = tl.zeros([], tl.int32)
    for first in range(0, count, AT_ONCE):
        token, table, end, length = _contexts(tiles, positions, first, count, window, AT_ONCE)
        splits, keys = _divide(length, longest, KEYS)
        is_split = splits > 1
        wholes, merged, split = (splits == 1).to(tl.int32), is_split.to(tl.int32), tl.where(is_split, splits, 0)
        first_part = tl.where(is_split, next_split + tl.cumsum(split, 0), next_whole + tl.cumsum(wholes, 0)) - splits
        for rank in range(tl.max(splits, 0)):
            part, exists = parts + PART_FIELDS * (first_part + rank), rank < splits
            start = end - length + rank * keys
            tl.store(part, token, exists)
            tl.store(part + 1, table, exists)
            tl.store(part + 2, start, exists)
            tl.store(part + 3, tl.minimum(start + keys, end), exists)
            tl.store(part + 4, rank, exists)
            tl.store(part + 5, splits, exists)
        merge = merges + MERGE_FIELDS * (next_merge + tl.cumsum(merged, 0) - 1)
        tl.store(merge, token, is_split)
        tl.store(merge + 1, first_part, is_split)
        tl.store(merge + 2, splits, is_split)
        next_whole += tl.sum(wholes, 0)
        next_split += tl.sum(split, 0)
        next_merge += tl.sum(merged, 0)
    tl.store(counts, next_whole)
    tl.store(counts + 1, next_merge)


def plan_decodes(tiles: torch.Tensor, positions: torch.Tensor, window: int, shares: int, keys: int) -> DecodePlan:
    """Splits each context that has more than one in `shares` of all the keys."""
    count = len(tiles) // TILE_FIELDS.value
    # Rounding up adds less than one part to a context, and less than doubles the parts of one that is split.
    parts = min(count + shares, count * MAX_SPLITS.value)
    plan = DecodePlan(
        counts=tiles.new_empty(2),
        parts=tiles.new_empty(parts, PART_FIELDS.value),
        merges=tiles.new_empty(min(count, shares), MERGE_FIELDS.value),
        split_parts=min(parts, 2 * shares),
    )
    _plan_decodes[(1,)](tiles, positions, *plan[:3], count, window, shares, MIN_PART_KEYS, keys, _TILES_AT_ONCE)
    return plan
