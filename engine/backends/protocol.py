"""What the engine needs from a backend."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from engine.sampling.rows import Sampled, SamplingRows

BLOCK_SIZE = 32  # tokens per KV block


class Batch(NamedTuple):
    """One step's tokens, flat. Prefill chunks and decodes share it."""

    tokens: NDArray[np.int32]
    positions: NDArray[np.int32]
    token_starts: NDArray[np.int32]  # sequence i has the tokens from token_starts[i] to token_starts[i + 1]
    blocks: NDArray[np.int32]  # all block tables, end to end
    block_starts: NDArray[np.int32]
    logit_rows: NDArray[np.int32]  # the tokens that need logits, ascending; one sampling row each


class Backend(Protocol):
    name: str
    description: str
    block_bytes: int
    weight_bytes: int

    def load_weights(self) -> None: ...

    def release_weights(self) -> None: ...

    def free_memory(self) -> int:
        """The bytes that the device could still give."""

    def allocate_cache(self, num_blocks: int) -> None: ...

    def release_cache(self) -> None: ...

    def step(self, batch: Batch, rows: SamplingRows) -> Sampled:
        """Runs the model and samples. Logits are made in slices, so any number of rows fits."""
