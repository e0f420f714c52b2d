"""Chooses each token's experts, lists each expert's tokens, and sums the experts' results. All of it on the device."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from engine.backends.cuda.kernels.checks import require_dense

_CHOICES_AT_ONCE = 1024
_COLUMNS_AT_ONCE = 512


class Routes(NamedTuple):
    """Choice `token * per_token + rank` is a token's use of one expert."""

    chosen: torch.Tensor  # [tokens, per token]: the expert, or -1 for padding
    weights: torch.Tensor  # float32, likewise
    counts: torch.Tensor  # [experts]
    members: torch.Tensor  # [experts, tokens]: the first `counts` of a row are that expert's choices, ascending


@triton.jit
def _choose_experts(
    logits: tl.tensor,
    token_tables: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    NORMALIZED: tl.constexpr,
) -> None:
    token, experts = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    is_left, ranks = experts < EXPERTS, tl.full(experts.shape, -1, tl.int32)
    x = tl.load(logits + token * STRIDE + experts, is_left, float("-inf")).to(tl.float32)
    x = tl.where(x == x, x, float("inf"))  # a NaN still chooses real experts, and reaches the result by its weights
    shares = tl.exp(x - tl.max(x, 0))
    for rank in range(PER_TOKEN):
        best = tl.max(tl.where(is_left, x, float("-inf")), 0)
        is_chosen = experts == tl.min(tl.where(is_left & (x == best), experts, EXPERTS), 0)
        ranks, is_left = tl.where(is_chosen, rank, ranks), is_left & ~is_chosen
    total = tl.sum(tl.where(ranks >= 0, shares, 0.0) if NORMALIZED else shares, 0)
    is_padding = tl.load(token_tables + token) < 0
    tl.store(chosen + token * PER_TOKEN + ranks, tl.where(is_padding, -1, experts), ranks >= 0)
    tl.store(weights + token * PER_TOKEN + ranks, shares / total, ranks >= 0)


@triton.jit(do_not_specialize=["tokens"])
def _list_members(
    chosen: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    tokens: tl.tensor,
    PER_TOKEN: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    expert, count = tl.program_id(0), tl.zeros([], tl.int32)
    for first in range(0, tokens * PER_TOKEN, AT_ONCE):
        choices = first + tl.arange(0, AT_ONCE)
        is_own = tl.load(chosen + choices, choices < tokens * PER_TOKEN, -1) == expert
        tl.store(members + expert * tokens + count + tl.cumsum(is_own.to(tl.int32), 0) - 1, choices, is_own)
        count += tl.sum(is_own.to(tl.int32), 0)
    tl.store(counts + expert, count)


def route(logits: torch.Tensor, token_tables: torch.Tensor, experts: int, per_token: int, normalized: bool) -> Routes:
    """By each row's first `experts` logits; of two that are equal, the first wins. Padding goes to no expert."""
    require_dense(logits, token_tables)
    tokens, stride = logits.shape
    chosen = token_tables.new_empty(tokens, per_token)
    weights = logits.new_empty(tokens, per_token, dtype=torch.float32)
    routes = Routes(chosen, weights, chosen.new_empty(experts), chosen.new_empty(experts, tokens))
    _choose_experts[(tokens,)](
        logits, token_tables, chosen, weights, stride, experts, per_token, normalized, num_warps=1
    )
    _list_members[(experts,)](chosen, routes.counts, routes.members, tokens, per_token, _CHOICES_AT_ONCE)
    return routes


@triton.jit
def _sum_parts(
    parts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    total = tl.zeros([AT_ONCE], tl.float32)
    for index in tl.static_range(PARTS):
        part = tl.load(parts + (row * PARTS + index) * WIDTH + columns, columns < WIDTH).to(tl.float32)
        total += part if weights is None else part * tl.load(weights + row * PARTS + index)
    tl.store(out + row * WIDTH + columns, total.to(out.dtype.element_ty), columns < WIDTH)


def sum_parts(parts: torch.Tensor, weights: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """Sums [rows, parts, width] over the parts, in their order."""
    require_dense(parts)
    rows, count, width = parts.shape
    out = parts.new_empty(rows, width, dtype=dtype)
    _sum_parts[(rows, triton.cdiv(width, _COLUMNS_AT_ONCE))](parts, weights, out, count, width, _COLUMNS_AT_ONCE)
    return out
