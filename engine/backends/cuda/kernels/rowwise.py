"""The kernels that work on one row at a time: the embedding look-up, the norm and the MLP's activation."""

import math

import torch
import triton
import triton.language as tl

from engine.backends.cuda.kernels.checks import require_dense, require_shape
from engine.models.architecture import Activation

TILE = 1024


@triton.jit
def _embed(
    table: tl.tensor,
    tokens: tl.tensor,
    sources: tl.tensor,
    sampled: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens + row)
    source = tl.load(sources + row)
    if source >= 0:
        token = tl.maximum(tl.load(sampled + source), 0)  # a request that FAILED runs once more, unread
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    tl.store(out + row * WIDTH + columns, tl.load(table + token.to(tl.int64) * WIDTH + columns, inside), inside)


def embed(table: torch.Tensor, tokens: torch.Tensor, sources: torch.Tensor, sampled: torch.Tensor) -> torch.Tensor:
    """Row i embeds `sampled[sources[i]]`, or `tokens[i]` where the source is negative."""
    rows, width = tokens.shape[0], table.shape[1]
    require_dense(table, tokens, sources, sampled)
    require_shape(sources, rows)
    out = table.new_empty(rows, width)
    _embed[(rows, triton.cdiv(width, TILE))](table, tokens, sources, sampled, out, width, TILE)
    return out


@triton.jit
def _norm(x: tl.tensor, weight: tl.tensor, inside: tl.tensor, EPSILON: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + EPSILON) * tl.load(weight, inside, 0.0).to(tl.float32)


@triton.jit
def _add_and_norm(
    residual: tl.tensor,
    update: tl.tensor,
    update_norm: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    UPDATE_SCALE: tl.constexpr,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + offsets, inside, 0.0)
    if update is not None:
        addend = tl.load(update + offsets, inside, 0.0).to(tl.float32)
        if update_norm is not None:
            addend = _norm(addend, update_norm + columns, inside, EPSILON, WIDTH)
        x = (x.to(tl.float32) + addend * UPDATE_SCALE).to(x.dtype)
        tl.debug_barrier()  # where warps share an element, all must have read it
        tl.store(residual + offsets, x, inside)
    if weight is not None:
        tl.store(out + offsets, _norm(x.to(tl.float32), weight + columns, inside, EPSILON, WIDTH).to(x.dtype), inside)


def add_and_norm(
    residual: torch.Tensor,
    update: torch.Tensor | None,
    update_norm: torch.Tensor | None,
    weight: torch.Tensor | None,
    update_scale: float,
    epsilon: float,
) -> torch.Tensor:
    """Adds the normed and scaled `update` to `residual` in place, and returns the sum's norm. Each norm is optional."""
    rows, width = residual.shape
    require_dense(residual)
    for tensor, shape in ((update, (rows, width)), (update_norm, (width,)), (weight, (width,))):
        if tensor is not None:
            require_dense(tensor)
            require_shape(tensor, *shape)
    out = residual if weight is None else torch.empty_like(residual)
    warps = max(1, min(8, triton.next_power_of_2(width) // 256))
    _add_and_norm[(rows,)](residual, update, update_norm, weight, out, update_scale, epsilon, width, num_warps=warps)
    return out


@triton.jit
def _activate(
    gate_and_up: tl.tensor,
    out: tl.tensor,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gates = gate_and_up + row * (2 * WIDTH) + columns
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
    if LIMIT is not None:  # by comparison, as `minimum` would hide a NaN
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    gated = gate / (1 + tl.exp(-gate * (SLOPE + CUBIC * gate * gate))) * (up + UP_OFFSET)
    tl.store(out + row * WIDTH + columns, gated.to(out.dtype.element_ty), inside)


def activate(gate_and_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Each row's first half is the gate of its second half."""
    require_dense(gate_and_up)
    rows, width = gate_and_up.shape[0], gate_and_up.shape[1] // 2
    out = gate_and_up.new_empty(rows, width)
    limit = None if activation.limit == math.inf else activation.limit
    _activate[(rows, triton.cdiv(width, TILE))](
        gate_and_up, out, activation.slope, activation.cubic, limit, activation.up_offset, width, TILE
    )
    return out
