"""Samples on the device. Only the chosen tokens and what else was asked for come back."""

from collections.abc import Callable

import numpy as np
import torch

from engine.backends.cuda.kernels.logit_edits import edit_logits
from engine.backends.cuda.kernels.logit_groups import COPY, SETTINGS, TOP_N
from engine.backends.cuda.kernels.sampling import TokenChooser
from engine.backends.cuda.transfer import PAGE, Mirror, aligned
from engine.backends.torch.device import Device
from engine.params import MAX_TOP_N
from engine.sampling.rows import Sampled, SamplingRows, places_of

LOGIT_SLICE = 256
_WORD, _SETTING_BYTES = 4, 8
_NONE = -1  # as a row's top_n, copy or mask


class Sampler:
    def __init__(self, device: Device, vocab_size: int, max_rows: int) -> None:
        self._vocab_size = vocab_size
        self._choose = TokenChooser(device.where, vocab_size, min(max_rows, LOGIT_SLICE))
        self._results = Mirror(device, _WORD * max_rows * (2 + 2 * MAX_TOP_N))
        self.tokens = self._results.on_device.view(torch.int32)  # by row, where the next step can read them
        self._count = self._top_n = 0
        self._exported: list[torch.Tensor] = []

    def arrays(self, rows: SamplingRows) -> list[np.ndarray]:
        """What `launch` needs on the device: the settings, then the edits and the exported rows if there are any."""
        # Whole pages, so that the mirror's cached views serve any number of rows.
        padded = np.empty(aligned(len(rows.target) * SETTINGS.value, PAGE // _SETTING_BYTES))
        settings = padded.reshape(-1, SETTINGS.value)[: len(rows.target)]
        for column, values in enumerate(rows[: TOP_N.value]):
            settings[:, column] = values
        settings[:, TOP_N.value] = np.where(rows.wants_log_prob, rows.top_n, _NONE)
        settings[:, COPY.value] = _NONE
        arrays: list[np.ndarray] = [padded]
        if (edited := _edited_rows(rows)) is not None:
            slice_starts = edited - edited % LOGIT_SLICE
            settings[edited, COPY.value] = np.arange(len(edited)) - np.searchsorted(edited, slice_starts)
            mask_starts = np.full(len(rows.target), _NONE)
            mask_starts[rows.masked_rows] = np.arange(len(rows.masked_rows)) * rows.masks.shape[1]
            copies = (
                edited - slice_starts,
                rows.edit_starts[edited],
                rows.edit_starts[edited + 1],
                mask_starts[edited],
            )
            arrays += [np.stack(copies, 1).astype(np.int32).ravel()]
            arrays += [rows.edit_tokens, rows.edit_scales, rows.edit_biases, rows.masks.ravel()]
        if len(rows.exported_rows):
            arrays += [rows.exported_rows % LOGIT_SLICE]
        return arrays

    def launch(
        self, rows: SamplingRows, uploaded: list[torch.Tensor], logits_of: Callable[[slice], torch.Tensor]
    ) -> None:
        self._exported = []
        self._count = count = len(rows.target)
        self._top_n = top_n = min(int(rows.top_n.max(initial=0)), self._vocab_size)
        edited_rows = _edited_rows(rows)
        for start in range(0, count, LOGIT_SLICE):
            logits, edited = logits_of(slice(start, min(start + LOGIT_SLICE, count))), None
            if edited_rows is not None and (copies := _among(edited_rows, start)):
                edited = edit_logits(logits, uploaded[1:6], copies)
            if len(rows.exported_rows) and (exported := _among(rows.exported_rows, start)):
                self._exported.append(logits.index_select(0, uploaded[-1][exported]))
            self._choose(logits, edited, uploaded[0], self.tokens, start, count, top_n)
        self._results.start_download(_WORD * count * (2 + 2 * top_n))

    def collect(self) -> Sampled:
        count, top_n = self._count, self._top_n
        words = self._results.downloaded().view(np.int32)[: count * (2 + 2 * top_n)].copy()
        records = words[count:].reshape(count, 1 + 2 * top_n)
        floats, logits = records.view(np.float32), np.empty((0, self._vocab_size), np.float32)
        if self._exported:  # this copy waits for the next forward pass too, so such a step is not overlapped
            logits, self._exported = np.concatenate([part.cpu().float().numpy() for part in self._exported]), []
        return Sampled(words[:count], floats[:, 0], records[:, 1 : 1 + top_n], floats[:, 1 + top_n :], logits)


def _edited_rows(rows: SamplingRows) -> np.ndarray | None:
    if not len(rows.edit_tokens) and not len(rows.masked_rows):
        return None
    is_edited = rows.edit_starts[1:] > rows.edit_starts[:-1]
    is_edited[rows.masked_rows] = True
    return np.flatnonzero(is_edited)


def _among(listed: np.ndarray, start: int) -> slice | None:
    places = places_of(listed, start, LOGIT_SLICE)
    return places if places.stop > places.start else None
