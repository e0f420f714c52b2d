"""Everything between the QKV product and attention: the norms of queries and keys, RoPE and the cache write."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from engine.backends.cuda.kernels.checks import require_dense, require_shape
from engine.backends.cuda.kernels.paging import LayerCache, slot_offsets
from engine.backends.cuda.layout import Layout


class QkNorms(NamedTuple):
    query: torch.Tensor | None = None
    key: torch.Tensor | None = None
    mean_squares: torch.Tensor | None = None  # [tokens, 2] for norms of whole projections, else each head has its own
    epsilon: float = 0.0


class Rotation(NamedTuple):
    cos_sin: torch.Tensor | None = None  # row p has position p's cosines, then its sines
    query_scales: torch.Tensor | None = None  # by position


@triton.jit
def _load_run(pointer: tl.tensor, is_head: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    return tl.load(pointer + dims, is_head & (dims < SIZE), 0.0).to(tl.float32)


@triton.jit
def _store_run(pointer: tl.tensor, run: tl.tensor, is_head: tl.tensor, SIZE: tl.constexpr) -> None:
    dims = tl.arange(0, run.shape[1])[None, :]
    tl.store(pointer + dims, run.to(pointer.dtype.element_ty), is_head & (dims < SIZE))


@triton.jit
def _norm_and_rotate(
    source: tl.tensor,
    target: tl.tensor,
    norm: tl.tensor,
    mean_square: tl.tensor,
    first_head: tl.tensor,
    angles: tl.tensor,
    factor: tl.tensor,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A head is two runs of `PAIRS` numbers that turn together, and a rest that does not."""
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    is_head = heads < HEADS
    source += heads * HEAD
    target += heads * HEAD
    if norm is not None:
        if mean_square is None:
            whole = _load_run(source, is_head, HEAD)
            factor *= tl.rsqrt(tl.sum(whole * whole, 1)[:, None] / HEAD + EPSILON)
            norm += 0 * heads
        else:
            factor *= tl.rsqrt(mean_square + EPSILON)
            norm += (first_head + heads) * HEAD
    if PAIRS > 0:
        first, second = _load_run(source, is_head, PAIRS) * factor, _load_run(source + PAIRS, is_head, PAIRS) * factor
        if norm is not None:
            first *= _load_run(norm, is_head, PAIRS)
            second *= _load_run(norm + PAIRS, is_head, PAIRS)
        cos, sin = _load_run(angles, True, PAIRS), _load_run(angles + PAIRS, True, PAIRS)
        _store_run(target, first * cos - second * sin, is_head, PAIRS)
        _store_run(target + PAIRS, second * cos + first * sin, is_head, PAIRS)
    REST: tl.constexpr = HEAD - 2 * PAIRS
    if REST > 0:
        rest = _load_run(source + 2 * PAIRS, is_head, REST) * factor
        if norm is not None:
            rest *= _load_run(norm + 2 * PAIRS, is_head, REST)
        _store_run(target + 2 * PAIRS, rest, is_head, REST)


@triton.jit(do_not_specialize=["cache_group"])
def _rotate_and_cache(
    qkv: tl.tensor,
    queries: tl.tensor,
    positions: tl.tensor,
    token_tables: tl.tensor,
    blocks: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cache_group: tl.tensor,
    CACHE_GROUPS: tl.constexpr,
    cos_sin: tl.tensor,
    query_scales: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    mean_squares: tl.tensor,
    EPSILON: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position, table = tl.load(positions + token), tl.load(token_tables + token)
    if table < 0:
        return
    slot = slot_offsets(blocks + table + cache_group, position, True, kv_head, KV_HEADS, HEAD, BLOCK, CACHE_GROUPS)
    row = qkv + token * ((GROUP + 2) * KV_HEADS * HEAD)
    angles = None if cos_sin is None else cos_sin + position.to(tl.int64) * (2 * PAIRS)

    query, rotated = row + kv_head * (GROUP * HEAD), queries + (token * KV_HEADS + kv_head) * (GROUP * HEAD)
    square = None if mean_squares is None else tl.load(mean_squares + 2 * token)
    factor = 1.0 if query_scales is None else tl.load(query_scales + position)
    _norm_and_rotate(query, rotated, query_norm, square, kv_head * GROUP, angles, factor, EPSILON, GROUP, HEAD, PAIRS)

    key = row + (GROUP * KV_HEADS + kv_head) * HEAD
    square = None if mean_squares is None else tl.load(mean_squares + 2 * token + 1)
    _norm_and_rotate(key, keys + slot, key_norm, square, kv_head, angles, 1.0, EPSILON, 1, HEAD, PAIRS)
    _store_run(values + slot, _load_run(key + KV_HEADS * HEAD, True, HEAD), True, HEAD)


def rotate_and_cache(
    qkv: torch.Tensor, cache: LayerCache, layout: Layout[torch.Tensor], rotation: Rotation, norms: QkNorms
) -> torch.Tensor:
    """Caches each token's key and value, and returns the queries: [tokens, heads, head size]. Padding is skipped."""
    _, kv_heads, block_size, head = cache.keys.shape
    places, tokens = (layout.positions, layout.token_tables, layout.blocks), len(layout.positions)
    group = qkv.shape[1] // (kv_heads * head) - 2
    require_dense(qkv, cache.keys, cache.values, *places)
    require_shape(qkv, tokens, (group + 2) * kv_heads * head)
    queries = qkv.new_empty(tokens, group * kv_heads, head)
    pairs = 0 if rotation.cos_sin is None else rotation.cos_sin.shape[1] // 2
    _rotate_and_cache[(tokens, kv_heads)](
        qkv, queries, *places, *cache, *rotation, *norms, kv_heads, group, head, pairs, block_size, num_warps=2
    )
    return queries


@triton.jit
def _mean_squares(qkv: tl.tensor, out: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = qkv + token * (QUERIES + 2 * KEYS)
    queries, keys = _load_run(row, True, QUERIES), _load_run(row + QUERIES, True, KEYS)
    tl.store(out + 2 * token, tl.sum(queries * queries) / QUERIES)
    tl.store(out + 2 * token + 1, tl.sum(keys * keys) / KEYS)


def mean_squares(qkv: torch.Tensor, queries: int, keys: int) -> torch.Tensor:
    """[tokens, 2]: of each token's queries, and of its keys."""
    require_dense(qkv)
    require_shape(qkv, len(qkv), queries + 2 * keys)
    out = qkv.new_empty(len(qkv), 2, dtype=torch.float32)
    _mean_squares[(len(qkv),)](qkv, out, queries, keys, num_warps=8)
    return out
