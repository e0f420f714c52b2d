"""Hands a quantized checkpoint's own levels to the C++, in the formats of `native/layout.h` that hold them exactly."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from engine.backends.cpu import _native  # type: ignore[attr-defined]
from engine.models.linear import FLOAT4, GroupedLinear, Linear

_LEAST_GROUP, _MOST_GROUP = 16, 128
# How much smaller than their values the kernels read the levels of a format.
_SCALE_FACTORS = {"float8": 256, "float4": 0.5}


def as_stored(parts: Sequence[Linear]) -> list[Any] | None:
    """The parts of one matrix, in the narrowest format that holds them all. None if there is none."""
    grouped = [_signed(part) for part in parts if isinstance(part, GroupedLinear)]
    formats = {_format(part) for part in grouped}
    formats -= {"w4a16"} if "int8" in formats else set()
    if len(grouped) < len(parts) or len(formats) != 1 or (name := formats.pop()) is None:
        return None
    inputs = grouped[0].weight.shape[1]
    size = math.gcd(_MOST_GROUP, *(part.group_size for part in grouped if part.scales.shape[1] > 1))
    if min(size, inputs) < _LEAST_GROUP:
        return None
    # Sorted by group, the inputs of every part must come in whole groups.
    order = grouped[0].input_groups().argsort(stable=True)
    groups = [part.input_groups()[order] for part in grouped]
    if not all(torch.equal(own, own[::size].repeat_interleave(size)[:inputs]) for own in groups):
        return None
    is_scattered = grouped[0].groups is not None
    has_offsets = any(part.offsets is not None for part in grouped)
    return [
        _native.Linear(
            _native.Format[name],
            levels=_bytes(part).take(order, axis=1) if is_scattered else _bytes(part),
            bias=None if part.bias is None else _array(part.bias.float()),
            group=size,
            scales=_array(part.scales[:, own[::size]] * _SCALE_FACTORS.get(name, 1)),
            offsets=_array(_offsets(part)[:, own[::size]]) if has_offsets else None,
            order=_array(order.int()) if is_scattered else None,
        )
        for part, own in zip(grouped, groups, strict=True)
    ]


def _signed(part: GroupedLinear) -> GroupedLinear:
    """With integer levels around 0, and with no zero points: symmetric levels then need no offsets either."""
    zeros = torch.zeros(()) if part.zeros is None else part.zeros
    if part.table is not None and all(value in range(-128, 128) for value in part.table):
        part = replace(part, weight=torch.tensor(part.table, dtype=torch.int8)[part.weight.int()], bits=8, table=None)
    elif part.table is None and part.weight.dtype == torch.uint8:
        middle = 2 ** (part.bits - 1)
        part, zeros = replace(part, weight=(part.weight - middle).view(torch.int8)), zeros - middle
    offsets = _offsets(part) - zeros * part.scales
    return replace(part, zeros=None, offsets=offsets if offsets.any() else None)


def _format(part: GroupedLinear) -> str | None:
    if part.table is not None:
        return "float4" if part.table == FLOAT4 else None
    if part.weight.dtype == torch.int8:
        return "w4a16" if part.bits <= 4 else "int8"
    is_plain = part.weight.dtype == torch.float8_e4m3fn and part.offsets is None
    # The kernel would read a NaN, which has all these bits, as a number.
    return "float8" if is_plain and (_bytes(part) & 0x7F).max() < 0x7F else None


def _offsets(part: GroupedLinear) -> torch.Tensor:
    return torch.zeros_like(part.scales) if part.offsets is None else part.offsets


def _bytes(part: GroupedLinear) -> Any:
    return _array(part.weight.view(torch.uint8))


def _array(tensor: torch.Tensor) -> Any:
    return tensor.contiguous().numpy()
