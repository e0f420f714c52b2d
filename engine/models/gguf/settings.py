"""Turns a GGUF file's settings into those of a `config.json`. One that is not understood is refused."""

import math
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from engine.errors import ModelLoadError
from engine.models.gguf.header import Stored
from engine.models.gguf.tensors import FLOAT_TYPES, read_stored

Config = dict[str, Any]
_REQUIRED: Any = object()
# Any file may state these at the value that changes nothing.
_NEUTRAL = {
    **dict.fromkeys(["expert_count", "expert_used_count", "expert_group_count", "expert_group_used_count"], 0),
    **dict.fromkeys(["attention.sliding_window", "pooling_type", "expert_shared_feed_forward_length"], 0),
    **dict.fromkeys(["attention.causal", "rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"], 1),
}
_WITHOUT_EFFECT = ("vocab_size", "attention.layer_norm_epsilon", "rope.scaling.finetuned")
_YARN = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_log_multiplier": "mscale_all_dim",
}
_ORIGINAL = "original_max_position_embeddings"


class _Settings:
    """Those of the file's architecture. Each is removed as it is read, so that what remains is unknown."""

    def __init__(self, path: Path, metadata: dict[str, Any], tensors: dict[str, Stored]) -> None:
        self.path, self.tensors, self.prefix = path, tensors, f"{metadata['general.architecture']}."
        self.left = {
            key.removeprefix(self.prefix): each for key, each in metadata.items() if key.startswith(self.prefix)
        }
        self.layers = self.size("block_count")
        if self.layers > len(tensors):
            raise ModelLoadError(f"{path} states {self.layers} layers, but has only {len(tensors)} tensors")
        self.hidden, self.heads = self.size("embedding_length"), self.size("attention.head_count")
        self.head_size = self.size("attention.key_length", self.hidden // self.heads)

    def refusal(self, key: str, value: Any) -> ModelLoadError:
        return ModelLoadError(f"{self.path} sets {self.prefix}{key} to {reprlib.repr(value)}, which is not supported")

    def number(self, key: str, default: Any = _REQUIRED, types: tuple[type, ...] = (int, float)) -> Any:
        """Above 0. GGUF writes 0 for one that is not set."""
        value = self.left.pop(key, 0)
        if isinstance(value, list) and len(set(value)) == 1:  # the same for each layer
            value = value[0]
        if value == 0 and default is _REQUIRED:
            raise ModelLoadError(f"{self.path} lacks the setting {self.prefix}{key}")
        if value != 0 and not (type(value) in types and 0 < value < math.inf):
            raise self.refusal(key, value)
        return value or default

    def size(self, key: str, default: Any = _REQUIRED) -> Any:
        return self.number(key, default, (int,))

    def require(self, key: str, only: Any) -> None:
        if (value := self.left.pop(key, only)) != only:
            raise self.refusal(key, value)

    def pattern(self, key: str, period: int) -> list[bool]:
        """For each layer. A period means all but the last layer of each."""
        if not isinstance(self.left.get(key), list):
            period = self.size(key, period)
            return [(layer + 1) % period > 0 for layer in range(self.layers)]
        if len(flags := self.left.pop(key)) != self.layers:
            raise self.refusal(key, flags)
        return list(map(bool, flags))

    def factors(self, name: str) -> list[float] | None:
        """What each of RoPE's frequencies is divided by."""
        if (stored := self.tensors.pop(f"{name}.weight", None)) is None:
            return None
        return read_stored(name, stored, stored.rows()).flatten().tolist()


def convert(path: Path, metadata: dict[str, Any], tensors: dict[str, Stored]) -> tuple[Config, int]:
    """Also returns the size of a head. It takes the tensors that hold RoPE's settings out of `tensors`."""
    if (kind := metadata.get("general.type", "model")) != "model":
        raise ModelLoadError(f"{path} is a GGUF {kind}, and not a model")
    if (architecture := str(metadata.get("general.architecture"))) not in _FAMILIES:
        raise ModelLoadError(f"{path} has the architecture {architecture!r}; GGUF is read for {', '.join(_FAMILIES)}")
    if (embedding := tensors.get("token_embd.weight")) is None:
        raise ModelLoadError(f"{path} lacks the tensor token_embd.weight")
    settings = _Settings(path, metadata, tensors)
    config = {
        "vocab_size": embedding.shape[0],
        "hidden_size": settings.hidden,
        "head_dim": settings.head_size,
        "intermediate_size": settings.size("feed_forward_length"),
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": settings.size("attention.head_count_kv", settings.heads),
        "max_position_embeddings": settings.size("context_length"),
        "rms_norm_eps": float(settings.number("attention.layer_norm_rms_epsilon")),
        "tie_word_embeddings": "output.weight" not in tensors,
        "dtype": str(FLOAT_TYPES.get(embedding.type, torch.bfloat16)).removeprefix("torch."),
        "pad_token_id": None,
    }
    config |= {"hidden_activation": "gelu_pytorch_tanh"} if "gemma" in architecture else {"hidden_act": "silu"}
    config |= {"attention_bias": True} if "blk.0.attn_output.bias" in tensors else {}
    config |= {"mlp_bias": True} if "blk.0.ffn_up.bias" in tensors else {}
    config["rope_parameters"] = _rope(settings, config["max_position_embeddings"])
    model_type, class_name, own = _FAMILIES[architecture](settings, config)
    for key in ("attention.value_length", "rope.dimension_count"):
        settings.require(key, settings.head_size)
    for key, value in settings.left.items():
        if key not in _WITHOUT_EFFECT and _NEUTRAL.get(key) != value:
            raise settings.refusal(key, value)
    return config | own | {"model_type": model_type, "architectures": [f"{class_name}ForCausalLM"]}, settings.head_size


def _rope(settings: _Settings, length: int) -> Config:
    theta, kind = float(settings.number("rope.freq_base", 10000)), settings.left.pop("rope.scaling.type", "linear")
    factor = float(settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1)))
    original = settings.size("rope.scaling.original_context_length", length)
    fixed, short, long = map(settings.factors, ("rope_freqs", "rope_factors_short", "rope_factors_long"))
    is_scaled = factor != 1 and kind != "none"
    if kind not in ("none", "linear", "yarn", "longrope") or (is_scaled and (fixed or long or kind == "longrope")):
        raise settings.refusal("rope.scaling.type", kind)
    size = settings.left.get("rope.dimension_count", settings.head_size)
    if bool(short) != bool(long) or any(each and 2 * len(each) != size for each in (fixed, short, long)):
        raise ModelLoadError(f"the RoPE factors in {settings.path} do not fit heads that rotate {size} numbers")
    rope: Config = {"rope_type": "default"}
    if long:
        rope = _long_rope(short, long, original, length, settings.number("rope.scaling.attn_factor", 1))
    elif fixed:
        rope = _llama3(fixed, theta) or _long_rope(fixed, fixed, length, length, 1)
    elif is_scaled and kind == "linear":
        rope = {"rope_type": "linear", "factor": factor}
    elif is_scaled:
        rope = {"rope_type": "yarn", "factor": factor, _ORIGINAL: original}
        rope |= {name: value for key, name in _YARN.items() if (value := settings.number(f"rope.scaling.{key}", None))}
        if (scale := settings.number("rope.scaling.attn_factor", 1)) != 1:  # where OLMo 3's files have it
            rope["attention_factor"] = scale
        rope |= {"mscale": 1.0} if "mscale_all_dim" in rope else {}
        # Older files do not state it.
        rope["truncate"] = bool(settings.left.pop("rope.scaling.yarn_truncate", settings.prefix != "gpt-oss."))
    return rope | {"rope_theta": theta}


def _long_rope(short: list[float] | None, long: list[float], original: int, length: int, scale: float) -> Config:
    factors = {"short_factor": short, "long_factor": long, "factor": length / original}
    return {"rope_type": "longrope", _ORIGINAL: original, "attention_factor": float(scale), **factors}


def _llama3(factors: list[float], theta: float) -> Config | None:
    """The settings of Llama 3.1 and later, if they give these factors."""
    frequencies = theta ** -(torch.arange(len(factors)) / len(factors))
    kept, factor = ((8192 * frequencies / math.tau - 1) / 3).clamp(0, 1), max(factors)
    if not torch.allclose(1 / torch.tensor(factors), (1 - kept) / factor + kept, rtol=1e-5, atol=1e-6):
        return None
    return {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL: 8192}


_Family = tuple[str, str, Config]  # the model type, the start of its class's name, and its own settings


def _experts(settings: _Settings, count_name: str) -> Config:
    count, used = settings.size("expert_count"), settings.size("expert_used_count")
    if used > count:
        raise settings.refusal("expert_used_count", used)
    return {count_name: count, "num_experts_per_tok": used}


def _windows(settings: _Settings, period: int) -> Config:
    window = settings.size("attention.sliding_window", None)
    slides = settings.pattern("attention.sliding_window_pattern", period)
    kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
    return {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def _rope_by_layer(settings: _Settings, config: Config, sliding_theta: float) -> Config:
    sliding = {"rope_type": "default", "rope_theta": float(settings.number("rope.freq_base_swa", sliding_theta))}
    return {"rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": sliding}}


def _llama(settings: _Settings, config: Config) -> _Family:
    window = {"sliding_window": settings.size("attention.sliding_window", None)}
    if settings.left.get("expert_count"):
        return "mixtral", "Mixtral", window | _experts(settings, "num_local_experts")
    return ("mistral", "Mistral", window) if window["sliding_window"] else ("llama", "Llama", {})


def _mistral3(settings: _Settings, config: Config) -> _Family:
    if not (rate := settings.number("attention.temperature_scale", None)):
        return "mistral", "Mistral", {"sliding_window": None}
    if _ORIGINAL not in (rope := config["rope_parameters"]):
        raise settings.refusal("attention.temperature_scale", rate)
    return (
        "ministral3",
        "Ministral3",
        {"sliding_window": None, "rope_parameters": rope | {"llama_4_scaling_beta": rate}},
    )


def _qwen_experts(settings: _Settings, config: Config) -> _Family:
    own = _experts(settings, "num_experts") | {"moe_intermediate_size": settings.size("expert_feed_forward_length")}
    if settings.prefix == "qwen3moe.":
        return "qwen3_moe", "Qwen3Moe", own | {"norm_topk_prob": True}
    shared = settings.size("expert_shared_feed_forward_length", config["intermediate_size"])
    return "qwen2_moe", "Qwen2Moe", own | {"norm_topk_prob": False, "shared_expert_intermediate_size": shared}


def _smollm3(settings: _Settings, config: Config) -> _Family:
    return "smollm3", "SmolLM3", {"no_rope_layers": list(map(int, settings.pattern("attention.rope_pattern", 4)))}


def _gemma(settings: _Settings, config: Config) -> _Family:
    is_gemma2 = settings.prefix == "gemma2."
    # The files lack this setting. It is the head size in all but the 27B models, which llama.cpp also tells by depth.
    is_27b = settings.layers == (46 if is_gemma2 else 62)
    own = {
        "query_pre_attn_scalar": settings.hidden // settings.heads if is_27b else settings.head_size,
        "final_logit_softcapping": settings.number("final_logit_softcapping", 30.0 if is_gemma2 else None),
    }
    if not is_gemma2:
        return "gemma3_text", "Gemma3", own | _windows(settings, 6) | _rope_by_layer(settings, config, 10000)
    settings.left.setdefault("attention.sliding_window", 4096)
    own["attn_logit_softcapping"] = settings.number("attn_logit_softcapping", 50.0)
    return "gemma2", "Gemma2", own | _windows(settings, 2)


def _phi3(settings: _Settings, config: Config) -> _Family:
    rope, rotated = config["rope_parameters"], settings.size("rope.dimension_count", settings.head_size)
    if rope["rope_type"] not in ("default", "longrope"):
        raise settings.refusal("rope.scaling.type", rope["rope_type"])
    if rotated > settings.head_size:
        raise settings.refusal("rope.dimension_count", rotated)
    own = {
        "sliding_window": settings.size("attention.sliding_window", None),
        "rope_parameters": rope | {"partial_rotary_factor": rotated / settings.head_size},
        _ORIGINAL: rope.get(_ORIGINAL, config["max_position_embeddings"]),
    }
    return "phi3", "Phi3", own


def _granite(settings: _Settings, config: Config) -> _Family:
    settings.require("rope.scaling.finetuned", True)  # here it says whether there is RoPE at all
    own = {
        "attention_multiplier": settings.number("attention.scale", settings.head_size**-0.5),
        "embedding_multiplier": settings.number("embedding_scale", 1.0),
        "residual_multiplier": settings.number("residual_scale", 1.0),
        "logits_scaling": settings.number("logit_scale", 1.0),
    }
    return "granite", "Granite", own


def _olmo(settings: _Settings, config: Config) -> _Family:
    if "sliding_window" not in (windows := _windows(settings, 4)):
        return "olmo2", "Olmo2", {}
    return "olmo3", "Olmo3", windows | _rope_by_layer(settings, config, config["rope_parameters"]["rope_theta"])


def _gpt_oss(settings: _Settings, config: Config) -> _Family:
    size = {"intermediate_size": settings.size("expert_feed_forward_length")}
    return "gpt_oss", "GptOss", size | _experts(settings, "num_local_experts") | _windows(settings, 2)


_FAMILIES: dict[str, Callable[[_Settings, Config], _Family]] = {
    "gemma2": _gemma,
    "gemma3": _gemma,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmo2": _olmo,
    "phi3": _phi3,
    "qwen2": lambda *_: ("qwen2", "Qwen2", {}),
    "qwen2moe": _qwen_experts,
    "qwen3": lambda *_: ("qwen3", "Qwen3", {}),
    "qwen3moe": _qwen_experts,
    "smollm3": _smollm3,
}
