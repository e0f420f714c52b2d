"""The sampler in plain PyTorch: the twin that native samplers are tested against."""

import torch

from engine.sampling.rows import FAILED, SAMPLE, Sampled, SamplingRows


def sample(logits: torch.Tensor, rows: SamplingRows, first_row: int, out: Sampled) -> None:
    """Fills `out` for the slice of rows that `logits` covers."""
    for row, values in enumerate(logits.float(), first_row):
        if not values.isfinite().all():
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


def _edited(logits: torch.Tensor, rows: SamplingRows, row: int) -> torch.Tensor:
    span = slice(rows.edit_starts[row], rows.edit_starts[row + 1])
    if span.start == span.stop:
        return logits
    tokens, scales, biases = (
        torch.tensor(edits[span], device=logits.device)
        for edits in (rows.edit_tokens, rows.edit_scales, rows.edit_biases)
    )
    scale = torch.ones_like(logits).scatter_reduce(0, tokens.long(), scales, "prod")
    return torch.where(logits > 0, logits / scale, logits * scale).index_add(0, tokens, biases)


def _choose(logits: torch.Tensor, rows: SamplingRows, row: int) -> int:
    best = logits.max()
    if not best.isfinite():
        return FAILED
    temperature, top_k, top_p = float(rows.temperature[row]), int(rows.top_k[row]), float(rows.top_p[row])
    if temperature == 0 or top_k == 1:
        return int(logits.argmax())
    weights = ((logits - best).double() / temperature).exp()
    if 0 < top_k < len(weights):
        weights[logits < logits.topk(top_k).values[-1]] = 0
    if 0 < top_p < 1:
        ranked = weights.sort(descending=True).values
        mass = ranked.cumsum(0)
        weights[weights < ranked[torch.searchsorted(mass, top_p * mass[-1])]] = 0
    weights[weights < float(rows.min_p[row])] = 0
    mass = weights.cumsum(0)
    return int(torch.searchsorted(mass, float(rows.draw[row]) * mass[-1], right=True))
