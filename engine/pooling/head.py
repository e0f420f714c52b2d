"""From a text's hidden states to its embedding or score.

In NumPy, one text at a time: the result cannot depend on the batch, and torch's threads stay out of the encoder's way.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from engine.pooling.params import PoolingParams

Step = Callable[[np.ndarray], np.ndarray]


def _weighted_mean(states: np.ndarray, first: int) -> np.ndarray:
    weights = np.arange(first + 1, first + len(states) + 1, dtype=np.float32)
    return np.einsum("t,th->h", weights, states) / weights.sum()


# Each takes the states that count, and the position of the first of them.
POOLING_MODES: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "cls": lambda states, first: states[0],
    "max": lambda states, first: states.max(0),
    "mean": lambda states, first: states.sum(0) / len(states),
    "mean_sqrt_len_tokens": lambda states, first: states.sum(0) / math.sqrt(len(states)),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, first: states[-1],
}


def _sigmoid(vector: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -vector))


# By the name of the class in torch.nn.
ACTIVATIONS: dict[str, Step] = {
    "Identity": lambda vector: vector,
    "Tanh": np.tanh,
    "ReLU": lambda vector: np.maximum(vector, 0),
    "GELU": lambda vector: vector * (1 + np.fromiter(map(math.erf, (vector / 2**0.5).tolist()), np.float32)) / 2,
    "SiLU": lambda vector: vector * _sigmoid(vector),
    "Sigmoid": _sigmoid,
}


def unit_length(vector: np.ndarray) -> np.ndarray:
    return vector / max(math.sqrt(np.square(vector).sum()), 1e-12)


@dataclass(frozen=True)
class Dense:
    weight: np.ndarray  # [outputs, inputs]
    bias: np.ndarray | float = 0.0
    activation: Step = ACTIVATIONS["Identity"]
    residual: Step | None = None

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        out = self.activation(np.einsum("oi,i->o", self.weight, vector) + self.bias)  # `@` would wake BLAS's threads
        return out if self.residual is None else out + self.residual(vector)


@dataclass(frozen=True)
class LayerNorm:
    weight: np.ndarray
    bias: np.ndarray

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        return (vector - vector.mean()) / math.sqrt(vector.var() + 1e-5) * self.weight + self.bias


@dataclass(frozen=True)
class Head:
    modes: tuple[str, ...]  # whose vectors are joined
    steps: tuple[Step, ...] = ()
    last: Step | None = None  # the checkpoint's own normalization, which a request can turn off
    size: int | None = None  # that the checkpoint cuts its embeddings to
    gives_score: bool = False

    def __call__(self, states: np.ndarray, first: int, params: PoolingParams) -> np.ndarray:
        """The states before `first` are those of a prompt that takes no part in the pooling."""
        vector = np.concatenate([POOLING_MODES[mode](states[first:], first) for mode in self.modes])
        for step in self.steps:
            vector = step(vector)
        if params.normalize is None:
            vector = self.last(vector) if self.last else vector
        vector = vector[: params.dimensions or self.size]
        if params.normalize or (params.normalize is None and params.dimensions and self.last):
            vector = _sigmoid(vector) if self.gives_score else unit_length(vector)
        return vector
