from collections.abc import Sequence
from typing import Protocol

import numpy as np

from engine.pooling.tokens import Tokens


class Encoder(Protocol):
    name: str  # of its backend
    description: str

    def encode(self, batch: Sequence[Tokens]) -> list[np.ndarray]:
        """Each sequence's last hidden states in float32, as [token, feature]."""
