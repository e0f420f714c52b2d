"""How the Python decoder holds its matrices: here, widened to the engine's dtype."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from engine.models.linear import Linear
from engine.models.weights import Mlp


class Matrix(Protocol):
    """A linear layer on the device, or one for each expert."""

    def product(self, x: Tensor, expert: int = 0) -> Tensor:
        """In plain PyTorch."""


class PlainMatrix(NamedTuple):
    weight: Tensor  # [experts, outputs, inputs]
    bias: Tensor | None

    def product(self, x: Tensor, expert: int = 0) -> Tensor:
        return functional.linear(x, self.weight[expert], None if self.bias is None else self.bias[expert])


class Matrices:
    """Copies weights straight into place: temporaries on the device would leave holes between them."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    @property
    def kept_share(self) -> float:
        """Of the checkpoint's quantized matrices, those that stay as they are stored."""
        return 0

    def table(self, stored: Linear) -> Tensor:
        """The embedding or the head."""
        return self._fill(self._empty(1, [stored]), 0, [stored]).weight[0]

    def dense(self, role: str, parts: Sequence[Linear]) -> Matrix:
        """Parts that share an input become one matrix."""
        return self._fill(self._empty(1, parts), 0, parts)

    def experts(self, mlps: Iterable[Mlp], count: int) -> Sequence[Matrix]:
        """Their gate_up and their down."""
        stacks: list[PlainMatrix] = []
        for expert, mlp in enumerate(mlps):
            stacks = stacks or [self._empty(count, parts) for parts in mlp]
            for stack, parts in zip(stacks, mlp, strict=True):
                self._fill(stack, expert, parts)
        return stacks

    def _empty(self, experts: int, parts: Sequence[Linear]) -> PlainMatrix:
        outputs = sum(len(part.weight) for part in parts)
        empty = partial(torch.empty, experts, outputs, dtype=self.dtype, device=self.device)
        has_bias = any(part.bias is not None for part in parts)
        return PlainMatrix(empty(parts[0].weight.shape[1]), empty() if has_bias else None)

    def _fill(self, matrix: PlainMatrix, expert: int, parts: Sequence[Linear]) -> PlainMatrix:
        for target, part in zip(matrix.weight[expert].split([len(part.weight) for part in parts]), parts, strict=True):
            target.copy_(part.widened().weight)
        if matrix.bias is not None:
            matrix.bias[expert] = joined_bias(parts)
        return matrix


def joined_bias(parts: Sequence[Linear]) -> Tensor:
    return torch.cat([torch.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts])
