"""FP8, and the MXFP4 of gpt-oss's experts."""

from collections.abc import Iterator
from typing import Any

import torch

from engine.errors import ModelLoadError
from engine.models.linear import FLOAT4, GroupedLinear, read_checked
from engine.models.quantized.scheme import (
    ALL,
    Layout,
    Scheme,
    StoredMatrix,
    as_scales,
    checked_layout,
    require_finite,
    unpack,
)
from engine.models.reader import Tensors

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_MODULE_LISTS = ("modules_to_not_convert", "modules_to_convert", "ignored_layers")
_MX_GROUP = 32


class Fp8(Scheme):
    scheme = "FP8"

    def __init__(self, tensors: Tensors, settings: dict[str, Any]) -> None:
        super().__init__(tensors, settings)
        known = (
            *("quant_method", "dequantize", "fmt", "scale_fmt", "expert_dtype", "weight_block_size", *_MODULE_LISTS),
            *("activation_scheme", "activation_scale_ub", "kv_cache_scheme"),
        )
        self._refuse_others(settings, known)
        self._choice(settings, "fmt", "e4m3", "e5m2")
        self._choice(settings, "scale_fmt", "float", "ue8m0")
        self._choice(settings, "expert_dtype", "fp8")
        self._choice(settings, "activation_scheme", "dynamic", "static")
        self.wider = ("activations", "KV cache") if settings.get("kv_cache_scheme") else ("activations",)
        block = settings.get("weight_block_size") or (128, 128)
        self._layouts = [Layout(8, ALL, ALL), Layout(8, 1, ALL), checked_layout(8, *block)]

    def _read_matrix(self, matrix: StoredMatrix) -> GroupedLinear | None:
        # Both multiply the weight, whatever the first one's name suggests.
        if not (part := next(filter(matrix.has, ("weight_scale_inv", "weight_scale")), None)):
            return None
        scales = matrix.read_scales(part)
        layout = matrix.find_layout(self._layouts, scales)
        weight = matrix.read("weight", FLOAT8, matrix.outputs, matrix.inputs)
        return GroupedLinear(weight, bits=8, group_size=layout.columns, scales=matrix.per_output(scales, layout))


class Mxfp4(Scheme):
    """Only stacked experts are quantized, which `read_mxfp4_experts` reads."""

    scheme = "MXFP4"

    def __init__(self, tensors: Tensors, settings: dict[str, Any]) -> None:
        super().__init__(tensors, settings)
        self._refuse_others(settings, ("quant_method", "dequantize", *_MODULE_LISTS))


def read_mxfp4_experts(tensors: Tensors, name: str, biases: torch.Tensor, inputs: int) -> Iterator[GroupedLinear]:
    """`biases` are [experts, outputs]."""
    if inputs % _MX_GROUP:
        raise ModelLoadError(f"{name} has {inputs} inputs, but MXFP4 needs a multiple of {_MX_GROUP}")
    grid = (*biases.shape, inputs // _MX_GROUP)
    blocks = read_checked(tensors, f"{name}_blocks", (torch.uint8,), (*grid, _MX_GROUP // 2))
    exponents = read_checked(tensors, f"{name}_scales", (torch.uint8, torch.float8_e8m0fnu), grid)
    for own, scales, bias in zip(blocks, map(as_scales, exponents), biases, strict=True):
        require_finite(name, scales)
        yield GroupedLinear(unpack(own.flatten(1), 4), bias, bits=4, group_size=_MX_GROUP, scales=scales, table=FLOAT4)
