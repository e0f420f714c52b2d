"""The format of the compressed-tensors library, which LLM Compressor writes."""

from math import ceil
from typing import Any

import torch

from engine.models.linear import FLOAT4, FLOATS, GroupedLinear
from engine.models.quantized.floats import FLOAT8
from engine.models.quantized.scheme import ALL, Layout, Scheme, StoredMatrix, checked_layout, unpack
from engine.models.reader import Tensors

# How each of its formats stores a level.
_FORMATS = {
    "pack-quantized": "words",
    "int-quantized": "bytes",
    "float-quantized": "bytes",
    "naive-quantized": "bytes",
    "mxfp8-quantized": "bytes",
    "mxfp4-pack-quantized": "float4",
    "nvfp4-pack-quantized": "float4",
}
_NVFP4_GROUP = 16
_SETTINGS = (
    *("quant_method", "version", "format", "config_groups", "ignore", "kv_cache_scheme", "sparsity_config"),
    *("quantization_status", "global_compression_ratio"),
)
_GROUP_SETTINGS = ("targets", "format", "weights", "input_activations", "output_activations")
_WEIGHT_SETTINGS = (
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure"),
    *("actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
)


class CompressedTensors(Scheme):
    scheme = "compressed-tensors"

    def __init__(self, tensors: Tensors, settings: dict[str, Any]) -> None:
        super().__init__(tensors, settings)
        self._refuse_others(settings, _SETTINGS)
        self._choice(settings.get("sparsity_config") or {}, "format", "dense")
        groups = list((settings.get("config_groups") or {}).values())
        self._layouts: dict[str, list[Layout]] = {storage: [] for storage in _FORMATS.values()}
        for group in groups:
            self._refuse_others(group, _GROUP_SETTINGS)
            if weights := group.get("weights"):
                name = self._choice({"format": group.get("format") or settings.get("format", "")}, "format", *_FORMATS)
                self._layouts[_FORMATS[name]].append(self._layout(weights))
        # A tensor that every group needs must not be taken as optional.
        stated = [group["weights"] for group in groups if group.get("weights")]
        self._needs_zeros = not any(weights.get("symmetric", True) for weights in stated)
        self._needs_groups = all(weights.get("actorder") in ("group", "dynamic", True) for weights in stated)
        narrowed = {
            "activations": any(each.get("input_activations") or each.get("output_activations") for each in groups),
            "KV cache": settings.get("kv_cache_scheme"),
        }
        self.wider = tuple(name for name, is_narrowed in narrowed.items() if is_narrowed)

    def _layout(self, weights: dict[str, Any]) -> Layout:
        self._refuse_others(weights, _WEIGHT_SETTINGS)
        self._choice(weights, "type", "int", "float")
        group = 1, weights.get("group_size")
        blocks = {"tensor": (ALL, ALL), "channel": (1, ALL), "group": group, "tensor_group": group}
        strategy = self._choice(weights, "strategy", "group" if group[1] else "tensor", *blocks, "block")
        block = weights.get("block_structure") if strategy == "block" else blocks[strategy]
        return checked_layout(self._choice(weights, "num_bits", 8, *range(1, 8)), *block or (None, None))

    def _read_matrix(self, matrix: StoredMatrix) -> GroupedLinear | None:
        if not matrix.has("weight_scale") and not matrix.has("weight_packed"):
            return None
        scales, table = matrix.read_scales("weight_scale"), None
        if not matrix.has("weight_packed"):
            levels = matrix.read("weight", (torch.int8, *FLOAT8), matrix.outputs, matrix.inputs)
            layout = matrix.find_layout([each._replace(bits=8) for each in self._layouts["bytes"]], scales)
        elif (packed := matrix.read("weight_packed", (torch.int32, torch.uint8))).dtype == torch.uint8:
            layout, table = matrix.find_layout(self._layouts["float4"], scales), FLOAT4
            levels = unpack(matrix.read("weight_packed", (torch.uint8,), matrix.outputs, matrix.inputs // 2), 4)
        else:
            layout = matrix.find_layout(self._layouts["words"], scales, packed.shape[-1])
            packed = matrix.read("weight_packed", (torch.int32,), matrix.outputs, packed.shape[-1])
            levels = _signed(packed, layout.bits)
        if matrix.has("weight_global_scale") or (table and layout.columns == _NVFP4_GROUP):
            scales = scales / matrix.read("weight_global_scale", FLOATS, 1)
        has_zeros = matrix.has("weight_zero_point") or self._needs_zeros
        return GroupedLinear(
            levels[:, : matrix.inputs],
            bits=layout.bits,
            group_size=layout.columns,
            scales=matrix.per_output(scales, layout),
            zeros=matrix.per_output(_zeros(matrix, layout, scales.shape), layout) if has_zeros else None,
            table=table,
            groups=matrix.read_groups("weight_g_idx", layout, self._needs_groups),
        )


def _zeros(matrix: StoredMatrix, layout: Layout, shape: torch.Size) -> torch.Tensor:
    """Those of packed weights are packed along the outputs, except in early versions."""
    if matrix.read("weight_zero_point", (torch.int32, torch.int8, *FLOAT8)).dtype != torch.int32:
        return matrix.read("weight_zero_point", (torch.int8, *FLOAT8), *shape)
    grid = ceil(matrix.outputs * layout.bits / 32), ceil(matrix.inputs / layout.columns)
    return _signed(matrix.read("weight_zero_point", (torch.int32,), *grid).T, layout.bits).T[: matrix.outputs]


def _signed(words: torch.Tensor, bits: int) -> torch.Tensor:
    return (unpack(words, bits) - 2 ** (bits - 1)).view(torch.int8)
