"""What a server needs from the thing that it serves."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pytriton.model_config import Tensor

Tensors = dict[str, np.ndarray]


class ITritonDeployable(ABC):
    """NeMo's contract: the three things that `pytriton.triton.Triton.bind` takes."""

    @property
    @abstractmethod
    def get_triton_input(self) -> tuple[Tensor, ...]:
        """The inputs to declare."""

    @property
    @abstractmethod
    def get_triton_output(self) -> tuple[Tensor, ...]:
        """The outputs to declare."""

    @abstractmethod
    def triton_infer_fn(self, **inputs: np.ndarray) -> Tensors:
        """Answers a batch. Decorate it with PyTriton's `@batch`."""


@dataclass(frozen=True)
class Call:
    """One Triton request."""

    inputs: Tensors
    parameters: Mapping[str, Any] = field(default_factory=dict)
    id: str = ""


@dataclass(frozen=True)
class NonBlockingModel:
    """One Triton model whose requests are all awaited at the same time.

    `answer` yields one reply, or any number if the model is decoupled. It raises `TritonError` to fail
    that request, and is cancelled when the client cancels. Unbatched tensors have no batch dimension.
    """

    name: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    answer: Callable[[Call], AsyncGenerator[Tensors, None]]
    decoupled: bool = False
    batched: bool = True
    # The methods that the deployable's class overrides and this model cannot go through. A server warns of them.
    bypassed_overrides: Sequence[str] = ()
    max_batch_size: int | None = None  # the most rows in a request, in place of the server's limit


class NonBlockingDeployable(ITritonDeployable):
    """A deployable that can start on a request while others are still running."""

    @abstractmethod
    def non_blocking_models(self, name: str, streaming: bool = False) -> Sequence[NonBlockingModel]:
        """The Triton models that a server called `name` offers. With `streaming`, that name's model streams."""

    @property
    @abstractmethod
    def failure(self) -> BaseException | None:
        """Why no more requests can be served, or None while they can."""
