"""Megatron's settings name no model family. This finds the transformers family that computes the same function."""

import math
from typing import Any

from engine.models.megatron.settings import Settings, StoredSettings

# For each family, simplest first: the features that it always has, and those that it can have.
_FAMILIES = {
    name: (set(always.split()), set(optional.split()))
    for name, always, optional in (
        ("mistral", "rms glu rope window", "groups head_size"),
        ("qwen2", "rms glu rope qkv_bias", "groups head_size window some_windows"),
        ("llama", "rms glu rope", "groups head_size qkv_bias bias"),
        ("qwen3", "rms glu rope qk_norm", "groups head_size qkv_bias window some_windows"),
        ("smollm3", "rms glu rope", "groups head_size qkv_bias bias window some_windows some_rope"),
        ("mixtral", "rms glu rope experts", "groups head_size window"),
        ("qwen3_moe", "rms glu rope experts qk_norm", "groups head_size qkv_bias window dense_layers pre_softmax"),
        ("qwen2_moe", "rms glu rope experts", "groups head_size qkv_bias dense_layers pre_softmax shared_expert"),
        ("nemotron", "rope", "groups head_size qkv_bias bias partial_rope"),
        ("gpt2", "", "qkv_bias bias"),
    )
}
_TANH_GELU = "gelu_pytorch_tanh"
_ACTIVATIONS = {"fast_gelu": _TANH_GELU, "openai_gelu": _TANH_GELU, "squared_relu": "relu2"}


def choose_family(stored: StoredSettings, settings: Settings, tokenizer: Any) -> str:
    features = _features(settings)
    present = {feature for feature, (is_on, _) in features.items() if is_on}
    mismatches = {
        name: (always - present) | (present - always - optional) for name, (always, optional) in _FAMILIES.items()
    }
    if tokenizer is not None and not type(tokenizer).__name__.startswith("Qwen2"):
        del mismatches["qwen2"]  # transformers would load an export's tokenizer as Qwen's, whatever it is
    family = min(mismatches, key=lambda name: len(mismatches[name]))
    if mismatches[family]:
        names = sorted({features[feature][1] for feature in mismatches[family]})
        if present & {"rms", "glu"} in ({"rms"}, {"glu"}):  # either one could be the mistake
            names = sorted({*names, "normalization", "gated_linear_unit"})
        stated = " and ".join(f"{name}={getattr(settings, name)!r}" for name in names)
        raise stored.refusal(f"{stated} in a model that is otherwise like {family}")
    return family


def _features(settings: Settings) -> dict[str, tuple[bool, str]]:
    """Whether the model has each feature, and the setting that decides it."""
    windows, experts, scale = settings.windowed_layers(), settings.expert_layers(), settings.softmax_scale
    has_rope = settings.position_embedding_type != "learned_absolute"
    scalings = [settings.rope_scaling, settings.position_embedding_type == "yarn"]
    return {
        "rms": (settings.normalization == "RMSNorm", "normalization"),
        "glu": (settings.gated_linear_unit, "gated_linear_unit"),
        "groups": (settings.num_query_groups != settings.num_attention_heads, "num_query_groups"),
        "head_size": (settings.kv_channels * settings.num_attention_heads != settings.hidden_size, "kv_channels"),
        "bias": (settings.add_bias_linear, "add_bias_linear"),
        "qkv_bias": (settings.add_qkv_bias, "add_qkv_bias"),
        "qk_norm": (settings.qk_layernorm, "qk_layernorm"),
        "window": (any(windows), "window_size"),
        "some_windows": (any(windows) and not all(windows), "window_attn_skip_freq"),
        "rope": (has_rope, "position_embedding_type"),
        "some_rope": (has_rope and not all(settings.rotated_layers()), "no_rope_freq"),
        "partial_rope": (has_rope and settings.rotary_percent < 1, "rotary_percent"),
        "experts": (any(experts), "num_moe_experts"),
        "dense_layers": (any(experts) and not all(experts), "moe_layer_freq"),
        "pre_softmax": (any(experts) and settings.moe_router_pre_softmax, "moe_router_pre_softmax"),
        "shared_expert": (
            any(experts) and settings.moe_shared_expert_intermediate_size > 0,
            "moe_shared_expert_intermediate_size",
        ),
        # No family has these.
        "attention_scale": (
            scale is not None and not math.isclose(scale**2 * settings.kv_channels, 1),
            "softmax_scale",
        ),
        "lookahead": (settings.window_size is not None and settings.window_size[1] > 0, "window_size"),
        "stray_yarn": (not scalings[1] and settings.yarn_rotary_scaling_factor != 1, "yarn_rotary_scaling_factor"),
        "two_scalings": (any(scalings) and settings.seq_len_interpolation_factor != 1, "seq_len_interpolation_factor"),
    }


def build_config(family: str, settings: Settings, **stated: Any) -> Any:
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    kind = transformers.CONFIG_MAPPING[family]
    # Each family has its own names for these, and takes the ones that it declares.
    options = {name: value for name, value in _options(family, settings).items() if name in kind.__dataclass_fields__}
    if family != "gpt2":
        options["head_dim"] = settings.kv_channels
    if family == "nemotron":
        options["partial_rotary_factor"] = settings.rotary_percent
    return kind(architectures=[MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]], **options, **stated)


def _options(family: str, settings: Settings) -> dict[str, Any]:
    windows = settings.windowed_layers()
    positions = max(settings.seq_length, settings.max_position_embeddings)
    activation = _ACTIVATIONS.get(settings.activation_func, settings.activation_func)
    if activation == "gelu" and (settings.bias_activation_fusion or settings.use_te_activation_func):
        activation = _TANH_GELU  # those kernels approximate
    aliases: dict[str, Any] = {
        "num_hidden_layers n_layer": settings.num_layers,
        "hidden_size n_embd": settings.hidden_size,
        "intermediate_size n_inner": settings.moe_ffn_hidden_size if family == "mixtral" else settings.ffn_hidden_size,
        "num_attention_heads n_head": settings.num_attention_heads,
        "num_key_value_heads": settings.num_query_groups,
        "max_position_embeddings n_positions": positions,
        "tie_word_embeddings": settings.share_embeddings_and_output_weights,
        "rms_norm_eps norm_eps layer_norm_epsilon": settings.layernorm_epsilon,
        "hidden_act activation_function": activation,
        "attention_bias qkv_bias": settings.add_bias_linear or settings.add_qkv_bias,
        "mlp_bias": settings.add_bias_linear,
        "rope_parameters": {"rope_theta": settings.rotary_base, **_rope_scaling(settings)},
        "no_rope_layers": list(map(int, settings.rotated_layers())),
        "use_sliding_window": any(windows),
        # Megatron counts the tokens before the current one.
        "sliding_window": settings.window_size[0] + 1 if settings.window_size and any(windows) else None,
        "layer_types": ["sliding_attention" if windowed else "full_attention" for windowed in windows],
        "num_experts num_local_experts": settings.num_moe_experts,
        "num_experts_per_tok": settings.moe_router_topk,
        "moe_intermediate_size": settings.moe_ffn_hidden_size,
        "norm_topk_prob": not settings.moe_router_pre_softmax,
        "mlp_only_layers": [layer for layer, has_experts in enumerate(settings.expert_layers()) if not has_experts],
        # Qwen2-MoE cannot do without a shared expert, so a model that has none gets a small one of zeros.
        "shared_expert_intermediate_size": settings.moe_shared_expert_intermediate_size or 16,
    }
    return {name: value for names, value in aliases.items() for name in names.split()}


def _rope_scaling(settings: Settings) -> dict[str, Any]:
    if settings.position_embedding_type == "yarn":
        factor = settings.yarn_rotary_scaling_factor
        scale = {}
        if settings.yarn_mscale is not None and settings.yarn_mscale_all_dim is not None:
            # transformers has the same formula, but takes a zero for "not set".
            gain = 0.1 * math.log(max(factor, 1))
            scale["attention_factor"] = (1 + gain * settings.yarn_mscale) / (1 + gain * settings.yarn_mscale_all_dim)
        return {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": settings.yarn_original_max_position_embeddings,
            "beta_fast": settings.yarn_beta_fast,
            "beta_slow": settings.yarn_beta_slow,
            "truncate": settings.yarn_correction_range_round_to_int,
            **scale,
        }
    if settings.rope_scaling:
        return {
            "rope_type": "llama3",
            "factor": settings.rope_scaling_factor,
            "low_freq_factor": settings.low_freq_factor,
            "high_freq_factor": settings.high_freq_factor,
            "original_max_position_embeddings": settings.old_context_len,
        }
    if settings.seq_len_interpolation_factor != 1:
        return {"rope_type": "linear", "factor": settings.seq_len_interpolation_factor}
    return {"rope_type": "default"}
