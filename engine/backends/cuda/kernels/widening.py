"""Turns a packed matrix's levels into weights: in a product's registers, or all at once for cuBLAS."""

import torch
import triton
import triton.language as tl

from engine.backends.cuda.kernels.gpu import Gpu
from engine.backends.cuda.kernels.packed_matrix import PackedMatrix

_COLUMNS = 64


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
def load_run(
    levels: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    expert: tl.tensor,
    columns: tl.tensor,
    step: tl.tensor,
    SECOND: tl.constexpr,
    ENCODING: tl.constexpr,
    ZERO: tl.constexpr,
    INPUTS: tl.constexpr,
    RUN: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tl.tensor:
    """[columns, RUN]: the weights of a step's first or second run."""
    STEPS: tl.constexpr = triton.cdiv(INPUTS, 2 * RUN)
    GROUPS: tl.constexpr = triton.cdiv(INPUTS, GROUP_SIZE)
    IS_4_BIT: tl.constexpr = ENCODING == "int4" or ENCODING == "float4"
    WIDTH: tl.constexpr = RUN if IS_4_BIT else 2 * RUN
    is_column, within = columns < OUTPUTS, (0 if IS_4_BIT else SECOND * RUN) + tl.arange(0, RUN)
    own = (expert * STEPS + step) * OUTPUTS + columns
    weights = tl.load(levels + own[:, None] * WIDTH + within[None, :], is_column[:, None])
    if ENCODING != "plain":
        factors = (
            expert * GROUPS + tl.minimum((2 * step + SECOND) * RUN // GROUP_SIZE, GROUPS - 1)
        ) * OUTPUTS + columns
        if scales.dtype.element_ty == tl.int32:
            scale = ((tl.load(scales + own, is_column) >> (16 * SECOND)) << 16).to(tl.float32, bitcast=True)
        else:
            scale = tl.load(scales + factors, is_column)
        shift = tl.zeros_like(scale) if shifts is None else tl.load(shifts + factors, is_column)
        weights = _widen(weights, scale, shift, 4 * SECOND if IS_4_BIT else 0, ENCODING, ZERO, HAS_FP8)
    return weights


@triton.jit
def _widen_matrix(
    out: tl.tensor,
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
    COLUMNS: tl.constexpr,
) -> None:
    step, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    for run in tl.static_range(2):
        weights = load_run(
            levels, scales, shifts, 0, columns, step, run, ENCODING, ZERO, INPUTS, RUN, GROUP_SIZE, OUTPUTS, HAS_FP8
        )
        inputs = (2 * step + run) * RUN + tl.arange(0, RUN)
        inside = (columns < OUTPUTS)[:, None] & (inputs < INPUTS)[None, :]
        tl.store(
            out + columns.to(tl.int64)[:, None] * INPUTS + inputs[None, :], weights.to(out.dtype.element_ty), inside
        )


def weight_arguments(matrix: PackedMatrix, gpu: Gpu) -> tuple[object, ...]:
    """As the kernels take them, from `levels` to `HAS_FP8`."""
    sizes = (matrix.inputs, matrix.run, matrix.group_size, matrix.levels.shape[2])
    return matrix.levels, matrix.scales, matrix.shifts, matrix.encoding, matrix.zero, *sizes, gpu.has_fp8


def widen_matrix(matrix: PackedMatrix, gpu: Gpu, dtype: torch.dtype) -> torch.Tensor:
    """[outputs, inputs], of a matrix that is not a mixture's."""
    _, steps, outputs, _ = matrix.levels.shape
    out = matrix.levels.new_empty(outputs, matrix.inputs, dtype=dtype)
    _widen_matrix[(steps, triton.cdiv(outputs, _COLUMNS))](out, *weight_arguments(matrix, gpu), _COLUMNS)
    return out
