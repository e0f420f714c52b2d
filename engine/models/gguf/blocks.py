"""Takes GGUF's common block types apart into levels and scales, so that a backend can keep them small."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import quants

from engine.models.linear import FLOAT4, GroupedLinear

_HALF = "<f2"
_NONLINEAR = tuple(map(float, quants.IQ4_NL.kvalues))
_Parts = dict[str, Any]  # the fields of a `GroupedLinear`, with a row for each block


def _fields(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each run of bytes holds one run of values in its lowest bits, the next run in the bits above, and so on."""
    runs = packed.reshape(len(packed), -1, 1, run)
    return ((runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None]) & (2**bits - 1)).reshape(len(packed), -1)


def _floats(blocks: np.ndarray, name: str) -> np.ndarray:
    return blocks[name].astype(np.float32)[:, None]


def _of_32(blocks: np.ndarray) -> _Parts:
    """Q4_0, Q4_1, Q5_0 and Q5_1."""
    levels, bits, names = _fields(blocks["low"], 4, 16), 4, blocks.dtype.names or ()
    if "high" in names:
        levels, bits = levels | _fields(blocks["high"], 1, 1) << 4, 5
    start = {"offsets": _floats(blocks, "minimum")} if "minimum" in names else {"zeros": 2 ** (bits - 1)}
    return {"weight": levels, "bits": bits, "scales": _floats(blocks, "scale"), **start}


def _q8_0(blocks: np.ndarray) -> _Parts:
    return {"weight": blocks["low"].view(np.int8), "bits": 8, "scales": _floats(blocks, "scale")}


def _q2_k(blocks: np.ndarray) -> _Parts:
    scales, minimums = np.hsplit(_fields(blocks["groups"], 4, 16), 2)
    return {"weight": _fields(blocks["low"], 2, 32), "bits": 2, **_with_minimums(blocks, scales, minimums)}


def _q3_k(blocks: np.ndarray) -> _Parts:
    scales = _fields(blocks["groups"][:, :8], 4, 8) | _fields(blocks["groups"][:, 8:], 2, 4) << 4
    levels = _fields(blocks["low"], 2, 32) | _fields(blocks["high"], 1, 32) << 2
    return {"weight": levels, "bits": 3, "zeros": 4, "scales": _floats(blocks, "scale") * (scales.view(np.int8) - 32)}


def _q4_or_q5_k(blocks: np.ndarray) -> _Parts:
    levels, bits = _fields(blocks["low"], 4, 32), 4
    if "high" in (blocks.dtype.names or ()):
        levels, bits = levels | _fields(blocks["high"], 1, 32) << 4, 5
    return {"weight": levels, "bits": bits, **_with_minimums(blocks, *quants.Q4_K.get_scale_min(blocks["groups"]))}


def _with_minimums(blocks: np.ndarray, scales: np.ndarray, minimums: np.ndarray) -> _Parts:
    return {"scales": _floats(blocks, "scale") * scales, "offsets": -_floats(blocks, "minimum") * minimums}


def _q6_k(blocks: np.ndarray) -> _Parts:
    levels = _fields(blocks["low"], 4, 64) | _fields(blocks["high"], 2, 32) << 4
    return {
        "weight": levels,
        "bits": 6,
        "zeros": 32,
        "scales": _floats(blocks, "scale") * blocks["groups"].view(np.int8),
    }


def _mxfp4(blocks: np.ndarray) -> _Parts:
    scales = np.ldexp(np.float32(1), blocks["exponent"].astype(np.int32) - 127)
    return {"weight": _fields(blocks["low"], 4, 16), "bits": 4, "table": FLOAT4, "scales": scales}


def _iq4(blocks: np.ndarray) -> _Parts:
    scales = _floats(blocks, "scale")
    if "groups" in (blocks.dtype.names or ()):
        groups = _fields(blocks["groups"][:, 2:], 4, 1) | _fields(blocks["groups"][:, :2], 2, 1) << 4
        scales = scales * (groups.view(np.int8) - 32)
    return {"weight": _fields(blocks["low"], 4, 16), "bits": 4, "table": _NONLINEAR, "scales": scales}


# Each type's block, field by field: a float, or a number of bytes. `low` and `high` are the bits of the levels.
_LAYOUTS: dict[Type, tuple[Callable[[np.ndarray], _Parts], dict[str, Any]]] = {
    Type.Q4_0: (_of_32, {"scale": _HALF, "low": 16}),
    Type.Q4_1: (_of_32, {"scale": _HALF, "minimum": _HALF, "low": 16}),
    Type.Q5_0: (_of_32, {"scale": _HALF, "high": 4, "low": 16}),
    Type.Q5_1: (_of_32, {"scale": _HALF, "minimum": _HALF, "high": 4, "low": 16}),
    Type.Q8_0: (_q8_0, {"scale": _HALF, "low": 32}),
    Type.Q2_K: (_q2_k, {"groups": 16, "low": 64, "scale": _HALF, "minimum": _HALF}),
    Type.Q3_K: (_q3_k, {"high": 32, "low": 64, "groups": 12, "scale": _HALF}),
    Type.Q4_K: (_q4_or_q5_k, {"scale": _HALF, "minimum": _HALF, "groups": 12, "low": 128}),
    Type.Q5_K: (_q4_or_q5_k, {"scale": _HALF, "minimum": _HALF, "groups": 12, "high": 32, "low": 128}),
    Type.Q6_K: (_q6_k, {"low": 128, "high": 64, "groups": 16, "scale": _HALF}),
    Type.MXFP4: (_mxfp4, {"exponent": 1, "low": 16}),
    Type.IQ4_NL: (_iq4, {"scale": _HALF, "low": 16}),
    Type.IQ4_XS: (_iq4, {"scale": _HALF, "groups": 6, "low": 128}),
}
GROUPED_TYPES = frozenset(_LAYOUTS)


def grouped_linear(rows: np.ndarray, kind: Type) -> GroupedLinear:
    """`rows` has the bytes of each output."""
    unpack, layout = _LAYOUTS[kind]
    block = [(name, (np.uint8, (size,)) if isinstance(size, int) else size) for name, size in layout.items()]
    parts = unpack(rows.reshape(-1).view(block))
    for name in parts.keys() & {"weight", "scales", "offsets"}:
        parts[name] = torch.from_numpy(np.ascontiguousarray(parts[name])).view(len(rows), -1)
    if "zeros" in parts:
        parts["zeros"] = torch.tensor(float(parts["zeros"])).expand_as(parts["scales"])
    return GroupedLinear(group_size=parts["weight"].shape[1] // parts["scales"].shape[1], **parts)
