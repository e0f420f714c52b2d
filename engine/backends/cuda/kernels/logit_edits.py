"""Penalties, biases and grammar masks, applied to a copy of just the rows of logits that have any."""

import torch
import triton
import triton.language as tl

from engine.backends.cuda.kernels.checks import require_dense

COPY_FIELDS = tl.constexpr(4)  # the row in the logits, its first edit, the end of its edits, its mask's start or -1
_TOKENS_AT_ONCE = 8192
_EDITS_AT_ONCE = 1024


@triton.jit
def _is_allowed(masks: tl.tensor, mask_start: tl.tensor, ids: tl.tensor, is_id: tl.tensor) -> tl.tensor:
    if mask_start >= 0:
        bits = tl.load(masks + mask_start + (ids >> 3), is_id, 0).to(tl.int32)
        is_id = (bits >> (ids & 7)) & 1 != 0
    return is_id


@triton.jit(do_not_specialize=["first_copy"])
def _edit_logits(
    logits: tl.tensor,
    edited: tl.tensor,
    copies: tl.tensor,
    tokens: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    masks: tl.tensor,
    first_copy: tl.tensor,
    VOCAB: tl.constexpr,
    TOKENS: tl.constexpr,
    EDITS: tl.constexpr,
) -> None:
    copy, first_id = copies + COPY_FIELDS * (first_copy + tl.program_id(0)), tl.program_id(1) * TOKENS
    source, target = logits + tl.load(copy).to(tl.int64) * VOCAB, edited + tl.program_id(0).to(tl.int64) * VOCAB
    first_edit, end, mask_start = tl.load(copy + 1), tl.load(copy + 2), tl.load(copy + 3)
    ids = first_id + tl.arange(0, TOKENS)
    is_allowed = _is_allowed(masks, mask_start, ids, ids < VOCAB)
    tl.store(target + ids, tl.where(is_allowed, tl.load(source + ids, ids < VOCAB), float("-inf")), ids < VOCAB)

    # A token may be listed again with a ban, but has only one scale. So scales are stored, and biases added.
    for adds_biases in tl.static_range(2):
        tl.debug_barrier()
        for first in range(first_edit, end, EDITS):
            edits = first + tl.arange(0, EDITS)
            token = tl.load(tokens + edits, edits < end, -1)
            is_own = _is_allowed(masks, mask_start, token, (token >= first_id) & (token < first_id + TOKENS))
            if adds_biases:
                bias = tl.load(biases + edits, is_own, 0.0)
                tl.atomic_add(target + token, bias, bias != 0, sem="relaxed")
            else:
                scale = tl.load(scales + edits, is_own, 1.0)
                x = tl.load(source + token, scale != 1, 0.0).to(tl.float32)
                tl.store(target + token, tl.where(x > 0, tl.div_rn(x, scale), x * scale), scale != 1)


def edit_logits(logits: torch.Tensor, edits: list[torch.Tensor], copies: slice) -> torch.Tensor:
    """Makes some copies. `edits` are their table, the edits' tokens, scales and biases, and the masks."""
    require_dense(logits, *edits)
    count, vocab = copies.stop - copies.start, logits.shape[1]
    edited = logits.new_empty(count, vocab, dtype=torch.float32)
    at_once = min(_TOKENS_AT_ONCE, triton.next_power_of_2(vocab))
    grid = (count, triton.cdiv(vocab, at_once))
    _edit_logits[grid](logits, edited, *edits, copies.start, vocab, at_once, _EDITS_AT_ONCE, num_warps=8)
    return edited
