"""AWQ and GPTQ, which pack levels and zero points into 32-bit words and store each matrix transposed."""

from math import ceil
from typing import Any

import numpy as np
import torch

from engine.models.linear import FLOATS, GroupedLinear
from engine.models.quantized.scheme import Scheme, StoredMatrix, checked_layout, unpack
from engine.models.reader import Tensors

_WORDS = (torch.int32,)
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # of eight outputs in their word
_LAYOUT_SETTINGS = ("quant_method", "method", "bits", "group_size", "format", "checkpoint_format")
# Any other value would change what the levels or the inputs are. The last two are AutoRound's.
_FIXED_SETTINGS = {"pack_dtype": "int32", "data_type": "int", "act_bits": 16}
# How the levels were found, which modules have them, and which kernel another library would take.
_WITHOUT_EFFECT = (
    *("sym", "desc_act", "act_group_aware", "static_groups", "true_sequential", "damp_percent", "damp_auto_increment"),
    *("dataset", "tokenizer", "batch_size", "pad_token_id", "model_seqlen", "cache_block_outputs", "mse", "meta"),
    *("lm_head", "modules_to_not_convert", "modules_in_block_to_quantize", "block_name_to_quantize"),
    *("module_name_preceding_first_block", "model_name_or_path", "model_file_base_name"),
    *("use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16", "max_input_length", "backend"),
    *("do_fuse", "fuse_max_seq_len", "modules_to_fuse"),
    *("autoround_version", "provider", "iters", "lr", "minmax_lr", "nsamples", "seqlen", "amp", "low_gpu_mem_usage"),
    *("enable_minmax_tuning", "enable_quanted_input", "gradient_accumulate_steps", "scale_dtype"),
    *("enable_norm_bias_tuning", "train_bs", "quant_block_list", "to_quant_block_names", "pack_impl"),
    *("act_data_type", "act_dynamic", "act_group_size", "act_sym"),
)


class _Packed(Scheme):
    own_settings: tuple[str, ...]

    def __init__(self, tensors: Tensors, settings: dict[str, Any]) -> None:
        super().__init__(tensors, settings)
        self._refuse_others(settings, (*_LAYOUT_SETTINGS, *_FIXED_SETTINGS, *_WITHOUT_EFFECT, *self.own_settings))
        for name, value in _FIXED_SETTINGS.items():
            self._choice(settings, name, value)


class Awq(_Packed):
    scheme, own_settings = "AWQ", ("version", "zero_point")

    def __init__(self, tensors: Tensors, settings: dict[str, Any]) -> None:
        super().__init__(tensors, settings)
        for name in ("version", "format", "checkpoint_format"):
            self._choice(settings, name, "gemm")
        self._choice(settings, "zero_point", True)
        if settings.get("backend") == "llm-awq":  # which names a format too
            self._choice(settings, "backend", "autoawq")
        self._layout = checked_layout(self._choice(settings, "bits", 4), 1, settings.get("group_size", 128))

    def _read_matrix(self, matrix: StoredMatrix) -> GroupedLinear | None:
        if not matrix.has("qweight"):
            return None

        def levels(part: str, rows: int) -> torch.Tensor:
            words = matrix.read(part, _WORDS, rows, ceil(matrix.outputs / 8)).T.contiguous().numpy()
            nibbles = np.stack([(words >> 4 * place).astype(np.uint8) for place in _AWQ_PLACES], 1) & 15
            return torch.from_numpy(nibbles).flatten(0, 1)[: matrix.outputs]

        scales = matrix.read("scales", FLOATS).t().float()
        group_size = matrix.find_layout([self._layout], scales).columns
        zeros = levels("qzeros", ceil(matrix.inputs / group_size)).float()
        weight = levels("qweight", matrix.inputs)
        return GroupedLinear(weight, bits=4, group_size=group_size, scales=scales.view_as(zeros), zeros=zeros)


class Gptq(_Packed):
    scheme, own_settings = "GPTQ", ("dynamic",)

    def __init__(self, tensors: Tensors, settings: dict[str, Any]) -> None:
        super().__init__(tensors, settings)
        name = "checkpoint_format" if settings.get("checkpoint_format") else "format"
        self._lowers_zeros = self._choice(settings, name, "gptq", "gptq_v2") == "gptq"
        self._layouts = []
        overrides: list[Any] = [{}, *(settings.get("dynamic") or {}).values()]
        for override in overrides:
            self._refuse_others(override or {}, ("bits", "group_size", *_WITHOUT_EFFECT))
            own = settings | (override or {})
            self._layouts.append(checked_layout(self._choice(own, "bits", 4, 2, 3, 8), 1, own.get("group_size", 128)))
        self._needs_groups = bool(settings.get("desc_act")) and not settings.get("static_groups")

    def _read_matrix(self, matrix: StoredMatrix) -> GroupedLinear | None:
        if not matrix.has("qweight"):
            return None
        scales = matrix.read("scales", FLOATS).t().float()
        layout = matrix.find_layout(self._layouts, scales, len(matrix.read("qweight", _WORDS)))
        bits, groups = layout.bits, ceil(matrix.inputs / layout.columns)
        words = matrix.read("qweight", _WORDS, ceil(matrix.inputs * bits / 32), matrix.outputs)
        zeros = self._zeros(matrix.read("qzeros", _WORDS, groups, ceil(matrix.outputs * bits / 32)), bits)
        return GroupedLinear(
            unpack(words.T, bits)[:, : matrix.inputs],
            bits=bits,
            group_size=layout.columns,
            scales=scales.view(matrix.outputs, groups),
            zeros=zeros[:, : matrix.outputs].T.float(),
            groups=matrix.read_groups("g_idx", layout, self._needs_groups),
        )

    def _zeros(self, words: torch.Tensor, bits: int) -> torch.Tensor:
        """The first version stores each one less 1. Where they fill a word evenly, a 0 borrows from its neighbour."""
        if not self._lowers_zeros:
            return unpack(words, bits)
        if 32 % bits:
            return (unpack(words, bits) + 1) % 2**bits
        return unpack(words + (2**32 - 1) // (2**bits - 1), bits)
