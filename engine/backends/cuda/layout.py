"""A batch as the kernels read it."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from engine.backends.protocol import BLOCK_SIZE, FROM_HOST, Batch

A = TypeVar("A")

NO_BLOCK = -1


class Layout(NamedTuple, Generic[A]):
    """Flat int32 arrays, on the host or on the device."""

    tokens: A
    sources: A  # the row that the last step sampled the token in, or FROM_HOST
    positions: A
    token_blocks: A  # where each token's key and value go
    decode_tiles: A
    prefill_tiles: A
    logit_rows: A
    blocks: A  # last, as only its size varies within a bucket: so no array ever moves under a CUDA graph


def lay_out(batch: Batch, sources: np.ndarray, tile_tokens: int) -> Layout[np.ndarray]:
    firsts, counts, tables = batch.token_starts[:-1], np.diff(batch.token_starts), batch.block_starts[:-1]
    prefill_tiles = [
        (firsts[i] + done, min(tile_tokens, counts[i] - done), tables[i])
        for i in np.flatnonzero(counts > 1)
        for done in reversed(range(0, counts[i], tile_tokens))  # the longest contexts start first
    ]
    return Layout(
        tokens=batch.tokens,
        sources=sources,
        positions=batch.positions,
        token_blocks=batch.blocks[np.repeat(tables, counts) + batch.positions // BLOCK_SIZE],
        decode_tiles=np.stack([firsts, counts, tables], 1)[counts == 1].ravel(),
        prefill_tiles=np.array(prefill_tiles, np.int32).ravel(),
        logit_rows=batch.logit_rows,
        blocks=batch.blocks,
    )


def is_decode(layout: Layout[np.ndarray]) -> bool:
    """Whether each sequence has one token, and needs its logits."""
    return not len(layout.prefill_tiles) and len(layout.logit_rows) == len(layout.tokens)


def padding(size: int) -> Layout[np.ndarray]:
    """A decode step that reads and writes nothing in the cache."""
    rows = np.arange(size, dtype=np.int32)
    return Layout(
        tokens=np.zeros(size, np.int32),
        sources=np.full(size, FROM_HOST, np.int32),
        positions=np.zeros(size, np.int32),
        token_blocks=np.full(size, NO_BLOCK, np.int32),
        decode_tiles=np.stack([rows, 0 * rows, 0 * rows], 1).ravel(),
        prefill_tiles=np.zeros(0, np.int32),
        logit_rows=rows,
        blocks=np.zeros(1, np.int32),
    )


def pad(layout: Layout[np.ndarray], size: int) -> Layout[np.ndarray]:
    padded = padding(size)
    for target, source in zip(padded[:-1], layout[:-1], strict=True):
        target[: len(source)] = source
    return padded._replace(blocks=layout.blocks)
