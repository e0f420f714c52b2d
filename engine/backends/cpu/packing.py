"""Hands a decoder's description and weights to the C++, which packs each matrix in the format of its role."""

from dataclasses import is_dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch

from engine.backends.cpu import _native  # type: ignore[attr-defined]
from engine.backends.cpu.levels import as_stored
from engine.models.architecture import Architecture
from engine.models.linear import GroupedLinear, Linear
from engine.models.lora import Lora
from engine.models.shard import Shard
from engine.models.weights import DecoderWeights

_ROLES = ("head", "qkv", "output", "gate_up", "down")
# Where a precision is not one format throughout. At 4 bits, these roles would add the most to perplexity.
_MIXED = {"int4": {"head": "int5", "qkv": "int5"}}
# Any other precision asks for more exact products, or for another quantization.
_KEEPS_LEVELS = ("bfloat16", "float16")


class Packed(NamedTuple):
    weights: Any
    kept_share: float  # of the matrices that the checkpoint has quantized


def formats(precision: str) -> Any:
    return _native.Formats(**{role: _native.Format[_MIXED.get(precision, {}).get(role, precision)] for role in _ROLES})


def description(part: Any) -> Any:
    """The C++ classes have the same names and fields, so one that the C++ lacks raises."""
    if is_dataclass(part):
        return getattr(_native, type(part).__name__)(**{name: description(each) for name, each in vars(part).items()})
    if isinstance(part, Enum):
        return getattr(_native, type(part).__name__)[part.name]
    return list(map(description, part)) if isinstance(part, tuple) else part


def pack(machine: Any, shape: Architecture, precision: str, source: DecoderWeights) -> Packed:
    """The source's vocabulary is cut or padded to that of `shape`."""
    kept: list[bool] = []

    def matrix(*parts: Linear) -> list[Any]:
        stored = as_stored(parts) if precision in _KEEPS_LEVELS else None
        kept.extend(stored is not None for part in parts if isinstance(part, GroupedLinear))
        return stored or list(map(native_linear, parts))

    weights = _native.Weights(machine, description(shape), formats(precision))
    vocabulary = slice(shape.vocab_size), slice(None)
    weights.add_embedding(matrix(source.embedding().part(*vocabulary)))
    weights.add_head([] if shape.tied_head else matrix(source.head().part(*vocabulary)), source.final_norm().tolist())
    for index in range(len(shape.layers)):
        vectors, linears, mlps = source.layer(index)
        weights.add_layer(
            _native.LayerVectors(**{role: vector.tolist() for role, vector in vectors.items()}),
            router=list(map(native_linear, linears.pop("router", []))),
            **{role: matrix(*parts) for role, parts in linears.items()},
        )
        del linears  # before more is read
        for mlp in mlps:
            weights.add_mlp(*(matrix(*parts) for parts in mlp))
            del mlp
    return Packed(weights, sum(kept) / max(1, len(kept)))


def pack_lora(machine: Any, shape: Architecture, number_format: Any, lora: Lora) -> Any:
    sources = [
        _native.LoraSource(
            index, _native.Role[role], native_linear(Linear(down)), [*map(native_linear, map(Linear, ups))]
        )
        for index, layer in enumerate(lora.layers(shape, Shard()))
        for role, (down, ups) in layer.items()
    ]
    return _native.Lora(machine, description(shape), number_format, sources)


def native_linear(stored: Linear) -> Any:
    linear = stored.widened()
    bias = None if linear.bias is None else linear.bias.float().contiguous().numpy()
    return _native.Linear(_native.Format[linear.format], linear.weight.contiguous().view(torch.uint8).numpy(), bias)
