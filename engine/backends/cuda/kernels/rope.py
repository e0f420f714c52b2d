"""Everything between the QKV product and attention: per-head norms, RoPE and the cache write."""

import torch
import triton
import triton.language as tl

from engine.backends.cuda.kernels.checks import require_dense, require_shape


@triton.jit
def _norm_and_rotate(
    source: tl.tensor,
    target: tl.tensor,
    norm: tl.tensor,
    cos_sin: tl.tensor,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    ROTATE: tl.constexpr,
) -> None:
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    is_pair = pairs < HALF
    inside = (heads < HEADS) & is_pair
    offsets = heads * (2 * HALF) + pairs
    first = tl.load(source + offsets, inside, 0.0).to(tl.float32)
    second = tl.load(source + offsets + HALF, inside, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + EPSILON)[:, None]
        first = first * scale * tl.load(norm + pairs, is_pair, 0.0).to(tl.float32)
        second = second * scale * tl.load(norm + pairs + HALF, is_pair, 0.0).to(tl.float32)
    if ROTATE:
        cos = tl.load(cos_sin + pairs, is_pair, 0.0)
        sin = tl.load(cos_sin + pairs + HALF, is_pair, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    tl.store(target + offsets, first.to(target.dtype.element_ty), inside)
    tl.store(target + offsets + HALF, second.to(target.dtype.element_ty), inside)


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    token_blocks: tl.tensor,
    cos_sin: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    EPSILON: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    ROTATE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    position = tl.load(positions + token)
    block = tl.load(token_blocks + token).to(tl.int64)
    if block >= 0:
        row = qkv + token * ((GROUP + 2) * KV_HEADS * HEAD)
        angles = cos_sin + position.to(tl.int64) * HEAD
        query = row + kv_head * (GROUP * HEAD)
        rotated = queries + (token * KV_HEADS + kv_head) * (GROUP * HEAD)
        _norm_and_rotate(
            query, rotated, query_norm, angles, EPSILON, GROUP, PADDED_GROUP, HEAD // 2, PADDED_HEAD // 2, ROTATE
        )
        key = row + (GROUP * KV_HEADS + kv_head) * HEAD
        slot = ((block * KV_HEADS + kv_head) * BLOCK + position % BLOCK) * HEAD
        _norm_and_rotate(key, keys + slot, key_norm, angles, EPSILON, 1, 1, HEAD // 2, PADDED_HEAD // 2, ROTATE)
        dims = tl.arange(0, PADDED_HEAD)
        tl.store(values + slot + dims, tl.load(key + KV_HEADS * HEAD + dims, dims < HEAD), dims < HEAD)


def rotate_and_cache(
    qkv: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    positions: torch.Tensor,
    token_blocks: torch.Tensor,
    cos_sin: torch.Tensor,
    query_norm: torch.Tensor | None,
    key_norm: torch.Tensor | None,
    epsilon: float,
    rotate: bool,
) -> torch.Tensor:
    """Caches each token's key and value in its block, and returns the queries: [tokens, heads, head size].

    `keys` and `values` are [blocks, KV heads, block size, head size]. Row p of `cos_sin` has position p's cosines, then
    its sines. A token whose block is negative is padding, for which nothing is written.
    """
    _, kv_heads, block_size, head = keys.shape
    tokens = positions.shape[0]
    group = qkv.shape[1] // (kv_heads * head) - 2
    require_dense(qkv, keys, values, positions, token_blocks, cos_sin)
    require_shape(qkv, tokens, (group + 2) * kv_heads * head)
    queries = qkv.new_empty(tokens, group * kv_heads, head)
    tensors = (qkv, queries, keys, values, positions, token_blocks, cos_sin, query_norm, key_norm)
    sizes = (kv_heads, group, triton.next_power_of_2(group), head, triton.next_power_of_2(head), block_size)
    _rotate_and_cache[(tokens, kv_heads)](*tensors, epsilon, *sizes, rotate, num_warps=2)
    return queries
