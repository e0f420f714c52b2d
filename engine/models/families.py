"""Describes each family of models that our decoder runs, from its transformers configuration."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from engine.errors import ModelLoadError
from engine.models.architecture import (
    SILU,
    TANH_GELU,
    Activation,
    Architecture,
    Attention,
    DenseMlp,
    Experts,
    Layer,
    LengthScaling,
    QkNorm,
    Rope,
)


class Family(NamedTuple):
    windows: str = "none"  # which layers `sliding_window` applies to: "none", "all", or "typed" by `layer_types`
    qk_norm: QkNorm = QkNorm.NONE
    pre_norm: bool = True
    post_norm: bool = False
    norm_offset: float = 0  # added to each stored norm


FAMILIES = {
    "llama": Family(),
    "granite": Family(),
    "granitemoe": Family(),
    "mistral": Family("all"),
    "ministral": Family("typed"),
    "ministral3": Family("all"),
    "mixtral": Family("all"),
    "phi3": Family("all"),
    "smollm3": Family("typed"),
    "gpt_oss": Family("typed"),
    "qwen2": Family("typed"),
    "qwen2_moe": Family("typed"),
    "qwen3": Family("typed", QkNorm.HEAD),
    "qwen3_moe": Family("all", QkNorm.HEAD),
    "gemma2": Family("typed", post_norm=True, norm_offset=1),
    "gemma3_text": Family("typed", QkNorm.HEAD, post_norm=True, norm_offset=1),
    "olmo2": Family("none", QkNorm.PROJECTION, pre_norm=False, post_norm=True),
    "olmo3": Family("typed", QkNorm.PROJECTION, pre_norm=False, post_norm=True),
}
# Given no image, these compute what their text model does.
MULTIMODAL = ("gemma3", "llava", "mistral3")
# "dynamic" scaling starts only past max_position_embeddings, where the checkpoint has already replaced it.
ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "longrope", "yarn")
ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": TANH_GELU, "gelu_new": TANH_GELU}
_GEMMAS, _GRANITES = ("gemma2", "gemma3_text"), ("granite", "granitemoe")
_LARGEST_WINDOW = 2**30  # the kernels count in 32 bits, and no sequence is this long


def unsupported_feature(config: Any) -> str | None:
    """`config` is the whole model's."""
    is_multimodal = config.model_type in MULTIMODAL
    text = config.text_config if is_multimodal else config
    if (family := text.model_type) not in FAMILIES:
        return f"the model type {family!r}"
    layer_types = set(getattr(text, "layer_types", None) or ())
    if not layer_types <= {"full_attention", "sliding_attention"}:
        return "an unknown layer type"
    ropes = [text.rope_parameters[kind] for kind in sorted(layer_types & text.rope_parameters.keys())]
    ropes = ropes or [text.rope_parameters]
    heads, kv_heads = (_positive(text, name) for name in ("num_attention_heads", "num_key_value_heads"))
    features = {
        f"the activation {_activation_name(text)!r}": _activation_name(text) not in ACTIVATIONS,
        **{f"the RoPE type {rope.get('rope_type')!r}": rope.get("rope_type") not in ROPE_TYPES for rope in ropes},
        "partial RoPE in this family": family != "phi3" and any(r.get("partial_rotary_factor", 1) != 1 for r in ropes),
        "a head count that is no multiple of the KV heads": heads % kv_heads > 0,
        "bidirectional attention": getattr(text, "use_bidirectional_attention", False),
        "settings for single layers": getattr(text, "is_heterogeneous", False),
        "an attention_multiplier that is not positive": family in _GRANITES and (text.attention_multiplier or 0) <= 0,
        # transformers skips these two caps and other engines apply them. No released model has either.
        "attn_logit_softcapping in Gemma 3": family == "gemma3_text" and text.attn_logit_softcapping,
        "final_logit_softcapping in a multimodal model": is_multimodal and _logit_soft_cap(text),
    }
    return next((feature for feature, present in features.items() if present), None)


def describe(config: Any, max_seq_len: int | None = None) -> Architecture:
    """`config` is the text model's. With LongRoPE, `max_seq_len` decides between the two sets of frequencies."""
    family = FAMILIES[name := config.model_type]
    hidden_size, head_dim = _positive(config, "hidden_size"), getattr(config, "head_dim", None)
    head_size = _positive(config, "head_dim") if head_dim else hidden_size // config.num_attention_heads
    kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
    ropes = {kind: _rope(config, kind, head_size, max_seq_len) for kind in set(kinds)}
    common, rotated = _common_attention(config, head_size), config.no_rope_layers if name == "smollm3" else None

    def layer(index: int) -> Layer:
        slides = family.windows == "all" or (family.windows == "typed" and kinds[index] == "sliding_attention")
        window = min(_positive(config, "sliding_window"), _LARGEST_WINDOW) if slides and config.sliding_window else 0
        rope = ropes[kinds[index]] if not rotated or rotated[index] else None
        return Layer(replace(common, window=window, rope=rope), _mlp(config, index))

    shape = Architecture(
        vocab_size=config.vocab_size,
        hidden_size=hidden_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=head_size,
        norm_epsilon=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        activation=ACTIVATIONS[_activation_name(config)],
        pre_norm=family.pre_norm,
        post_norm=family.post_norm,
        logit_soft_cap=_logit_soft_cap(config),
    )
    if name in _GEMMAS:
        return replace(shape, embedding_scale=hidden_size**0.5)
    if name in _GRANITES:
        embedding, residual = (_positive(config, f"{part}_multiplier") for part in ("embedding", "residual"))
        return replace(shape, embedding_scale=embedding, residual_scale=residual)
    if name == "gpt_oss":
        limit = _positive(config, "swiglu_limit")
        return replace(shape, activation=Activation(slope=config.swiglu_alpha, limit=limit, up_offset=1))
    return shape


def logit_scale(config: Any) -> float:
    """It costs nothing as a factor of the final norm, so it is no part of the description."""
    return 1 / _positive(config, "logits_scaling") if config.model_type in _GRANITES else 1


def _positive(settings: Any, name: str, most: float = math.inf) -> Any:
    """transformers checks only a setting's type."""
    value = settings[name] if isinstance(settings, dict) else getattr(settings, name)
    if not isinstance(value, int | float) or not 0 < value <= most:
        bound = f" and at most {most}" if most < math.inf else ""
        raise ModelLoadError(f"{name} in the model's configuration must be above 0{bound}; got {value!r}")
    return value


def _activation_name(config: Any) -> str:
    return config.hidden_activation if config.model_type in _GEMMAS else config.hidden_act


def _logit_soft_cap(config: Any) -> float:
    return (config.final_logit_softcapping or 0) if config.model_type in _GEMMAS else 0


def _common_attention(config: Any, head_size: int) -> Attention:
    name, rope = config.model_type, config.rope_parameters
    plain = Attention(window=0, rope=None, qk_norm=FAMILIES[name].qk_norm, scale=head_size**-0.5)
    if name in _GEMMAS:
        scale = _positive(config, "query_pre_attn_scalar") ** -0.5
        return replace(plain, scale=scale, soft_cap=config.attn_logit_softcapping or 0)
    if name in _GRANITES:
        return replace(plain, scale=config.attention_multiplier)
    if name == "ministral3" and (rate := rope.get("llama_4_scaling_beta")):
        return replace(plain, length_scaling=LengthScaling(rate, rope["original_max_position_embeddings"]))
    return replace(plain, sinks=name == "gpt_oss")


def _mlp(config: Any, index: int) -> DenseMlp | Experts:
    name = config.model_type
    if name in ("granitemoe", "mixtral", "gpt_oss"):
        count = _positive(config, "num_local_experts")
        return Experts(config.intermediate_size, count, _positive(config, "num_experts_per_tok", count))
    may_be_sparse = (
        name in ("qwen2_moe", "qwen3_moe") and config.num_experts > 0 and index not in config.mlp_only_layers
    )
    if not may_be_sparse or (index + 1) % (config.decoder_sparse_step or 1):
        return DenseMlp(config.intermediate_size)
    return Experts(
        config.moe_intermediate_size,
        config.num_experts,
        _positive(config, "num_experts_per_tok", config.num_experts),
        normalized=bool(config.norm_topk_prob),
        shared_size=config.shared_expert_intermediate_size if name == "qwen2_moe" else 0,
    )


def _rope(config: Any, layer_type: str | None, head_size: int, max_seq_len: int | None) -> Rope:
    layer_type = layer_type if layer_type in config.rope_parameters else None
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    theta, kind = _positive(rope, "rope_theta"), rope["rope_type"]
    for name in ("factor", "original_max_position_embeddings"):
        if kind != "default" and rope.get(name) is not None:
            _positive(rope, name)
    if kind not in ("default", "llama3"):
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # seconds to import

        length = max_seq_len if kind == "longrope" else None
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer_type)
        return Rope(tuple(frequencies.tolist()), scale)
    size = int(head_size * rope.get("partial_rotary_factor", 1))
    frequencies = 1.0 / theta ** (torch.arange(0, size, 2).float() / size)
    if kind == "llama3":
        # A frequency that turns often within the original length is kept, and one that turns seldom is slowed.
        turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / rope["factor"] + kept * frequencies
    return Rope(tuple(frequencies.tolist()), 1.0)
