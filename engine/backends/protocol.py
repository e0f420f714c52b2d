"""What the engine needs from a backend."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from engine.backends.torch.device import Device
from engine.models.lora import Lora
from engine.sampling.rows import Sampled, SamplingRows

BLOCK_SIZE = 32  # tokens per KV block
FROM_HOST = -1  # as a token's source: the batch has the token itself
MAX_DRAFTS = 16  # of one request in one step
DRAFTING_STEP_TOKENS = 128  # on a GPU, a step of up to this many takes little longer than reading the weights
DRAFT_PROMPT_TOKENS = 512  # on a GPU, how many of a prompt's tokens a draft model reads in a step


class Batch(NamedTuple):
    """One step's tokens, flat. Prefill chunks and decodes share it."""

    tokens: NDArray[np.int32]
    positions: NDArray[np.int32]
    token_starts: NDArray[np.int32]  # sequence i has the tokens from token_starts[i] to token_starts[i + 1]
    blocks: NDArray[np.int32]  # all block tables, end to end
    block_starts: NDArray[np.int32]
    logit_rows: NDArray[np.int32]  # the tokens that need logits, ascending; one sampling row each
    adapters: NDArray[np.int32] = np.zeros(0, np.int32)  # each sequence's id or 0; empty if none has one

    def token_adapters(self) -> NDArray[np.int32]:
        return self.adapters.repeat(np.diff(self.token_starts)) if len(self.adapters) else self.adapters


class Backend(Protocol):
    """One that keeps its cache outside the blocks sets `is_paged = False`, and is then given no shared prefix."""

    name: str
    description: str
    block_bytes: int
    weight_bytes: int

    def load_weights(self, weights: Any, /) -> None:
        """Takes `DecoderWeights` of the architecture that it was made for, or for transformers a `Checkpoint`."""

    def stage_weights(self, weights: Any, /) -> None:
        """Loads others beside those that it has. Its cache is released until `commit_weights`."""

    def commit_weights(self, adopt: bool, /) -> None:
        """Drops the old weights, or else any staged ones."""

    def release_weights(self) -> None:
        """And any adapters."""

    def free_memory(self) -> int:
        """The bytes that the device could still give."""

    def allocate_cache(self, num_blocks: int) -> None: ...

    def release_cache(self) -> None: ...

    def step(self, batch: Batch, rows: SamplingRows) -> Sampled:
        """Runs the model and samples. Logits are made in slices, so any number of rows fits."""


def cache_windows(backend: Backend) -> tuple[int, ...]:
    """The window of each of its cache groups. Most backends have one group, which keeps every block."""
    return getattr(backend, "cache_windows", (0,))


class StepLimits(NamedTuple):
    """The most that one step can hold."""

    tokens: int
    sequences: int
    seq_len: int


@runtime_checkable
class GpuBackend(Backend, Protocol):
    """Optional. On a GPU, such a backend gets a KV cache of the size that a trial step leaves free."""

    device: Device


@runtime_checkable
class RemoteBackend(Backend, Protocol):
    """Optional. Such a backend runs in other processes."""

    def watch(self, on_lost: Callable[[Exception], None]) -> None:
        """`on_lost` is called, on any thread, if one of them dies."""

    def close(self) -> None:
        """Ends them."""


@runtime_checkable
class InvariantBackend(Backend, Protocol):
    """Optional. Such a backend gives a token the same bits in any batch, so timing may size its steps."""

    attention_balance: float  # the position at which a token's attention takes as long as its products


@runtime_checkable
class DraftingBackend(Backend, Protocol):
    """Optional. Such a backend may write a position again."""

    copy_bytes: int  # of the smaller copy of its weights, which drafts unless there is a draft model; 0 if it has none

    def use_draft_model(self, weights: Any, /) -> None:
        """Before each `load_weights`. Each block gains a part for that model."""

    def prepare_draft(self) -> bool:
        """Whether `draft_step` can run. If not, this has built another layer of the copy."""

    def draft_step(self, batch: Batch, rows: SamplingRows) -> Sampled:
        """`step`, by the draft model or the copy. The copy shares the model's keys and values."""


@runtime_checkable
class AdapterBackend(Backend, Protocol):
    """Optional. Such a backend takes a batch whose sequences have different adapters."""

    def use_adapters(self, adapters: Mapping[int, Lora], /) -> None:
        """By id, in place of those that it has. Its weights are loaded, and its cache may be."""


class Forward(NamedTuple):
    """A batch that may go on from tokens that the host has not seen yet."""

    batch: Batch
    sources: NDArray[np.int32]  # per token: the row that it is being sampled in, or FROM_HOST


@runtime_checkable
class OverlappedBackend(Backend, Protocol):
    """Optional. Such a backend works on its own while the engine records one step and plans another."""

    def launch(self, rows: SamplingRows | None, forward: Forward | None) -> None:
        """Queues the sampling of the last forward pass, then the next forward pass, and returns at once."""

    def collect(self) -> Sampled:
        """Waits for the sampling, but not for the forward pass behind it."""
