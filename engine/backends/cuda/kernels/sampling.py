"""Chooses a token for each row of logits, as `SamplingRows` defines it, without sorting the vocabulary."""

import torch
import triton
import triton.language as tl

from engine.backends.cuda.kernels.checks import require_dense, require_shape
from engine.sampling import rows as conventions

MAX_TILE = 8192
_SAMPLE = tl.constexpr(conventions.SAMPLE)
_FAILED = tl.constexpr(conventions.FAILED)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _tile(logits: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    ids = start + tl.arange(0, TILE)
    return tl.load(logits + ids, ids < VOCAB, -_INFINITY).to(tl.float32)


@triton.jit
def _extremes(logits: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The best logit, the first token that has it, and the worst. NaN counts as +inf."""
    best = tl.full([TILE], -_INFINITY, tl.float32)
    worst = tl.full([TILE], _INFINITY, tl.float32)
    best_ids = tl.zeros([TILE], tl.int32)
    for start in range(0, VOCAB, TILE):
        ids = start + tl.arange(0, TILE)
        x = _tile(logits, start, VOCAB, TILE)
        x = tl.where(x == x, x, _INFINITY)
        best_ids = tl.where(x > best, ids, best_ids)
        best = tl.maximum(best, x)
        worst = tl.minimum(worst, tl.where(ids < VOCAB, x, _INFINITY))
    peak = tl.max(best, 0)
    return peak, tl.min(tl.where(best == peak, best_ids, VOCAB), 0), tl.min(worst, 0)


@triton.jit
def _weigh(x: tl.tensor, floor: tl.tensor, best: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.where(x >= floor, tl.exp((x - best) / temperature), 0.0)


@triton.jit
def _split_at(
    logits: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    BY_COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight or number of the tokens from `floor` up, their lowest logit, and the highest one below."""
    amount = tl.zeros([TILE], tl.float32)
    above = tl.full([TILE], _INFINITY, tl.float32)
    below = tl.full([TILE], -_INFINITY, tl.float32)
    for start in range(0, VOCAB, TILE):
        x = _tile(logits, start, VOCAB, TILE)
        is_kept = (x >= floor) & (x > -_INFINITY)
        if BY_COUNT:
            amount += is_kept.to(tl.float32)
        else:
            amount += _weigh(x, floor, best, temperature)
        above = tl.minimum(above, tl.where(is_kept, x, _INFINITY))
        below = tl.maximum(below, tl.where(is_kept, -_INFINITY, x))
    return tl.sum(amount, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def _raise_floor(
    logits: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    wanted: tl.tensor,
    BY_COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest floor that keeps `wanted` tokens, or that share of the weight, found by bisection.

    Each round moves one bound onto a logit that occurs, so the search ends, and on an exact cut-off.
    """
    whole, low, _ = _split_at(logits, floor, best, temperature, BY_COUNT, VOCAB, TILE)
    if not BY_COUNT:
        wanted = wanted * whole
    high = best
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((low < middle) & (middle < high), middle, high)
        amount, above, below = _split_at(logits, middle, best, temperature, BY_COUNT, VOCAB, TILE)
        low = tl.where(amount >= wanted, above, low)
        high = tl.where(amount >= wanted, high, below)
    return low


@triton.jit
def _final_weights(
    x: tl.tensor, floor: tl.tensor, best: tl.tensor, temperature: tl.tensor, min_p: tl.tensor
) -> tl.tensor:
    weights = _weigh(x, floor, best, temperature)
    return tl.where(weights >= min_p, weights, 0.0).to(tl.float64)


@triton.jit
def _draw(
    logits: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    min_p: tl.tensor,
    draw: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    PADDED_TILES: tl.constexpr,
) -> tl.tensor:
    """Picks a tile, then a token in it: each time the last with any weight that starts at or before the mark."""
    tiles = tl.arange(0, PADDED_TILES)
    sums = tl.zeros([PADDED_TILES], tl.float64)
    for start in range(0, VOCAB, TILE):
        tile_sum = tl.sum(_final_weights(_tile(logits, start, VOCAB, TILE), floor, best, temperature, min_p), 0)
        sums = tl.where(tiles == start // TILE, tile_sum, sums)
    mark = draw * tl.sum(sums, 0)
    before = tl.cumsum(sums, 0) - sums
    tile = tl.max(tl.where((sums > 0) & (before <= mark), tiles, 0), 0)
    mark -= tl.sum(tl.where(tiles == tile, before, 0.0), 0)
    weights = _final_weights(_tile(logits, tile * TILE, VOCAB, TILE), floor, best, temperature, min_p)
    is_reached = (weights > 0) & (tl.cumsum(weights, 0) - weights <= mark)
    return tile * TILE + tl.max(tl.where(is_reached, tl.arange(0, TILE), 0), 0)


@triton.jit(do_not_specialize=["first_row"])
def _sample(
    logits: tl.tensor,
    edited: tl.tensor,
    targets: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    draws: tl.tensor,
    wants_log_probs: tl.tensor,
    tokens: tl.tensor,
    log_probs: tl.tensor,
    log_totals: tl.tensor,
    first_row: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    PADDED_TILES: tl.constexpr,
) -> None:
    row = first_row + tl.program_id(0)
    offset = tl.program_id(0).to(tl.int64) * VOCAB
    raw = logits + offset
    raw_best, raw_argmax, raw_worst = _extremes(raw, VOCAB, TILE)
    is_finite = (raw_best < _INFINITY) & (raw_worst > -_INFINITY)
    token = tl.where(is_finite, tl.load(targets + row), _FAILED)

    if is_finite & (token == _SAMPLE):
        if edited is not None:
            source = edited + offset
            best, token, _ = _extremes(source, VOCAB, TILE)
        else:
            source = raw
            best, token = raw_best, raw_argmax
        temperature, top_k, top_p = tl.load(temperatures + row), tl.load(top_ks + row), tl.load(top_ps + row)
        if tl.abs(best) == _INFINITY:
            token = tl.full([], _FAILED, tl.int32)
        elif (temperature > 0) & (top_k != 1):
            floor = tl.full([], -_INFINITY, tl.float32)
            if (top_k > 0) & (top_k < VOCAB):
                floor = _raise_floor(source, floor, best, temperature, top_k.to(tl.float32), True, VOCAB, TILE)
            if (top_p > 0) & (top_p < 1):
                floor = _raise_floor(source, floor, best, temperature, top_p, False, VOCAB, TILE)
            min_p, draw = tl.load(min_ps + row), tl.load(draws + row)
            token = _draw(source, floor, best, temperature, min_p, draw, VOCAB, TILE, PADDED_TILES)
    tl.store(tokens + row, token)

    if (token != _FAILED) & (tl.load(wants_log_probs + row) != 0):
        total = tl.zeros([TILE], tl.float32)
        for start in range(0, VOCAB, TILE):
            total += tl.exp(_tile(raw, start, VOCAB, TILE) - raw_best)
        log_total = raw_best + tl.log(tl.sum(total, 0))
        tl.store(log_totals + row, log_total)
        tl.store(log_probs + row, tl.load(raw + token).to(tl.float32) - log_total)


def sample(
    logits: torch.Tensor,
    edited: torch.Tensor | None,
    settings: list[torch.Tensor],
    first_row: int,
    *,
    tokens: torch.Tensor,
    log_probs: torch.Tensor,
    log_totals: torch.Tensor,
) -> None:
    """Fills the rows of the outputs from `first_row` on. `settings` are `SamplingRows`' first seven columns."""
    count, vocab = logits.shape
    require_dense(logits, *settings)
    if edited is not None:
        require_dense(edited)
        require_shape(edited, count, vocab)
    tile = min(MAX_TILE, triton.next_power_of_2(vocab))
    _sample[(count,)](
        *(logits, edited, *settings, tokens, log_probs, log_totals, first_row),
        VOCAB=vocab,
        TILE=tile,
        PADDED_TILES=max(2, triton.next_power_of_2(triton.cdiv(vocab, tile))),
        num_warps=16 if tile == MAX_TILE else 4,
        num_stages=1,
    )
