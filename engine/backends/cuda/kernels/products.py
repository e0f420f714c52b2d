"""The matrix products that cuBLAS lacks: of quantized weights, and of many experts at once.

Weights are widened in registers, and the inputs keep their precision. The weights are the left operand of each `dot`,
which is the one that tensor cores take from registers, and that lets a tile have few rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import functional

from engine.backends.cuda.kernels.checks import require_dense, require_shape
from engine.backends.cuda.kernels.gpu import Gpu
from engine.backends.cuda.kernels.packed_matrix import PackedMatrix
from engine.backends.cuda.kernels.routing import Routes, sum_parts
from engine.backends.cuda.kernels.widening import load_run, weight_arguments, widen_matrix

# Each tile of rows widens the weights again. With more rows, it is cheaper to widen them once and call cuBLAS.
MOST_FUSED_ROWS = 256
_PROGRAMS_PER_PROCESSOR = 2
_INPUTS_AT_ONCE = 512
_MAX_SPLITS = 8
_MIN_STEPS_PER_SPLIT = 4


@triton.jit
def _expert_tile(
    counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's expert, its first place in that expert's list, and the list's length: 0 for a spare tile."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    lengths = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(lengths, ROWS)
    own_tile = tile - (tl.cumsum(tiles, 0) - tiles)
    is_own = (own_tile >= 0) & (own_tile < tiles)
    first = tl.sum(tl.where(is_own, own_tile, 0), 0) * ROWS
    return tl.sum(tl.where(is_own, experts, 0), 0).to(tl.int64), first, tl.sum(tl.where(is_own, lengths, 0), 0)


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    ENCODING: tl.constexpr,
    ZERO: tl.constexpr,
    INPUTS: tl.constexpr,
    RUN: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HAS_FP8: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES_PER_INPUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = triton.cdiv(INPUTS, 2 * RUN)
    if counts is None:
        expert = 0
        rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        is_row = rows < tokens
    else:
        expert, first, length = _expert_tile(counts, tl.program_id(0), EXPERTS, ROWS)
        if length == 0:
            return
        is_row = first + tl.arange(0, ROWS) < length
        rows = tl.load(members + expert * tokens + first + tl.arange(0, ROWS), is_row, 0)
    columns, split, within = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(2), tl.arange(0, RUN)
    is_column = columns < OUTPUTS
    x += (rows // CHOICES_PER_INPUT).to(tl.int64)[None, :] * INPUTS + within[:, None]

    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for step in tl.range(STEPS * split // SPLITS, STEPS * (split + 1) // SPLITS, num_stages=STAGES):
        for run in tl.static_range(2):
            start = (2 * step + run) * RUN
            weights = load_run(
                levels, scales, shifts, expert, columns, step, run,
                ENCODING, ZERO, INPUTS, RUN, GROUP_SIZE, OUTPUTS, HAS_FP8,
            )  # fmt: skip
            is_input = is_row[None, :]
            if INPUTS % (2 * RUN) != 0:
                is_input &= start + within[:, None] < INPUTS
            inputs = tl.load(x + start, is_input, 0.0)
            sums = tl.dot(weights.to(inputs.dtype), inputs, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.where(split == 0, tl.load(bias + expert * OUTPUTS + columns, is_column).to(tl.float32), 0.0)[:, None]
    offsets = (rows.to(tl.int64)[None, :] * SPLITS + split) * OUTPUTS + columns[:, None]
    tl.store(out + offsets, sums.to(out.dtype.element_ty), is_row[None, :] & is_column[:, None])


@triton.jit
def _reorder(
    x: tl.tensor,
    order: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    CHOICES_PER_INPUT: tl.constexpr,
    INPUTS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    row, inputs = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    expert = 0 if chosen is None else tl.maximum(tl.load(chosen + row), 0)
    sources = tl.load(order + expert * INPUTS + inputs, inputs < INPUTS, 0)
    tl.store(out + row * INPUTS + inputs, tl.load(x + row // CHOICES_PER_INPUT * INPUTS + sources), inputs < INPUTS)


def _reordered(x: torch.Tensor, order: torch.Tensor, routes: Routes | None) -> torch.Tensor:
    """With routes, a row for each choice, as each expert has an order of its own."""
    chosen, inputs = None if routes is None else routes.chosen, x.shape[1]
    out = x.new_empty(len(x) if chosen is None else chosen.numel(), inputs)
    grid = (len(out), triton.cdiv(inputs, _INPUTS_AT_ONCE))
    _reorder[grid](x, order, chosen, out, len(out) // len(x), inputs, _INPUTS_AT_ONCE)
    return out


class _Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


def _tile_for(rows: int, dtype: torch.dtype, gpu: Gpu) -> _Tile:
    """Few rows wait for the weights, and so keep more of them in flight."""
    if dtype == torch.float32:  # no tensor cores, so the products are spelled out in registers
        return _Tile(16, 32, 4, 2)
    if rows <= 16:
        return _Tile(16, 64, 4, 5)
    if rows <= 128 or not gpu.has_large_tiles:
        return _Tile(64, 64, 4, 3)
    return _Tile(128, 128, 8, 3)


def multiply(x: torch.Tensor, matrix: PackedMatrix, gpu: Gpu, routes: Routes | None = None) -> torch.Tensor:
    """With routes, the result has a row for each choice of an expert, and `x` one for each token or each choice."""
    experts, steps, outputs, _ = matrix.levels.shape
    require_dense(x)
    require_shape(x, len(x), matrix.inputs)
    if matrix.order is not None:
        x = _reordered(x, matrix.order, routes)
    if routes is None and len(x) > MOST_FUSED_ROWS:
        return functional.linear(x, widen_matrix(matrix, gpu, x.dtype), None if matrix.bias is None else matrix.bias[0])
    tokens, rows = (len(x), len(x)) if routes is None else (len(routes.weights), routes.weights.numel())
    tile = _tile_for(triton.cdiv(rows, experts), x.dtype, gpu)
    # Each expert in use may leave its last tile nearly empty.
    row_tiles, column_tiles = min(rows, (rows - 1) // tile.rows + experts), triton.cdiv(outputs, tile.columns)
    splits = 1
    if routes is None and rows <= 64:  # the outputs alone would leave processors idle
        wanted = triton.cdiv(_PROGRAMS_PER_PROCESSOR * gpu.processors, column_tiles)
        splits = max(1, min(wanted, _MAX_SPLITS, steps // _MIN_STEPS_PER_SPLIT))
    out = x.new_empty(rows * splits, outputs, dtype=x.dtype if splits == 1 else torch.float32)
    lists = (None, None) if routes is None else (routes.counts, routes.members)
    _multiply[(row_tiles, column_tiles, splits)](
        *(x, matrix.bias, *lists, out, tokens, *weight_arguments(matrix, gpu), experts, rows // len(x)),
        *(tile.rows, tile.columns, splits, tile.stages),
        num_warps=tile.warps,
    )
    return out if splits == 1 else sum_parts(out.view(rows, splits, outputs), None, x.dtype)
