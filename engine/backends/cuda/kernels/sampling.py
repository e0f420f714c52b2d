"""Chooses a token for each row of logits, as `SamplingRows` defines it, without sorting the vocabulary.

It works from the summaries of `logit_groups`, and reads again only the groups that can hold a token that it needs.
A greedy row, or one with just a temperature, reads one group.
"""

import torch
import triton
import triton.language as tl

from engine.backends.cuda.kernels.checks import require_dense
from engine.backends.cuda.kernels.logit_groups import (
    COPY,
    DRAW,
    GROUP,
    INFINITY,
    MASSES,
    MIN_P,
    PEAKS,
    RAW_MASSES,
    RAW_PEAKS,
    SETTINGS,
    SUMMARIES,
    TARGET,
    TEMPERATURE,
    TOP_K,
    TOP_N,
    TOP_P,
    load_groups,
    summarize_groups,
    weigh,
)
from engine.sampling import rows as conventions

GROUPS_AT_ONCE = 64
_SAMPLE = tl.constexpr(conventions.SAMPLE)
_FAILED = tl.constexpr(conventions.FAILED)
_BOUND_ROUNDS = tl.constexpr(12)

# Below, `source` is the arguments of `load_groups` that name a row, and `live` the list of groups that are still of
# interest, with its length.


@triton.jit
def _first_where(is_hit: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(is_hit, tl.arange(0, is_hit.shape[0]), is_hit.shape[0] - 1), 0)


@triton.jit
def _group(source: tl.tuple, group: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return load_groups(source[0], source[1], source[2], group * GROUP + tl.arange(0, GROUP), VOCAB)


@triton.jit
def _live_tile(
    source: tl.tuple, live: tl.tuple, first: tl.tensor, VOCAB: tl.constexpr, AT_ONCE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    places = first + tl.arange(0, AT_ONCE)
    groups = tl.load(live[0] + places, places < live[1], VOCAB)
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return groups, load_groups(source[0], source[1], source[2], ids, VOCAB)


@triton.jit
def _list_groups(listed: tl.tensor, is_live: tl.tensor) -> tl.tensor:
    counts = is_live.to(tl.int32)
    tl.debug_barrier()  # some threads may still be reading the last list
    tl.store(listed + tl.cumsum(counts, 0) - 1, tl.arange(0, is_live.shape[0]), is_live)
    tl.debug_barrier()
    return tl.sum(counts, 0)


@triton.jit
def _bound(
    peaks: tl.tensor,
    masses: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """A logit that is no higher than the first cut-off, from the summaries alone."""
    if top_k > 0:
        low = tl.min(tl.where(peaks > -INFINITY, peaks, best), 0)
        low = tl.where(tl.sum((peaks > -INFINITY).to(tl.int32), 0) >= top_k, low, -INFINITY)
    else:  # the whole vocabulary at this logit would weigh too little to matter
        low = best + temperature * tl.log((1 - top_p) / (2 * VOCAB))
        low = tl.where(low < best, low, best)
    spare = 0.99 * (1 - top_p) * tl.sum(masses, 0)
    high = best
    for _ in range(tl.where(low > -INFINITY, _BOUND_ROUNDS, 0)):
        middle = 0.5 * low + 0.5 * high
        if top_k > 0:  # each peak is a token
            is_safe = tl.sum((peaks >= middle).to(tl.int32), 0) >= top_k
        else:  # the most that the tokens below could weigh
            is_safe = tl.sum(tl.minimum(masses, GROUP * weigh(middle, best, temperature)), 0) < spare
        low, high = tl.where(is_safe, middle, low), tl.where(is_safe, high, middle)
    return low


@triton.jit
def _split_at(
    source: tl.tuple,
    live: tl.tuple,
    floor: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    BY_COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tuple:
    """The weight or number of the live tokens from `floor` up, their lowest logit, and the highest one below."""
    amount = tl.zeros([AT_ONCE, GROUP], tl.float32)
    above = tl.full([AT_ONCE, GROUP], INFINITY, tl.float32)
    below = tl.full([AT_ONCE, GROUP], -INFINITY, tl.float32)
    for first in range(0, live[1], AT_ONCE):
        x = _live_tile(source, live, first, VOCAB, AT_ONCE)[1]
        is_kept = (x >= floor) & (x > -INFINITY)
        amount += tl.where(is_kept, 1.0 if BY_COUNT else weigh(x, best, temperature), 0.0)
        above = tl.minimum(above, tl.where(is_kept, x, INFINITY))
        below = tl.maximum(below, tl.where(is_kept, -INFINITY, x))
    return tl.sum(amount), tl.min(above), tl.max(below)


@triton.jit
def _raise_floor(
    source: tl.tuple,
    live: tl.tuple,
    low: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    wanted: tl.tensor,
    BY_COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """The highest floor from `low` up that keeps a number or weight of `wanted`, found by bisection.

    Each round moves one bound onto a logit that occurs, so the search ends, and on an exact cut-off.
    """
    low, high = _split_at(source, live, low, best, temperature, BY_COUNT, VOCAB, AT_ONCE)[1], best
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((low < middle) & (middle < high), middle, high)
        amount, above, below = _split_at(source, live, middle, best, temperature, BY_COUNT, VOCAB, AT_ONCE)
        low = tl.where(amount >= wanted, above, low)
        high = tl.where(amount >= wanted, high, below)
    return low


@triton.jit
def _kept_weights(
    x: tl.tensor, floor: tl.tensor, best: tl.tensor, temperature: tl.tensor, min_p: tl.tensor
) -> tl.tensor:
    weights = weigh(x, best, temperature)
    return tl.where((x >= floor) & (weights >= min_p), weights, 0.0)


@triton.jit
def _pick(weights: tl.tensor, mark: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The last place with any weight that starts at or before the mark, and the mark from that start."""
    places, before = tl.arange(0, weights.shape[0]), tl.cumsum(weights, 0) - weights
    place = tl.max(tl.where((weights > 0) & (before <= mark), places, _first_where(weights > 0)), 0)
    return place, mark - tl.sum(tl.where(places == place, before, 0.0), 0)


@triton.jit
def _draw(
    source: tl.tuple,
    own: tl.tensor,
    peaks: tl.tensor,
    stored_masses: tl.tensor,
    listed: tl.tensor,
    VOCAB: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    temperature, top_k = tl.load(own + TEMPERATURE).to(tl.float32), tl.load(own + TOP_K).to(tl.int32)
    top_p, min_p = tl.load(own + TOP_P).to(tl.float32), tl.load(own + MIN_P).to(tl.float32)
    top_k, has_top_p = tl.where(top_k < VOCAB, top_k, 0), (top_p > 0) & (top_p < 1)
    groups, best = tl.arange(0, peaks.shape[0]), tl.max(peaks, 0)
    masses = tl.load(stored_masses + groups, peaks > -INFINITY, 0.0) * weigh(peaks, best, temperature)

    floor = tl.full([], -INFINITY, tl.float32)
    if (top_k > 0) | has_top_p:
        floor = _bound(peaks, masses, best, temperature, top_k, top_p, VOCAB)
        count = _list_groups(listed, (peaks >= floor) & (peaks > -INFINITY))
        whole = tl.sum(masses, 0)
        if top_k > 0:
            wanted = top_k.to(tl.float32)
            floor = _raise_floor(source, (listed, count), floor, best, temperature, wanted, True, VOCAB, AT_ONCE)
            whole = _split_at(source, (listed, count), floor, best, temperature, False, VOCAB, AT_ONCE)[0]
        if has_top_p:
            wanted = top_p * whole
            floor = _raise_floor(source, (listed, count), floor, best, temperature, wanted, False, VOCAB, AT_ONCE)

    if (floor > -INFINITY) | (min_p > 0):
        is_live = _kept_weights(peaks, floor, best, temperature, min_p) > 0
        kept = _list_groups(listed, is_live)
        for first in range(0, kept, AT_ONCE):
            some, x = _live_tile(source, (listed, kept), first, VOCAB, AT_ONCE)
            tl.store(stored_masses + some, tl.sum(_kept_weights(x, floor, best, temperature, min_p), 1), some < VOCAB)
        tl.debug_barrier()
        masses = tl.load(stored_masses + groups, is_live, 0.0)

    exact = masses.to(tl.float64)
    group, mark = _pick(exact, tl.load(own + DRAW) * tl.sum(exact, 0))
    weights = _kept_weights(_group(source, group, VOCAB), floor, best, temperature, min_p)
    return group * GROUP + _pick(weights.to(tl.float64), mark)[0]


@triton.jit
def _list_best(
    raw: tl.tensor,
    peaks: tl.tensor,
    log_total: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    log_probs: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    """Takes the best token that is left, and lowers its group's peak to the next one. Ties go in the order of ids."""
    last = tl.full([], -1, tl.int32)
    previous = tl.full([], INFINITY, tl.float32)
    for rank in range(count):
        best = tl.max(peaks, 0)
        group = _first_where(peaks == best)
        ids = group * GROUP + tl.arange(0, GROUP)
        x = tl.load(raw + ids, ids < VOCAB, -INFINITY).to(tl.float32)
        last = group * GROUP + _first_where((x == best) & (ids > tl.where(best < previous, -1, last)))
        previous = best
        following = tl.max(tl.where((x < best) | ((x == best) & (ids > last)), x, -INFINITY), 0)
        peaks = tl.where(tl.arange(0, peaks.shape[0]) == group, following, peaks)
        tl.store(tokens + rank, last)
        tl.store(log_probs + rank, (best - log_total).to(tl.int32, bitcast=True))


@triton.jit(do_not_specialize=["first_row", "all_rows", "most_tops"])
def _choose_tokens(
    logits: tl.tensor,
    edited: tl.tensor,
    settings: tl.tensor,
    summaries: tl.tensor,
    lists: tl.tensor,
    results: tl.tensor,
    first_row: tl.tensor,
    all_rows: tl.tensor,
    most_tops: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    row, groups = tl.program_id(0), tl.arange(0, GROUPS)
    own, summary = settings + SETTINGS * (first_row + row), summaries + row * (SUMMARIES * GROUPS)
    raw, is_group = logits + row.to(tl.int64) * VOCAB, groups * GROUP < VOCAB
    raw_peaks = tl.load(summary + RAW_PEAKS * GROUPS + groups, is_group, -INFINITY)
    raw_best = tl.max(raw_peaks, 0)
    token = tl.where(raw_best < INFINITY, tl.load(own + TARGET).to(tl.int32), _FAILED)

    if (raw_best < INFINITY) & (token == _SAMPLE):
        copy = tl.load(own + COPY).to(tl.int64)
        source = (raw, edited + copy * VOCAB, copy >= 0)
        peaks = tl.load(summary + PEAKS * GROUPS + groups, is_group, -INFINITY)
        best = tl.max(peaks, 0)
        if tl.abs(best) == INFINITY:
            token = tl.full([], _FAILED, tl.int32)
        elif (tl.load(own + TEMPERATURE) > 0) & (tl.load(own + TOP_K) != 1):
            token = _draw(source, own, peaks, summary + MASSES * GROUPS, lists + row * GROUPS, VOCAB, AT_ONCE)
        else:
            group = _first_where(peaks == best)
            token = group * GROUP + _first_where(_group(source, group, VOCAB) == best)
    tl.store(results + first_row + row, token)

    top_n = tl.load(own + TOP_N).to(tl.int32)
    if (token != _FAILED) & (top_n >= 0):
        masses = tl.load(summary + RAW_MASSES * GROUPS + groups, is_group, 0.0)
        log_total = raw_best + tl.log(tl.sum(masses * weigh(raw_peaks, raw_best, 1.0), 0))
        record = results + all_rows + (first_row + row) * (1 + 2 * most_tops)
        tl.store(record, (tl.load(raw + token).to(tl.float32) - log_total).to(tl.int32, bitcast=True))
        _list_best(raw, raw_peaks, log_total, tl.minimum(top_n, most_tops), record + 1, record + 1 + most_tops, VOCAB)


class TokenChooser:
    """Launches the two kernels, on up to `max_rows` rows of logits at a time."""

    def __init__(self, device: torch.device, vocab_size: int, max_rows: int) -> None:
        needed = triton.cdiv(vocab_size, GROUP.value)
        groups = max(2, triton.next_power_of_2(needed))
        at_once = min(GROUPS_AT_ONCE, groups)
        self._constants, self._tiles = (vocab_size, groups, at_once), triton.cdiv(needed, at_once)
        self._summaries = torch.empty(max_rows, SUMMARIES.value, groups, dtype=torch.float32, device=device)
        self._lists = torch.empty(max_rows, groups, dtype=torch.int32, device=device)

    def __call__(
        self,
        logits: torch.Tensor,
        edited: torch.Tensor | None,
        settings: torch.Tensor,
        results: torch.Tensor,
        first_row: int,
        all_rows: int,
        most_tops: int,
    ) -> None:
        """`logits` are those of the rows of `settings` from `first_row` on.

        `results` are words: each row's token, and then for each row its log-prob, `most_tops` best tokens and theirs.
        """
        require_dense(logits, settings)
        count = logits.shape[0]
        # Without copies any float32 pointer will do, and the kernels are compiled only once.
        inputs = (logits, self._summaries if edited is None else edited, settings, self._summaries)
        summarize_groups[(count, self._tiles)](*inputs, first_row, *self._constants, num_warps=8)
        _choose_tokens[(count,)](
            *(*inputs, self._lists, results, first_row, all_rows, most_tops, *self._constants),
            num_warps=16,
            enable_fp_fusion=False,  # threads branch on sums, which must round alike in all of them
        )
