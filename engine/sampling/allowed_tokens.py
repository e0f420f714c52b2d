"""Keeps an answer to a fixed set of tokens."""

from collections.abc import Sequence

import numpy as np


class AllowedTokens:
    """Stands in for a grammar's `Guide`, with a mask that never changes."""

    def __init__(self, tokens: Sequence[int], vocab_size: int) -> None:
        allowed = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
        allowed[list(tokens)] = True
        self.mask = np.packbits(allowed, bitorder="little").tobytes()

    def allows(self, token: int) -> bool:
        return bool(self.mask[token // 8] >> token % 8 & 1)

    def observe(self, token: int) -> bool:
        return True

    consume = observe

    def accept(self) -> None:
        """It takes no time."""

    def undo(self, mask: bytes, tokens: list[int], prompt_length: int) -> None:
        """It has no state."""
