"""Hands a decoder's description and weights to the C++, which packs each matrix in the format of its role."""

from dataclasses import is_dataclass
from enum import Enum
from typing import Any

import torch

from engine.backends.cpu import _native  # type: ignore[attr-defined]
from engine.models.architecture import Architecture
from engine.models.linear import Linear
from engine.models.weights import DecoderWeights

_ROLES = ("head", "qkv", "output", "gate_up", "down")
# Where a precision is not one format throughout. At 4 bits, these roles would add the most to perplexity.
_MIXED = {"int4": {"head": "int5", "qkv": "int5"}}


def formats(precision: str) -> Any:
    return _native.Formats(**{role: _native.Format[_MIXED.get(precision, {}).get(role, precision)] for role in _ROLES})


def description(part: Any) -> Any:
    """The C++ classes have the same names and fields, so one that the C++ lacks raises."""
    if is_dataclass(part):
        return getattr(_native, type(part).__name__)(**{name: description(each) for name, each in vars(part).items()})
    if isinstance(part, Enum):
        return getattr(_native, type(part).__name__)[part.name]
    return list(map(description, part)) if isinstance(part, tuple) else part


def pack(machine: Any, shape: Architecture, precision: str, source: DecoderWeights) -> Any:
    """The source's vocabulary is cut or padded to that of `shape`."""
    weights, vocabulary = _native.Weights(machine, description(shape), formats(precision)), slice(shape.vocab_size)
    weights.add_embedding([_linear(source.embedding().part(vocabulary, slice(None)))])
    weights.add_head(
        [] if shape.tied_head else [_linear(source.head().part(vocabulary, slice(None)))], source.final_norm().tolist()
    )
    for index in range(len(shape.layers)):
        vectors, linears, mlps = source.layer(index)
        weights.add_layer(
            _native.LayerVectors(**{role: vector.tolist() for role, vector in vectors.items()}),
            **{role: list(map(_linear, parts)) for role, parts in linears.items()},
        )
        del linears  # before more is read
        for mlp in mlps:
            weights.add_mlp(*(list(map(_linear, parts)) for parts in mlp))
            del mlp
    return weights


def _linear(stored: Linear) -> Any:
    linear = stored.widened()
    bias = None if linear.bias is None else linear.bias.float().contiguous().numpy()
    return _native.Linear(_native.Format[linear.format], linear.weight.contiguous().view(torch.uint8).numpy(), bias)
