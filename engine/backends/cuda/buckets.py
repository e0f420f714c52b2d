"""The sizes that steps are padded to, as a CUDA graph fixes the size and the address of every array."""

from bisect import bisect_left
from itertools import accumulate

import numpy as np
import torch

from engine.backends.cuda.layout import NO_TABLE, TILE_FIELDS, Layout
from engine.backends.cuda.transfer import aligned
from engine.backends.protocol import DRAFTING_STEP_TOKENS, FROM_HOST, MAX_DRAFTS, StepLimits

# A larger step takes so long that its launches no longer matter.
LARGEST_DECODE_BUCKET, LARGEST_MIXED_BUCKET = 1024, 2048
# Below this, as in a 1B model, an H100 runs a layer on that many tokens about as fast as Python launches it.
SMALL_LAYER_PARAMETERS = 10**8
MOST_PROMPTS = 32  # that a mixed bucket is sure to hold; padding tiles are cheap, but not free
_PADDING = {"sources": FROM_HOST, "token_tables": NO_TABLE}  # elsewhere 0
_WORD = 4


def bucket_sizes(largest: int) -> list[int]:
    """Past 256 tokens the products take time in proportion to them, so padding then adds an eighth at most."""
    sizes, size = [], 8
    while size < largest:
        sizes.append(size)
        size += max(8, 2 ** (size.bit_length() - 1) // (4 if size < 256 else 8))
    return [*sizes, largest]


class Bucket:
    """Holds all of a layout but its blocks in one array."""

    def __init__(self, tokens: int, decode_tiles: int, prefill_tiles: int) -> None:
        self.tokens, self.is_mixed = tokens, bool(prefill_tiles)
        tiles = {"decode_tiles": TILE_FIELDS * decode_tiles, "prefill_tiles": TILE_FIELDS * prefill_tiles}
        self.sizes = {name: tiles.get(name, tokens) for name in Layout._fields[:-1]}
        *self._starts, end = accumulate((aligned(_WORD * size) // _WORD for size in self.sizes.values()), initial=0)
        self.padding = np.zeros(end, np.int32)  # a step that reads and writes nothing in the cache
        for start, (name, size) in zip(self._starts, self.sizes.items(), strict=True):
            self.padding[start : start + size] = _PADDING.get(name, 0)

    def pack(self, layout: Layout[np.ndarray]) -> np.ndarray:
        packed = self.padding.copy()
        for start, array in zip(self._starts, layout, strict=False):
            packed[start : start + len(array)] = array
        return packed

    def unpack(self, packed: torch.Tensor, blocks: torch.Tensor) -> Layout[torch.Tensor]:
        places = zip(self._starts, self.sizes.values(), strict=True)
        return Layout._make([*(packed[start : start + size] for start, size in places), blocks])


class Buckets:
    def __init__(self, limits: StepLimits, tile_tokens: int, layer_parameters: int) -> None:
        largest = LARGEST_MIXED_BUCKET * (2 if layer_parameters < SMALL_LAYER_PARAMETERS else 1)
        decodes = min(max(limits.sequences, DRAFTING_STEP_TOKENS), limits.tokens, LARGEST_DECODE_BUCKET)
        sizes = [*(size for size in (1, 2, 4) if size < decodes), *bucket_sizes(decodes)]
        self._decode = [Bucket(size, size, 0) for size in sizes]
        self._mixed = [
            Bucket(size, min(size, limits.sequences), size // tile_tokens + min(limits.sequences, MOST_PROMPTS))
            for size in bucket_sizes(min(limits.tokens, largest))
            if size > 1 + MAX_DRAFTS  # shorter chunks are laid out as decodes
        ]
        # The largest first, so that the graphs of the others fit in its memory.
        self.all = sorted([*self._decode, *self._mixed], key=_tokens, reverse=True)

    def find(self, layout: Layout[np.ndarray]) -> Bucket | None:
        """The smallest that holds it."""
        decode_tiles, prefill_tiles = len(layout.decode_tiles), len(layout.prefill_tiles)
        buckets = self._mixed if prefill_tiles else self._decode
        for bucket in buckets[bisect_left(buckets, len(layout.tokens), key=_tokens) :]:
            if decode_tiles <= bucket.sizes["decode_tiles"] and prefill_tiles <= bucket.sizes["prefill_tiles"]:
                return bucket
        return None


def _tokens(bucket: Bucket) -> int:
    return bucket.tokens
