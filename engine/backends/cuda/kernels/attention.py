"""Paged attention with an online softmax.

A tile is a run of one sequence's tokens, given as three numbers: its first token in the batch, how many it has
(none for padding) and where the sequence's block table starts. A program takes a tile and a KV head, with a row
for each token and each query head that shares the KV head, so that a key is read once for all of them.

A decode tile has one token. Decodes alone would leave most of a GPU idle, so their contexts are split between
programs, and a second kernel merges the parts.
"""

import math

import torch
import triton
import triton.language as tl

from engine.backends.cuda.kernels.checks import require_dense
from engine.backends.cuda.layout import Layout

TILE_FIELDS = 3
MAX_SPLITS = 32
_MIN_DOT_SIZE = 16
_NO_WINDOW = 2**31 - 1
# Keys and values in one pass of the loop. Two passes are in shared memory at once, which is 99 KB on small GPUs.
_KEY_TILE_BYTES = 16384


@triton.jit(do_not_specialize=["window"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    window: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_token = tl.load(tiles + 3 * tile)
    count = tl.load(tiles + 3 * tile + 1)
    table = blocks + tl.load(tiles + 3 * tile + 2)
    first_position = tl.load(positions + first_token)

    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED_HEAD)
    row_tokens = rows // GROUP
    row_heads = kv_head * GROUP + rows % GROUP
    is_row = row_tokens < count
    is_dim = dims[None, :] < HEAD
    row_offsets = ((first_token + row_tokens).to(tl.int64) * (KV_HEADS * GROUP) + row_heads) * HEAD
    query = tl.load(queries + row_offsets[:, None] + dims[None, :], is_row[:, None] & is_dim, 0.0)

    oldest = tl.maximum(first_position - window + 1, 0)
    share = tl.cdiv(tl.cdiv(first_position + count - oldest, splits), KEYS) * KEYS
    start = oldest + split * share
    end = tl.minimum(start + share, first_position + count)

    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row with no visible key yet makes no NaN
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED_HEAD], tl.float32)
    for first_key in range(start, end, KEYS):
        seen = first_key + tl.arange(0, KEYS)
        is_seen = seen < end
        block = tl.load(table + seen // BLOCK, is_seen, 0).to(tl.int64)
        slots = ((block * KV_HEADS + kv_head) * BLOCK + seen % BLOCK) * HEAD
        offsets = slots[:, None] + dims[None, :]
        # Slots past the end hold another request's leftovers. A weight of zero would not silence a NaN there.
        key = tl.load(keys + offsets, is_seen[:, None] & is_dim, 0.0)
        value = tl.load(values + offsets, is_seen[:, None] & is_dim, 0.0)

        distance = (first_position + row_tokens)[:, None] - seen[None, :]
        visible = is_seen[None, :] & (distance >= 0) & (distance < window)
        scores = tl.where(visible, tl.dot(query, tl.trans(key), input_precision="ieee") * SCALE, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)  # an empty split, which its peak gives no weight in the merge
    if log_totals is not None:
        parts = (tile.to(tl.int64) * (KV_HEADS * GROUP) + row_heads) * splits + split
        tl.store(log_totals + parts, peak + tl.log2(total), is_row)
        row_offsets = parts * HEAD
    result = (mixed / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + row_offsets[:, None] + dims[None, :], result, is_row[:, None] & is_dim)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    tile, head = tl.program_id(0), tl.program_id(1)
    if tl.load(tiles + 3 * tile + 1) > 0:
        dims = tl.arange(0, PADDED_HEAD)
        is_split = tl.arange(0, MAX_SPLITS) < splits
        own = (tile.to(tl.int64) * HEADS + head) * splits + tl.arange(0, MAX_SPLITS)
        logs = tl.load(log_totals + own, is_split, float("-inf"))
        weights = tl.exp2(logs - tl.max(logs, 0))
        part = tl.load(parts + own[:, None] * HEAD + dims[None, :], is_split[:, None] & (dims[None, :] < HEAD), 0.0)
        mixed = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
        token = tl.load(tiles + 3 * tile).to(tl.int64)
        tl.store(out + (token * HEADS + head) * HEAD + dims, mixed.to(out.dtype.element_ty), dims < HEAD)


class PagedAttention:
    """Launches the kernels with the tile sizes that suit one model."""

    def __init__(self, heads: int, kv_heads: int, head_size: int, dtype: torch.dtype, processors: int) -> None:
        self._heads, self._kv_heads, self._head_size = heads, kv_heads, head_size
        self._group = heads // kv_heads
        self._processors = processors
        self._padded_head = max(_MIN_DOT_SIZE, triton.next_power_of_2(head_size))
        self._decode_rows = max(_MIN_DOT_SIZE, triton.next_power_of_2(self._group))
        if dtype == torch.float32:  # no tensor cores, so the products are spelled out in registers
            self._prefill_rows, self._keys = self._decode_rows, _MIN_DOT_SIZE
        else:
            self._prefill_rows = max(64, self._decode_rows)
            self._keys = max(_MIN_DOT_SIZE, min(64, _KEY_TILE_BYTES // (self._padded_head * dtype.itemsize)))
        self.tile_tokens = self._prefill_rows // self._group

    def __call__(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, layout: Layout[torch.Tensor], window: int
    ) -> torch.Tensor:
        """[tokens, heads * head size]. The rows of padding tokens are left unset."""
        inputs = (queries, keys, values, layout.positions, layout.blocks)
        decode_tiles, prefill_tiles = layout.decode_tiles, layout.prefill_tiles
        require_dense(*inputs, decode_tiles, prefill_tiles)
        heads, head_size = self._heads, self._head_size
        window = min(window or _NO_WINDOW, _NO_WINDOW)
        out = queries.new_empty(queries.shape[0], heads * head_size)
        constants = {
            "SCALE": math.log2(math.e) / math.sqrt(head_size),
            "KV_HEADS": self._kv_heads,
            "GROUP": self._group,
            "HEAD": head_size,
            "PADDED_HEAD": self._padded_head,
            "BLOCK": keys.shape[2],
            "KEYS": self._keys,
            "num_warps": 8 if self._padded_head > 128 else 4,
            "num_stages": 2,
        }
        if count := prefill_tiles.numel() // TILE_FIELDS:
            _attend[(count, self._kv_heads, 1)](
                *inputs, prefill_tiles, out, None, window, ROWS=self._prefill_rows, **constants
            )
        if count := decode_tiles.numel() // TILE_FIELDS:
            # Set by the batch size alone, as a CUDA graph fixes it for contexts of every length.
            splits = min(MAX_SPLITS, triton.cdiv(4 * self._processors, count * self._kv_heads))
            parts = queries.new_empty(count, heads, splits, head_size, dtype=torch.float32)
            log_totals = parts.new_empty(count, heads, splits)
            _attend[(count, self._kv_heads, splits)](
                *inputs, decode_tiles, parts, log_totals, window, ROWS=self._decode_rows, **constants
            )
            _merge_splits[(count, heads)](
                parts, log_totals, decode_tiles, out, splits, heads, head_size, self._padded_head, MAX_SPLITS
            )
        return out
