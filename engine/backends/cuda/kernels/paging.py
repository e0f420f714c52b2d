"""Where a position's key and value lie in the KV cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class LayerCache(NamedTuple):
    """A block table takes turns between the cache groups: entry `index * groups + group` is this layer's."""

    keys: torch.Tensor  # [blocks, KV heads, block size, head size]
    values: torch.Tensor
    group: int = 0
    groups: int = 1


@triton.jit
def slot_offsets(
    table: tl.tensor,
    positions: tl.tensor,
    is_wanted: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    CACHE_GROUPS: tl.constexpr,
) -> tl.tensor:
    """`table` points at the group's first entry. A position behind the window has no block, and must not be wanted."""
    unsigned = positions.to(tl.uint32)  # so that the division is a shift
    block = tl.load(table + (unsigned // BLOCK * CACHE_GROUPS).to(tl.int32), is_wanted, 0).to(tl.int64)
    return (block * (KV_HEADS * BLOCK) + (kv_head * BLOCK + (unsigned % BLOCK).to(tl.int32))) * HEAD
