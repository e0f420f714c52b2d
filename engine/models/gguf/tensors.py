"""A GGUF file's tensors under their Hugging Face names, with llama.cpp's changes to them undone."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import dequantize

from engine.errors import ModelLoadError
from engine.models.files import reading
from engine.models.gguf.blocks import GROUPED_TYPES, grouped_linear
from engine.models.gguf.header import Stored
from engine.models.linear import GroupedLinear

FLOAT_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_MLP = ("gate", "up", "down")
_LAYER = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _MLP},
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_QK_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_POST_NORMS = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA = _POST_NORMS | {"ffn_norm": "pre_feedforward_layernorm"}
_EXPERTS = {"ffn_gate_inp": "mlp.gate"} | {f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in _MLP}
# By model type, the names that differ from those of `_LAYER`. Stacked experts have a place for each one's number.
_OWN_NAMES = {
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA | _QK_NORMS,
    "gpt_oss": _EXPERTS
    | {
        "ffn_gate_inp": "mlp.router",
        "attn_sinks": "self_attn.sinks",
        "post_attention_norm": "post_attention_layernorm",
    },
    "mixtral": {"ffn_gate_inp": "block_sparse_moe.gate"}
    | {
        f"ffn_{part}_exps": f"block_sparse_moe.experts.{{}}.w{number}" for part, number in zip(_MLP, "132", strict=True)
    },
    "olmo2": _QK_NORMS | _POST_NORMS,
    "olmo3": _QK_NORMS | _POST_NORMS,
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "qwen2_moe": _EXPERTS
    | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}
    | {f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _MLP},
    "qwen3": _QK_NORMS,
    "qwen3_moe": _QK_NORMS | _EXPERTS,
}
# For these, llama.cpp rotates neighbouring pairs, where transformers rotates the two halves of a head.
_PAIRED = ("granite", "llama", "ministral3", "mistral", "mixtral", "smollm3")
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")


class GgufTensors:
    def __init__(self, stored: dict[str, Stored], settings: dict[str, Any], head_size: int) -> None:
        """`settings` are those of a `config.json`."""
        family = settings["model_type"]
        self._stored = {new: part for name, each in stored.items() for new, part in _renamed(name, each, settings)}
        self._paired_head = head_size if family in _PAIRED else 0
        self._norm_offset = 1 if family.startswith("gemma") else 0
        self.names = frozenset(self._stored)

    def read(self, name: str) -> torch.Tensor:
        """A quantized tensor comes as float32."""
        tensor = read_stored(name, self._stored[name], self._rows(name))
        return tensor.float() - self._norm_offset if self._norm_offset and name.endswith("norm.weight") else tensor

    def _rows(self, name: str) -> np.ndarray:
        rows = self._stored[name].rows()
        if not self._paired_head or name.split(".")[-2] not in ("q_proj", "k_proj"):
            return rows
        with reading(f"{name} as heads of size {self._paired_head}"):
            return rows.reshape(-1, self._paired_head // 2, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


class QuantizedGgufTensors(GgufTensors):
    @property
    def scheme(self) -> str:
        """The engine's description goes on with "weights kept as stored" or "weights widened"."""
        others = {each.type for each in self._stored.values()} - FLOAT_TYPES.keys() - GROUPED_TYPES
        names = ", ".join(sorted(kind.name for kind in others))
        return f"{names} weights widened and other GGUF" if others else "GGUF"

    def read_quantized(self, name: str, outputs: int, inputs: int) -> GroupedLinear | None:
        stored = self._stored.get(name := f"{name}.weight")
        if stored is None or stored.type not in GROUPED_TYPES:
            return None
        if stored.shape != (outputs, inputs):
            raise ModelLoadError(f"{name} has shape {stored.shape}, but the settings imply {(outputs, inputs)}")
        return grouped_linear(self._rows(name), stored.type)


def read_stored(name: str, stored: Stored, rows: np.ndarray) -> torch.Tensor:
    with reading(f"{name}, which is stored as {stored.type.name}"):
        if stored.type in FLOAT_TYPES:
            return torch.from_numpy(rows).view(FLOAT_TYPES[stored.type]).view(stored.shape)
        return torch.from_numpy(dequantize(rows.reshape(*stored.shape[:-1], -1), stored.type))


def _renamed(name: str, stored: Stored, settings: dict[str, Any]) -> Iterator[tuple[str, Stored]]:
    layer, part, kind = match.groups() if (match := _NAME.fullmatch(name)) else (None, None, None)
    names = _OUTER if layer is None else _LAYER | _OWN_NAMES.get(settings["model_type"], {})
    if part not in names or int(layer or 0) >= settings["num_hidden_layers"] or ("norm" in part and kind == "bias"):
        raise ModelLoadError(f"{stored.file} has the tensor {name}, which a {settings['model_type']} model has not")
    module = names[part] if layer is None else f"model.layers.{layer}.{names[part]}"
    if "{}" in module:
        count = settings.get("num_local_experts") or settings["num_experts"]
        if stored.shape[0] != count or len(stored.shape) != (3 if kind == "weight" else 2):
            raise ModelLoadError(f"{name} has shape {stored.shape}, but the settings state {count} experts")
        yield from ((f"{module.format(index)}.{kind}", each) for index, each in enumerate(stored.unstacked()))
    elif part == "ffn_gate_inp_shexp":  # saved as a vector
        yield f"{module}.{kind}", stored._replace(shape=(1, stored.shape[-1]))
    else:
        yield module if part == "attn_sinks" else f"{module}.{kind}", stored
