"""What the engine asks of a backend's sampler, and what it gets back. One entry per row of logits."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SAMPLE = -1  # as a target: choose a token
FAILED = -1  # as a chosen token: the logits were not finite, or every token was banned


class SamplingRows(NamedTuple):
    """Edits and masks apply first, then temperature, top-k, top-p and min-p. Ties at a cut-off are kept.

    The token is the first, in id order, at which the kept probability passes `draw` of its total.
    Log-probs are those of the model's own logits, before any of this.
    A token may be listed in several edits, of which at most one has a scale other than 1.
    """

    target: NDArray[np.int32]  # a prompt token to score, or SAMPLE
    temperature: NDArray[np.float32]
    top_k: NDArray[np.int32]
    top_p: NDArray[np.float32]
    min_p: NDArray[np.float32]
    draw: NDArray[np.float64]
    wants_log_prob: NDArray[np.bool_]
    top_n: NDArray[np.int32]
    edit_starts: NDArray[np.int32]  # row i has the edits from edit_starts[i] to edit_starts[i + 1]
    edit_tokens: NDArray[np.int32]
    edit_scales: NDArray[np.float32]
    edit_biases: NDArray[np.float32]
    masked_rows: NDArray[np.int32] = np.zeros(0, np.int32)  # ascending, each with a row of `masks`
    masks: NDArray[np.uint8] = np.zeros((0, 0), np.uint8)  # a bit per allowed token, low bit first, in whole words
    exported_rows: NDArray[np.int32] = np.zeros(0, np.int32)  # ascending: those whose logits go to the caller


@dataclass
class Sampled:
    tokens: NDArray[np.int32]
    log_probs: NDArray[np.float32]  # valid where asked for
    top_tokens: NDArray[np.int32]  # [rows, largest top_n], best first, valid up to each row's top_n
    top_log_probs: NDArray[np.float32]
    logits: NDArray[np.float32]  # [exported rows, vocabulary]

    @classmethod
    def empty(cls, rows: SamplingRows, vocab_size: int) -> "Sampled":
        count = len(rows.target)
        shape = (count, min(max(rows.top_n.tolist(), default=0), vocab_size))
        return cls(
            np.zeros(count, np.int32),
            np.zeros(count, np.float32),
            np.zeros(shape, np.int32),
            np.zeros(shape, np.float32),
            np.zeros((len(rows.exported_rows), vocab_size), np.float32),
        )


def places_of(listed: NDArray[np.int32], first_row: int, count: int) -> slice:
    """The part of an ascending list of rows that falls among `count` rows from `first_row` on."""
    return slice(*np.searchsorted(listed, [first_row, first_row + count]).tolist())
