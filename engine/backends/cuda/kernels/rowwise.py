"""The kernels that work on one row at a time: the embedding look-up, the norm and the MLP's activation."""

import torch
import triton
import triton.language as tl

from engine.backends.cuda.kernels.checks import require_dense, require_shape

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
def _add_and_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED_WIDTH)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    dtype = out.dtype.element_ty
    x = tl.load(residual + offsets, inside, 0.0).to(tl.float32)
    if update is not None:
        rounded = (x + tl.load(update + offsets, inside, 0.0).to(tl.float32)).to(dtype)
        tl.store(residual + offsets, rounded, inside)
        x = rounded.to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + EPSILON)
    tl.store(out + offsets, (normed * tl.load(weight + columns, inside, 0.0).to(tl.float32)).to(dtype), inside)


def add_and_norm(
    residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, epsilon: float
) -> torch.Tensor:
    """Adds `update` to `residual` in place, and returns the norm of the sum."""
    rows, width = residual.shape
    require_dense(residual, weight)
    require_shape(weight, width)
    if update is not None:
        require_dense(update)
        require_shape(update, rows, width)
    out = torch.empty_like(residual)
    padded = triton.next_power_of_2(width)
    warps = max(1, min(8, padded // 256))  # spare warps would read an element again while it is being updated
    _add_and_norm[(rows,)](residual, update, weight, out, epsilon, width, padded, num_warps=warps)
    return out


@triton.jit
def _gated_silu(gate_and_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gates = gate_and_up + row * (2 * WIDTH) + columns
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, (gate / (1 + tl.exp(-gate)) * up).to(out.dtype.element_ty), inside)


def gated_silu(gate_and_up: torch.Tensor) -> torch.Tensor:
    """SiLU of each row's first half, times its second half."""
    require_dense(gate_and_up)
    rows, width = gate_and_up.shape[0], gate_and_up.shape[1] // 2
    out = gate_and_up.new_empty(rows, width)
    _gated_silu[(rows, triton.cdiv(width, TILE))](gate_and_up, out, width, TILE)
    return out
