"""The residual addition and the RMS norm that follows it, in one pass."""

import torch
import triton
import triton.language as tl

from engine.backends.cuda.kernels.checks import require_dense, require_shape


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
