"""The embedding look-up, for tokens that the host sent or that the last step left on the device."""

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
