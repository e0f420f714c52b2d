"""Made-up steps, for checking and measuring a backend before it serves."""

import numpy as np

from engine.backends.protocol import BLOCK_SIZE, Batch, GpuBackend, StepLimits, cache_windows
from engine.sampling.rows import SAMPLE, SamplingRows


def trial_batch(spans: list[range], tables: list[list[int]], vocab_size: int, groups: int = 1) -> Batch:
    """Sequence i runs the positions `spans[i]` in the blocks `tables[i]`. Every token gets logits.

    With several cache groups, each number in a table stands for that many blocks.
    """
    tables = [[block * groups + group for block in table for group in range(groups)] for table in tables]
    positions = np.concatenate(spans)
    arrays = (
        np.random.default_rng(len(positions)).integers(vocab_size, size=len(positions)),
        positions,
        np.cumsum([0, *map(len, spans)]),
        np.concatenate(tables),
        np.cumsum([0, *map(len, tables)]),
        np.arange(len(positions)),
    )
    return Batch(*(array.astype(np.int32) for array in arrays))


def trial_rows(count: int, *, edited: bool) -> SamplingRows:
    """Rows that take turns at each way of sampling, with every log-prob asked for."""
    edits = count if edited else 0
    return SamplingRows(
        target=np.resize(np.array([SAMPLE] * 4 + [0], np.int32), count),
        temperature=np.resize(np.array([0, 0.7, 1, 1.3, 1], np.float32), count),
        top_k=np.resize(np.array([0, 5, 0], np.int32), count),
        top_p=np.resize(np.array([0, 0.8], np.float32), count),
        min_p=np.full(count, 0.01, np.float32),
        draw=np.random.default_rng(0).random(count),
        wants_log_prob=np.ones(count, np.bool_),
        top_n=np.full(count, 3, np.int32),
        edit_starts=np.arange(count + 1, dtype=np.int32).clip(max=edits),
        edit_tokens=np.zeros(edits, np.int32),
        edit_scales=np.full(edits, 1.5, np.float32),
        edit_biases=np.full(edits, 2, np.float32),
    )


def _largest_batch(backend: GpuBackend, limits: StepLimits, vocab_size: int) -> Batch:
    length = min(limits.tokens, limits.seq_len)
    spans = [range(min(length, limits.tokens - done)) for done in range(0, limits.tokens, length)]
    spans = spans[: limits.sequences]
    each = -(-length // BLOCK_SIZE)
    tables = [list(range(index * each, (index + 1) * each)) for index in range(len(spans))]
    return trial_batch(spans, tables, vocab_size, len(cache_windows(backend)))


def warm_up(backend: GpuBackend, limits: StepLimits, vocab_size: int, num_blocks: int) -> None:
    """Compiles the kernels that only the largest step needs, and has cuBLAS set up this thread's handle."""
    batch = _largest_batch(backend, limits, vocab_size)
    # Nobody reads the result, so in a small pool the sequences may share blocks.
    batch = batch._replace(blocks=batch.blocks % num_blocks, logit_rows=batch.logit_rows[-1:])
    backend.step(batch, trial_rows(1, edited=True))


def cache_budget(backend: GpuBackend, limits: StepLimits, vocab_size: int, utilization: float) -> int:
    """The bytes left for the KV cache, of the engine's share of the memory, once the largest step has run."""
    batch = _largest_batch(backend, limits, vocab_size)
    backend.allocate_cache(len(batch.blocks))
    try:
        backend.step(batch, trial_rows(len(batch.tokens), edited=True))
        # Torch keeps what the step freed, so this is the peak, with graphs, kernels and cuBLAS's workspaces.
        used = backend.device.free_at_start - backend.free_memory() - len(batch.blocks) * backend.block_bytes
    finally:
        backend.release_cache()
    return min(int(utilization * backend.device.free_at_start) - used, backend.free_memory())
