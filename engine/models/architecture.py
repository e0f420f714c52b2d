"""The one description of a decoder. The Python decoder and the C++ decoder are both built from it."""

import math
from dataclasses import dataclass
from typing import Any

import torch

FAMILIES = ("llama", "mistral", "ministral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "smollm3")
# "dynamic" scaling starts only past max_position_embeddings, which is our limit.
ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    scale: float


@dataclass(frozen=True)
class Attention:
    window: int  # for sliding attention, how many positions a token sees, itself included; 0 for full attention
    rope: Rope | None
    qk_norm: bool  # whether each query and key head has an RMS norm


@dataclass(frozen=True)
class DenseMlp:
    size: int


@dataclass(frozen=True)
class Experts:
    """A mixture of MLPs, of which a router picks `per_token`. Our decoders leave such a model to transformers."""

    size: int  # of each
    count: int
    per_token: int


@dataclass(frozen=True)
class Layer:
    """Each part follows an RMS norm, and is added to the residual stream."""

    attention: Attention
    mlp: DenseMlp | Experts


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_epsilon: float
    tied_head: bool
    layers: tuple[Layer, ...]

    @property
    def parameters(self) -> int:
        """Of a model whose layers are all dense."""
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_size
        embeddings = (1 if self.tied_head else 2) * self.vocab_size
        return (embeddings + sum(attention + 3 * layer.mlp.size for layer in self.layers)) * self.hidden_size

    def kv_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        return 2 * len(self.layers) * tokens * self.num_kv_heads * self.head_size * dtype.itemsize

    @classmethod
    def from_config(cls, config: Any) -> "Architecture":
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        rope = _rope(config, head_size)
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_size=head_size,
            norm_epsilon=config.rms_norm_eps,
            tied_head=config.tie_word_embeddings,
            layers=tuple(_layer(config, index, rope) for index in range(config.num_hidden_layers)),
        )


def unsupported_feature(config: Any) -> str | None:
    if config.model_type not in FAMILIES:
        return f"the model type {config.model_type!r}"
    for index in range(config.num_hidden_layers):
        if isinstance(mlp := _mlp(config, index), Experts):
            return f"mixture-of-experts layers (layer {index} picks {mlp.per_token} of {mlp.count} experts)"
    rope, layer_types = config.rope_parameters, set(getattr(config, "layer_types", None) or ())
    features = {
        f"the activation {config.hidden_act!r}": config.hidden_act not in ("silu", "swish"),
        f"the RoPE type {rope.get('rope_type')!r}": rope.get("rope_type") not in ROPE_TYPES,
        "partial RoPE": rope.get("partial_rotary_factor", 1.0) != 1.0,
        "the checkpoint's quantization": getattr(config, "quantization_config", None) is not None,
        "a head count that is no multiple of the KV heads": config.num_attention_heads % config.num_key_value_heads > 0,
        "an unknown layer type": not layer_types <= {"full_attention", "sliding_attention"},
    }
    return next((feature for feature, present in features.items() if present), None)


def _layer(config: Any, index: int, rope: Rope) -> Layer:
    kinds, rotated = getattr(config, "layer_types", None), getattr(config, "no_rope_layers", None)
    slides = config.model_type != "llama" and (not kinds or kinds[index] == "sliding_attention")
    attention = Attention(
        window=(config.sliding_window or 0) if slides else 0,
        rope=rope if not rotated or rotated[index] else None,
        qk_norm=config.model_type in ("qwen3", "qwen3_moe"),
    )
    return Layer(attention, _mlp(config, index))


def _mlp(config: Any, index: int) -> DenseMlp | Experts:
    if config.model_type == "mixtral":
        return Experts(config.intermediate_size, config.num_local_experts, config.num_experts_per_tok)
    may_be_sparse = config.model_type == "qwen3_moe" and config.num_experts > 0 and index not in config.mlp_only_layers
    if may_be_sparse and (index + 1) % (config.decoder_sparse_step or 1) == 0:
        return Experts(config.moe_intermediate_size, config.num_experts, config.num_experts_per_tok)
    return DenseMlp(config.intermediate_size)


def _rope(config: Any, head_size: int) -> Rope:
    rope = config.rope_parameters
    if rope["rope_type"] not in ("default", "llama3"):
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # seconds to import

        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        return Rope(tuple(frequencies.tolist()), scale)
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)
    if rope["rope_type"] == "llama3":
        # A frequency that turns often within the original length is kept, and one that turns seldom is slowed.
        turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / rope["factor"] + kept * frequencies
    return Rope(tuple(frequencies.tolist()), 1.0)
