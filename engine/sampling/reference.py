"""The sampler in plain PyTorch: the twin that native samplers are tested against."""

import numpy as np
import torch

from engine.sampling.rows import FAILED, SAMPLE, Sampled, SamplingRows, places_of


def sample(logits: torch.Tensor, rows: SamplingRows, first_row: int, out: Sampled) -> None:
    """Fills `out` for the slice of rows that `logits` covers."""
    logits = logits.float()
    exported = places_of(rows.exported_rows, first_row, len(logits))
    out.logits[exported] = logits[(rows.exported_rows[exported] - first_row).tolist()].cpu().numpy()
    finite = (logits.amax(1).isfinite() & logits.amin(1).isfinite()).tolist()  # both pass a NaN on
    for row, values in enumerate(logits, first_row):
        if not finite[row - first_row]:
            out.tokens[row] = FAILED
            continue
        token = int(rows.target[row])
        if token == SAMPLE:
            token = _choose(_edited(values, rows, row), rows, row)
        out.tokens[row] = token
        if rows.wants_log_prob[row]:
            log_probs = values.log_softmax(-1)
            out.log_probs[row] = log_probs[token].item()
            top = log_probs.topk(min(int(rows.top_n[row]), len(values)))
            out.top_tokens[row, : len(top.indices)] = top.indices.cpu().numpy()
            out.top_log_probs[row, : len(top.values)] = top.values.cpu().numpy()


def scores(logits: np.ndarray, rows: SamplingRows, row: int) -> np.ndarray:
    """What transformers calls scores: the logits that the row's token was drawn from, with -inf for the rest."""
    edited = _edited(torch.from_numpy(logits), rows, row)
    if _is_greedy(rows, row):
        return edited.numpy()
    dropped = _weights(edited, rows, row).isnan()
    return (edited / float(rows.temperature[row])).masked_fill(dropped, -torch.inf).numpy()


def _edited(logits: torch.Tensor, rows: SamplingRows, row: int) -> torch.Tensor:
    span = slice(rows.edit_starts[row], rows.edit_starts[row + 1])
    if span.start < span.stop:
        tokens, scales, biases = (
            torch.tensor(edits[span], device=logits.device)
            for edits in (rows.edit_tokens, rows.edit_scales, rows.edit_biases)
        )
        scale = torch.ones_like(logits).scatter_reduce(0, tokens.long(), scales, "prod")
        logits = torch.where(logits > 0, logits / scale, logits * scale).index_add(0, tokens, biases)
    for mask in rows.masks[places_of(rows.masked_rows, row, 1)]:
        banned = np.unpackbits(mask, count=len(logits), bitorder="little") == 0
        logits = logits.masked_fill(torch.from_numpy(banned).to(logits.device), -torch.inf)
    return logits


def _is_greedy(rows: SamplingRows, row: int) -> bool:
    return rows.temperature[row] == 0 or rows.top_k[row] == 1


def _choose(logits: torch.Tensor, rows: SamplingRows, row: int) -> int:
    best, token = logits.max(0)
    if not best.isfinite():
        return FAILED
    if _is_greedy(rows, row):
        return int(token)
    mass = _weights(logits, rows, row).nan_to_num_(0).cumsum(0)
    return int(torch.searchsorted(mass, float(rows.draw[row]) * mass[-1], right=True))


def _weights(logits: torch.Tensor, rows: SamplingRows, row: int) -> torch.Tensor:
    """Probabilities relative to the best token's. NaN marks a token that is cut off, as 0 can be an underflow."""
    top_k, top_p = int(rows.top_k[row]), float(rows.top_p[row])
    weights = ((logits - logits.max()).double() / float(rows.temperature[row])).exp()
    dropped = weights < float(rows.min_p[row])
    ranked = weights
    if 0 < top_k < len(weights):
        in_top_k = logits >= logits.topk(top_k).values[-1]
        dropped |= ~in_top_k
        ranked = weights[in_top_k]
    if 0 < top_p < 1:
        ranked = ranked.sort(descending=True).values
        mass = ranked.cumsum(0)
        dropped |= weights < ranked[torch.searchsorted(mass, top_p * mass[-1])]
    return weights.masked_fill_(dropped, torch.nan)
