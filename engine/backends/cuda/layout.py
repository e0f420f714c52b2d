"""A batch as the kernels read it."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from engine.backends.protocol import DRAFTING_STEP_TOKENS, MAX_DRAFTS, Batch

A = TypeVar("A")

NO_TABLE = -1
TILE_FIELDS = 3  # its first token, how many it has, and where its sequence's table starts
_NO_TILES = np.zeros(0, np.int32)


class Layout(NamedTuple, Generic[A]):
    """Flat int32 arrays, on the host or on the device."""

    tokens: A
    sources: A  # the row that the last step sampled the token in, or FROM_HOST
    positions: A
    token_tables: A  # where the table of each token's sequence starts in `blocks`, or NO_TABLE for padding
    decode_tiles: A
    prefill_tiles: A
    logit_rows: A
    adapters: A  # of each token; empty if none has one
    blocks: A  # last, as only its size varies within a bucket: so no array ever moves under a CUDA graph


def lay_out(batch: Batch, sources: np.ndarray, tile_tokens: int) -> Layout[np.ndarray]:
    """In a small step of short chunks, such as drafts, each token is a decode: only those split a long context."""
    tokens, tables = len(batch.tokens), batch.block_starts[:-1]
    token_tables, prefill_tiles = tables, _NO_TILES
    decodes = np.arange(tokens)
    if tokens > len(tables):
        firsts = batch.token_starts[:-1]
        counts = batch.token_starts[1:] - firsts
        token_tables = tables.repeat(counts)
        if tokens > DRAFTING_STEP_TOKENS or counts.max() > 1 + MAX_DRAFTS:
            decodes, chunks = firsts[counts == 1], (counts > 1).nonzero()[0]
            prefill_tiles = _prefill_tiles(firsts[chunks], counts[chunks], tables[chunks], tile_tokens)
    decode_tiles = np.empty(TILE_FIELDS * len(decodes), np.int32)
    decode_tiles[0::TILE_FIELDS] = decodes
    decode_tiles[1::TILE_FIELDS] = 1
    decode_tiles[2::TILE_FIELDS] = token_tables[decodes]
    return Layout(
        tokens=batch.tokens,
        sources=sources,
        positions=batch.positions,
        token_tables=token_tables,
        decode_tiles=decode_tiles,
        prefill_tiles=prefill_tiles,
        logit_rows=batch.logit_rows,
        adapters=batch.token_adapters(),
        blocks=batch.blocks,
    )


def _prefill_tiles(firsts: np.ndarray, counts: np.ndarray, tables: np.ndarray, tile_tokens: int) -> np.ndarray:
    tiles: list[int] = []
    for first, count, table in zip(firsts.tolist(), counts.tolist(), tables.tolist(), strict=True):
        for done in reversed(range(0, count, tile_tokens)):  # the longest contexts start first
            tiles += (first + done, min(tile_tokens, count - done), table)
    return np.array(tiles, np.int32)
