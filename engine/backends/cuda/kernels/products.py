"""The matrix products that cuBLAS lacks: of quantized weights, and of many experts at once.

Weights are widened in registers, and the inputs keep their precision. The weights are the left operand of each `dot`,
which is the one that tensor cores take from registers, and that lets a tile have few rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from engine.backends.cuda.kernels.checks import require_dense, require_shape
from engine.backends.cuda.kernels.gpu import Gpu
from engine.backends.cuda.kernels.packed_matrix import PackedMatrix
from engine.backends.cuda.kernels.routing import Routes, sum_parts

_PROGRAMS_PER_PROCESSOR = 2
_MAX_SPLITS = 8
_MIN_STEPS_PER_SPLIT = 4


@triton.jit
def _widen(
    levels: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    LOW_BIT: tl.constexpr,
    ENCODING: tl.constexpr,
    ZERO: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tl.tensor:
    """The weights of the levels that start at `LOW_BIT` of each byte.

    A level's bits are moved into a float32, which is much faster than the GPU's conversion of integers.
    """
    BITS: tl.constexpr = 4 if ENCODING == "int4" or ENCODING == "float4" else 8
    if ENCODING == "int4" or ENCODING == "int8":  # the top of the fraction of 2**BITS
        fraction = (levels.to(tl.int32) << (23 - BITS - LOW_BIT)) & ((2**BITS - 1) << (23 - BITS))
        values = (fraction | ((127 + BITS) << 23)).to(tl.float32, bitcast=True)
        shift -= (2**BITS + ZERO) * scale
    elif ENCODING == "float8" and HAS_FP8:
        values = levels.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:  # the sign, and the rest at the bottom of the exponent, which the factor raises again
        EXPONENT: tl.constexpr = BITS // 2
        spread = (levels.to(tl.int32) << (32 - BITS - LOW_BIT)) >> (8 - EXPONENT)
        bits = spread & (-(2**31) + ((2 ** (BITS - 1) - 1) << (24 - BITS + EXPONENT)))
        values = bits.to(tl.float32, bitcast=True) * 2.0 ** (128 - 2 ** (EXPONENT - 1))
    return tl.fma(values, scale[:, None], shift[:, None])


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
    levels: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    ENCODING: tl.constexpr,
    ZERO: tl.constexpr,
    INPUTS: tl.constexpr,
    RUN: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES_PER_INPUT: tl.constexpr,
    HAS_FP8: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = triton.cdiv(INPUTS, 2 * RUN)
    GROUPS: tl.constexpr = triton.cdiv(INPUTS, GROUP_SIZE)
    IS_4_BIT: tl.constexpr = ENCODING == "int4" or ENCODING == "float4"
    WIDTH: tl.constexpr = RUN if IS_4_BIT else 2 * RUN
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
    levels += (expert * (STEPS * OUTPUTS) + columns[:, None]) * WIDTH + within[None, :]

    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for step in tl.range(STEPS * split // SPLITS, STEPS * (split + 1) // SPLITS, num_stages=STAGES):
        for run in tl.static_range(2):
            start = (2 * step + run) * RUN
            weights = tl.load(levels + step * (OUTPUTS * WIDTH) + (0 if IS_4_BIT else run * RUN), is_column[:, None])
            if ENCODING != "plain":
                factors = (expert * GROUPS + tl.minimum(start // GROUP_SIZE, GROUPS - 1)) * OUTPUTS + columns
                if scales.dtype.element_ty == tl.int32:
                    pair = tl.load(scales + (expert * STEPS + step) * OUTPUTS + columns, is_column)
                    scale = ((pair >> (16 * run)) << 16).to(tl.float32, bitcast=True)
                else:
                    scale = tl.load(scales + factors, is_column)
                shift = tl.zeros_like(scale) if shifts is None else tl.load(shifts + factors, is_column)
                weights = _widen(weights, scale, shift, 4 * run if IS_4_BIT else 0, ENCODING, ZERO, HAS_FP8)
            is_input = is_row[None, :]
            if INPUTS % (2 * RUN) != 0:
                is_input &= start + within[:, None] < INPUTS
            inputs = tl.load(x + start, is_input, 0.0)
            sums = tl.dot(weights.to(inputs.dtype), inputs, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.where(split == 0, tl.load(bias + expert * OUTPUTS + columns, is_column).to(tl.float32), 0.0)[:, None]
    offsets = (rows.to(tl.int64)[None, :] * SPLITS + split) * OUTPUTS + columns[:, None]
    tl.store(out + offsets, sums.to(out.dtype.element_ty), is_row[None, :] & is_column[:, None])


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
    x = x if matrix.order is None else x.index_select(1, matrix.order)
    require_dense(x)
    require_shape(x, len(x), matrix.inputs)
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
        *(x, matrix.levels, matrix.scales, matrix.shifts, matrix.bias, *lists, out, tokens),
        *(matrix.encoding, matrix.zero, matrix.inputs, matrix.run, matrix.group_size, outputs, experts),
        *(rows // len(x), gpu.has_fp8, tile.rows, tile.columns, splits, tile.stages),
        num_warps=tile.warps,
    )
    return out if splits == 1 else sum_parts(out.view(rows, splits, outputs), None, x.dtype)
