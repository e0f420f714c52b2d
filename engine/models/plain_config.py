"""Reads a common `config.json` to the values that transformers would, which takes seconds to import.

A file with any setting that is not listed here is left to transformers, and so is a faulty one.
"""

from types import SimpleNamespace
from typing import Any

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
)
_REQUIRED: dict[str, Any] = dict.fromkeys(_SIZES, int) | {
    "model_type": str,
    "hidden_act": str,
    "rms_norm_eps": float,
}
_OPTIONAL: dict[str, Any] = {
    "architectures": list | None,
    "eos_token_id": int | list | None,
    "head_dim": int,
    "layer_types": list | None,
    "no_rope_layers": list,
    "quantization_config": dict | None,
    "rope_parameters": dict | None,
    "rope_scaling": dict | None,
    "rope_theta": int | float,
    "sliding_window": int | None,
    "tie_word_embeddings": bool,
    "use_sliding_window": bool,
}
# Our decoder reads none of these. It finds the biases among the tensors.
_UNUSED = {
    *("_name_or_path", "transformers_version", "transformers.js_config", "is_llama_config", "rope_interleaved"),
    *("attention_bias", "mlp_bias", "dtype", "torch_dtype", "bos_token_id", "pad_token_id", "use_cache"),
    *("attention_dropout", "initializer_range", "pretraining_tp", "max_window_layers", "no_rope_layer_interval"),
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"eos_token_id": 2},
    "mistral": {"eos_token_id": 2, "sliding_window": 4096},
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "smollm3": {"eos_token_id": 128001, "tie_word_embeddings": True, "rope_theta": 2e6},
}
_COMMON = {"architectures": None, "is_encoder_decoder": False, "tie_word_embeddings": False, "rope_theta": 1e4}
_ROPE_NUMBERS = {
    "default": {"rope_theta"},
    "llama3": {"rope_theta", "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


def plain_config(settings: dict[str, Any]) -> SimpleNamespace | None:
    """Has the attributes that the engine reads of a model that our decoder runs."""
    types = _REQUIRED | _OPTIONAL
    stated = {name: value for name, value in settings.items() if name not in _UNUSED}
    if not _REQUIRED.keys() <= stated.keys() <= types.keys():
        return None
    if not all(isinstance(value, types[name]) for name, value in stated.items()):
        return None
    family, classes = stated["model_type"], stated.get("architectures") or ()
    if family not in _DEFAULTS or not all(isinstance(name, str) for name in classes):
        return None
    config = SimpleNamespace(**_COMMON | _DEFAULTS[family] | stated)
    rope = {"rope_type": "default", "rope_theta": config.rope_theta}
    config.rope_parameters = rope | (stated.get("rope_scaling") or stated.get("rope_parameters") or {})
    if family in ("qwen2", "qwen3", "smollm3"):
        config.sliding_window = None
    return config if _has_plain_layers(stated) and _has_plain_rope(config.rope_parameters) else None


def _has_plain_layers(stated: dict[str, Any]) -> bool:
    family, count = stated["model_type"], stated["num_hidden_layers"]
    if any(stated[name] < 1 for name in _SIZES) or stated["hidden_size"] % stated["num_attention_heads"]:
        return False
    if family == "smollm3" and [each in (0, 1) for each in stated.get("no_rope_layers", ())] != [True] * count:
        return False
    if family == "mistral" and "layer_types" in stated:  # transformers makes it a Ministral
        return False
    return not stated.get("use_sliding_window") and stated.get("layer_types") in (None, ["full_attention"] * count)


def _has_plain_rope(rope: dict[str, Any]) -> bool:
    numbers = {name for name, value in rope.items() if isinstance(value, int | float) and value > 0}
    return rope.keys() - {"rope_type"} == numbers == _ROPE_NUMBERS.get(str(rope["rope_type"]))
