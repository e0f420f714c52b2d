"""Samples on the device. Only the chosen tokens and what else was asked for come back."""

from collections.abc import Callable

import numpy as np
import torch

from engine.backends.cuda.kernels.sampling import sample
from engine.backends.cuda.transfer import Mirror
from engine.backends.torch.device import Device
from engine.params import MAX_TOP_N
from engine.sampling.rows import Sampled, SamplingRows, places_of

LOGIT_SLICE = 256
_WORD = 4


class Sampler:
    def __init__(self, device: Device, vocab_size: int, max_rows: int) -> None:
        self._vocab_size = vocab_size
        self._results = Mirror(device, _WORD * (max_rows * (2 + 2 * MAX_TOP_N) + 8))
        self.tokens = self._results.on_device.view(torch.int32)  # by row, where the next step can read them
        self._log_totals = torch.zeros(max_rows, dtype=torch.float32, device=device.where)
        self._count = self._top_n = 0
        self._exported: list[torch.Tensor] = []

    def arrays(self, rows: SamplingRows) -> list[np.ndarray]:
        """What `launch` needs on the device."""
        # An edit's place in its slice of the logits.
        slice_starts = np.arange(len(rows.target), dtype=np.int64) % LOGIT_SLICE * self._vocab_size
        places = np.repeat(slice_starts, np.diff(rows.edit_starts)) + rows.edit_tokens
        settings = (rows.target, rows.temperature, rows.top_k, rows.top_p, rows.min_p, rows.draw)
        edits = (places, rows.edit_scales, rows.edit_biases)
        masked, exported = (
            (listed % LOGIT_SLICE).astype(np.int64) for listed in (rows.masked_rows, rows.exported_rows)
        )
        return [*settings, rows.wants_log_prob.view(np.uint8), *edits, masked, exported, rows.masks.ravel()]

    def launch(
        self, rows: SamplingRows, uploaded: list[torch.Tensor], logits_of: Callable[[slice], torch.Tensor]
    ) -> None:
        *settings, places, scales, biases, masked_rows, exported_rows, masks = uploaded
        self._exported = []
        self._count = count = len(rows.target)
        self._top_n = top_n = min(int(rows.top_n.max(initial=0)), self._vocab_size)
        spans = self._spans()
        tokens, log_probs, top_tokens, top_log_probs = (self.tokens[span] for span in spans)
        log_probs, top_log_probs = log_probs.view(torch.float32), top_log_probs.view(torch.float32)
        for start in range(0, count, LOGIT_SLICE):
            part = slice(start, min(start + LOGIT_SLICE, count))
            logits = logits_of(part)
            edits = slice(int(rows.edit_starts[part.start]), int(rows.edit_starts[part.stop]))
            edited = _edit(logits, places[edits], scales[edits], biases[edits]) if edits.stop > edits.start else None
            masked = places_of(rows.masked_rows, start, len(logits))
            if masked.stop > masked.start:
                edited = logits.to(torch.float32, copy=True) if edited is None else edited
                _mask(edited, masked_rows[masked], masks.view(rows.masks.shape)[masked])
            exported = places_of(rows.exported_rows, start, len(logits))
            if exported.stop > exported.start:
                self._exported.append(logits[exported_rows[exported]])
            sample(logits, edited, settings, start, tokens=tokens, log_probs=log_probs, log_totals=self._log_totals)
            if top_n:
                top = logits.topk(top_n)
                top_tokens.view(count, top_n)[part] = top.indices
                top_log_probs.view(count, top_n)[part] = top.values.float() - self._log_totals[part, None]
        self._results.start_download(_WORD * spans[-1].stop)

    def collect(self) -> Sampled:
        words = self._results.downloaded().view(np.int32)
        tokens, log_probs, top_tokens, top_log_probs = (words[span].copy() for span in self._spans())
        shape = (self._count, self._top_n)
        tops = top_tokens.reshape(shape), top_log_probs.view(np.float32).reshape(shape)
        # This copy waits for the next forward pass too, so a step that exports logits is not overlapped.
        exported, self._exported = [part.cpu().float().numpy() for part in self._exported], []
        logits = np.concatenate([np.zeros((0, self._vocab_size), np.float32), *exported])
        return Sampled(tokens, log_probs.view(np.float32), *tops, logits)

    def _spans(self) -> list[slice]:
        """Where each field of `Sampled` lies in the results, in words."""
        rows, tops = self._count, self._count * self._top_n
        step = -(-rows // 4) * 4  # keeps the kernel's pointers aligned, so that it is compiled only once
        starts_and_sizes = ((0, rows), (step, rows), (2 * step, tops), (2 * step + tops, tops))
        return [slice(start, start + size) for start, size in starts_and_sizes]


def _mask(logits: torch.Tensor, rows: torch.Tensor, masks: torch.Tensor) -> None:
    bits = masks[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=masks.device) & 1
    logits[rows] = logits[rows].masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def _edit(logits: torch.Tensor, places: torch.Tensor, scales: torch.Tensor, biases: torch.Tensor) -> torch.Tensor:
    """A copy with the edits applied. A place may be listed more than once."""
    edited = logits.to(torch.float32, copy=True).view(-1)
    products = torch.empty_like(edited).index_fill_(0, places, 1).scatter_reduce_(0, places, scales, "prod")
    values, scale = edited[places], products[places]
    edited.scatter_(0, places, torch.where(values > 0, values / scale, values * scale))
    return edited.index_add_(0, places, biases).view_as(logits)
