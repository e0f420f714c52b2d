"""Paged attention with an online softmax.

A tile is a run of one sequence's tokens, given as three numbers: its first token in the batch, how many it has
(none for padding) and where the sequence's block table starts. A program takes a tile and a KV head, with a row
for each token and each query head that shares the KV head, so that a key is read once for all of them.

A decode tile has one token. There a program takes one part of the context, as `decode_plan` divides it, and a second
kernel merges the contexts that have several parts.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from engine.backends.cuda.kernels.checks import require_dense
from engine.backends.cuda.kernels.decode_plan import (
    MAX_SPLITS,
    MERGE_FIELDS,
    PART_FIELDS,
    TILE_FIELDS,
    DecodePlan,
    plan_decodes,
)
from engine.backends.cuda.kernels.gpu import Gpu
from engine.backends.cuda.kernels.paging import LayerCache, slot_offsets
from engine.backends.cuda.layout import Layout

_LOG2_E = tl.constexpr(math.log2(math.e))
_MIN_DOT_SIZE = 16
_NO_WINDOW = 2**31 - 1
_PROGRAMS_PER_PROCESSOR = 4
_PARTS_AT_ONCE = tl.constexpr(16)
# Of the keys in one pass of the loop. Two or three passes' keys and values are in shared memory at once.
_KEY_TILE_BYTES = 16384
# Triton divides the stages between the block table's loads and the loads that depend on them: two ahead for each.
_STAGES = 5


class Scoring(NamedTuple):
    """How one layer weighs the keys."""

    scale: float
    window: int = 0
    soft_cap: float = 0.0
    sinks: torch.Tensor | None = None  # each head's score for a key that has no value


@triton.jit
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    table: tl.tensor,
    kv_head: tl.tensor,
    row_heads: tl.tensor,
    row_offsets: tl.tensor,
    is_row: tl.tensor,
    row_positions: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    window: tl.tensor,
    has_sink: tl.tensor,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    CACHE_GROUPS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The rows' mix of the values from `start` to `end`, and log2 of its weight. Without positions, all are visible."""
    dims = tl.arange(0, PADDED_HEAD)[None, :]
    query = tl.load(queries + row_offsets[:, None] + dims, is_row[:, None] & (dims < HEAD), 0.0)
    peak = tl.full(is_row.shape, -1e30, tl.float32)  # finite, so that a row with no visible key yet makes no NaN
    total = tl.zeros(is_row.shape, tl.float32)
    if sinks is not None:
        peak = tl.where(has_sink, tl.load(sinks + row_heads).to(tl.float32) * _LOG2_E, peak)
        total = tl.where(has_sink, 1.0, total)
    mixed = tl.zeros(query.shape, tl.float32)
    for first_key in range(start, end, KEYS):
        seen = first_key + tl.arange(0, KEYS)
        is_seen = seen < end
        offsets = slot_offsets(table, seen, is_seen, kv_head, KV_HEADS, HEAD, BLOCK, CACHE_GROUPS)[:, None] + dims
        # Slots past the end hold another request's leftovers. A weight of zero would not silence a NaN there.
        key = tl.load(keys + offsets, is_seen[:, None] & (dims < HEAD), 0.0)
        value = tl.load(values + offsets, is_seen[:, None] & (dims < HEAD), 0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if SOFT_CAP > 0:
            tanh = 1 - 2 / (1 + tl.exp2(scores * (2 * _LOG2_E * SCALE / SOFT_CAP)))
            scores = tanh * (SOFT_CAP * _LOG2_E)
        else:
            scores *= SCALE * _LOG2_E
        if row_positions is None:
            visible = is_seen[None, :]
        else:  # unsigned, a later key is further away than any window
            visible = (row_positions[:, None] - seen[None, :]).to(tl.uint32) < window.to(tl.uint32)
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak
    total = tl.where(is_row, total, 1.0)
    return mixed / total[:, None], peak + tl.log2(total)


@triton.jit
def _store_rows(out: tl.tensor, offsets: tl.tensor, rows: tl.tensor, is_row: tl.tensor, HEAD: tl.constexpr) -> None:
    dims = tl.arange(0, rows.shape[1])[None, :]
    tl.store(out + offsets[:, None] + dims, rows.to(out.dtype.element_ty), is_row[:, None] & (dims < HEAD))


@triton.jit(do_not_specialize=["cache_group", "window"])
def _attend_prefills(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    cache_group: tl.tensor,
    tiles: tl.tensor,
    positions: tl.tensor,
    window: tl.tensor,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    CACHE_GROUPS: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tile, kv_head = tiles + TILE_FIELDS * (tl.program_id(0) // KV_HEADS), tl.program_id(0) % KV_HEADS
    first_token, count, table = tl.load(tile), tl.load(tile + 1), blocks + tl.load(tile + 2) + cache_group
    if count == 0:
        return
    first_position = tl.load(positions + first_token)
    row_tokens, row_heads = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    is_row = row_tokens < count
    offsets = ((first_token + row_tokens).to(tl.int64) * (KV_HEADS * GROUP) + row_heads) * HEAD
    start, end = tl.maximum(first_position - window + 1, 0), first_position + count
    mixed, _ = _attend(
        queries, keys, values, sinks, table, kv_head, row_heads, offsets, is_row, first_position + row_tokens,
        start, end, window, True, SCALE, SOFT_CAP, KV_HEADS, HEAD, PADDED_HEAD, BLOCK, CACHE_GROUPS, KEYS,
    )  # fmt: skip
    _store_rows(out, offsets, mixed, is_row, HEAD)


@triton.jit(do_not_specialize=["cache_group"])
def _attend_decodes(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    cache_group: tl.tensor,
    counts: tl.tensor,
    parts: tl.tensor,
    part_mixes: tl.tensor,
    part_weights: tl.tensor,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    CACHE_GROUPS: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    index, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    if index >= tl.load(counts):
        return
    part = parts + PART_FIELDS * index
    token, table = tl.load(part), blocks + tl.load(part + 1) + cache_group
    start, end, rank, splits = tl.load(part + 2), tl.load(part + 3), tl.load(part + 4), tl.load(part + 5)
    row_heads, is_row = kv_head * GROUP + tl.arange(0, ROWS) % GROUP, tl.arange(0, ROWS) < GROUP
    offsets = (token.to(tl.int64) * (KV_HEADS * GROUP) + row_heads) * HEAD
    mixed, log_weight = _attend(
        queries, keys, values, sinks, table, kv_head, row_heads, offsets, is_row, None,
        start, end, None, rank == 0, SCALE, SOFT_CAP, KV_HEADS, HEAD, PADDED_HEAD, BLOCK, CACHE_GROUPS, KEYS,
    )  # fmt: skip
    if splits == 1:
        _store_rows(out, offsets, mixed, is_row, HEAD)
    else:
        part_heads = index * (KV_HEADS * GROUP) + row_heads
        _store_rows(part_mixes, part_heads * HEAD, mixed, is_row, HEAD)
        tl.store(part_weights + part_heads, log_weight, is_row)


@triton.jit
def _merge_parts(
    counts: tl.tensor,
    merges: tl.tensor,
    part_mixes: tl.tensor,
    part_weights: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
) -> None:
    index, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    if index >= tl.load(counts + 1):
        return
    merge = merges + MERGE_FIELDS * index
    token, first_part, splits = tl.load(merge).to(tl.int64), tl.load(merge + 1), tl.load(merge + 2)
    every, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_HEAD)
    logs = tl.load(part_weights + (first_part + every) * HEADS + head, every < splits, float("-inf"))
    peak = tl.max(logs, 0)
    mixed = tl.zeros([_PARTS_AT_ONCE, PADDED_HEAD], tl.float32)
    for first in range(0, splits, _PARTS_AT_ONCE):
        ranks = first + tl.arange(0, _PARTS_AT_ONCE)[:, None]
        own = (first_part + ranks) * HEADS + head
        weights = tl.exp2(tl.load(part_weights + own, ranks < splits, float("-inf")) - peak)
        mixed += weights * tl.load(part_mixes + own * HEAD + dims, (ranks < splits) & (dims < HEAD), 0.0)
    result = tl.sum(mixed, 0) / tl.sum(tl.exp2(logs - peak), 0)
    tl.store(out + (token * HEADS + head) * HEAD + dims, result.to(out.dtype.element_ty), dims < HEAD)


class PagedAttention:
    """Launches the kernels with the tile sizes that suit one model."""

    def __init__(self, heads: int, kv_heads: int, head_size: int, dtype: torch.dtype, gpu: Gpu) -> None:
        self._heads, self._kv_heads, self._head_size = heads, kv_heads, head_size
        self._group = heads // kv_heads
        self._shares = triton.cdiv(_PROGRAMS_PER_PROCESSOR * gpu.processors, kv_heads)
        self._padded_head = max(_MIN_DOT_SIZE, triton.next_power_of_2(head_size))
        self._decode_rows = max(_MIN_DOT_SIZE, triton.next_power_of_2(self._group))
        self._prefill_rows = self._decode_rows
        self._decode_keys = self._prefill_keys = _MIN_DOT_SIZE
        if dtype != torch.float32:  # which has no tensor cores, so that its products are spelled out in registers
            keys = _KEY_TILE_BYTES // (self._padded_head * dtype.itemsize)
            self._prefill_rows = max(64, self._decode_rows)
            self._decode_keys = max(_MIN_DOT_SIZE, min(64, keys))
            self._prefill_keys = max(_MIN_DOT_SIZE, min(64, keys if gpu.has_large_tiles else keys // 2))
        self.tile_tokens = self._prefill_rows // self._group

    def plan(self, layout: Layout[torch.Tensor], window: int) -> DecodePlan | None:
        """Serves every layer that has this window. A step without decodes needs none."""
        if not len(layout.decode_tiles):
            return None
        require_dense(layout.decode_tiles, layout.positions)
        return plan_decodes(layout.decode_tiles, layout.positions, _reach(window), self._shares, self._decode_keys)

    def __call__(
        self,
        queries: torch.Tensor,
        cache: LayerCache,
        layout: Layout[torch.Tensor],
        plan: DecodePlan | None,
        scoring: Scoring,
    ) -> torch.Tensor:
        """[tokens, heads * head size]. The rows of padding tokens are left unset."""
        require_dense(queries, cache.keys, cache.values, layout.blocks, layout.positions, layout.prefill_tiles)
        heads, kv_heads, head_size = self._heads, self._kv_heads, self._head_size
        out = queries.new_empty(queries.shape[0], heads * head_size)
        shared = (queries, cache.keys, cache.values, scoring.sinks, layout.blocks, out, cache.group)
        constants = {
            "SCALE": scoring.scale,
            "SOFT_CAP": scoring.soft_cap,
            "KV_HEADS": kv_heads,
            "GROUP": self._group,
            "HEAD": head_size,
            "PADDED_HEAD": self._padded_head,
            "BLOCK": cache.keys.shape[2],
            "CACHE_GROUPS": cache.groups,
            "num_warps": 8 if self._padded_head > 128 else 4,
            "num_stages": _STAGES,
        }
        if tiles := len(layout.prefill_tiles) // TILE_FIELDS.value:
            places = (layout.prefill_tiles, layout.positions, _reach(scoring.window))
            _attend_prefills[(tiles * kv_heads,)](
                *shared, *places, KEYS=self._prefill_keys, ROWS=self._prefill_rows, **constants
            )
        if plan is not None:
            mixes = queries.new_empty(plan.split_parts, heads, head_size, dtype=torch.float32)
            weights = mixes.new_empty(plan.split_parts, heads)
            _attend_decodes[(len(plan.parts) * kv_heads,)](
                *shared,
                plan.counts,
                plan.parts,
                mixes,
                weights,
                KEYS=self._decode_keys,
                ROWS=self._decode_rows,
                **constants,
            )
            _merge_parts[(len(plan.merges) * heads,)](
                plan.counts, plan.merges, mixes, weights, out, heads, head_size, self._padded_head
            )
        return out


def _reach(window: int) -> int:
    return min(window or _NO_WINDOW, _NO_WINDOW)
