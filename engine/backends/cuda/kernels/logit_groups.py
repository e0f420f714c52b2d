"""The sampler's one pass over the vocabulary. It sums up each group of neighbouring tokens.

A summary is a group's peak, which is its best logit, and its mass, the sum of its weights relative to that peak.
A row has two sets: of the model's own logits, for log-probs, and of the edited ones at its temperature, for the draw.
"""

import triton
import triton.language as tl

GROUP = tl.constexpr(128)
# The columns of the table of settings. It is float64, which holds each of them exactly.
TARGET, TEMPERATURE, TOP_K, TOP_P, MIN_P, DRAW, TOP_N, COPY, SETTINGS = map(tl.constexpr, range(9))
RAW_PEAKS, RAW_MASSES, PEAKS, MASSES, SUMMARIES = map(tl.constexpr, range(5))
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def load_groups(
    raw: tl.tensor, edited: tl.tensor, is_edited: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    if is_edited:
        x = tl.load(edited + ids, ids < VOCAB, -INFINITY)
    else:
        x = tl.load(raw + ids, ids < VOCAB, -INFINITY).to(tl.float32)
    return x


@triton.jit
def weigh(x: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.where(x > -INFINITY, tl.exp((x - peak) / temperature), 0.0)


@triton.jit(do_not_specialize=["first_row"])
def summarize_groups(
    logits: tl.tensor,
    edited: tl.tensor,
    settings: tl.tensor,
    summaries: tl.tensor,
    first_row: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """A peak of +inf marks a logit that is not finite, or an edited one that is NaN."""
    row = tl.program_id(0)
    own = settings + SETTINGS * (first_row + row)
    temperature, copy = tl.load(own + TEMPERATURE).to(tl.float32), tl.load(own + COPY).to(tl.int64)
    groups = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    out = summaries + row * (SUMMARIES * GROUPS) + groups

    x = tl.load(logits + row.to(tl.int64) * VOCAB + ids, ids < VOCAB, -INFINITY).to(tl.float32)
    peaks = tl.max(tl.where((tl.abs(x) < INFINITY) | (ids >= VOCAB), x, INFINITY), 1)
    tl.store(out + RAW_PEAKS * GROUPS, peaks)
    if tl.load(own + TOP_N) >= 0:
        tl.store(out + RAW_MASSES * GROUPS, tl.sum(weigh(x, peaks[:, None], 1.0), 1))
    if copy >= 0:
        x = tl.load(edited + copy * VOCAB + ids, ids < VOCAB, -INFINITY)
        peaks = tl.max(tl.where(x == x, x, INFINITY), 1)
    tl.store(out + PEAKS * GROUPS, peaks)
    if temperature > 0:
        tl.store(out + MASSES * GROUPS, tl.sum(weigh(x, peaks[:, None], temperature), 1))
