"""The MLP's gated activation."""

import torch
import triton
import triton.language as tl

from engine.backends.cuda.kernels.checks import require_dense

TILE = 1024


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
