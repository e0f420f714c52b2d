"""The shape of a Llama-family decoder, read from a transformers configuration."""

from dataclasses import dataclass
from typing import Any

import torch

from engine.backends.protocol import BLOCK_SIZE

FAMILIES = ("llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3")
# "dynamic" scaling starts only past max_position_embeddings, which is our limit.
ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_epsilon: float
    max_positions: int
    tied_head: bool
    windows: tuple[int, ...]  # per layer: how many positions a token sees, itself included; 0 for all
    rotated: tuple[bool, ...]  # per layer: whether RoPE applies
    rope_frequencies: tuple[float, ...]
    rope_scale: float

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def layer_parameters(self) -> int:
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_size
        return (attention + 3 * self.mlp_size) * self.hidden_size

    @property
    def parameters(self) -> int:
        embeddings = (1 if self.tied_head else 2) * self.vocab_size * self.hidden_size
        return self.num_layers * self.layer_parameters + embeddings

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return self.parameters * dtype.itemsize

    def block_bytes(self, dtype: torch.dtype) -> int:
        return 2 * self.num_layers * BLOCK_SIZE * self.num_kv_heads * self.head_size * dtype.itemsize

    @classmethod
    def from_config(cls, config: Any) -> "Architecture":
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        frequencies, scale = _rope(config, head_size)
        rotated = getattr(config, "no_rope_layers", None) or [True] * config.num_hidden_layers
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_size=head_size,
            norm_epsilon=config.rms_norm_eps,
            max_positions=config.max_position_embeddings,
            tied_head=config.tie_word_embeddings,
            windows=_windows(config),
            rotated=tuple(map(bool, rotated)),
            rope_frequencies=tuple(frequencies.tolist()),
            rope_scale=scale,
        )


def unsupported_feature(config: Any) -> str | None:
    if config.model_type not in FAMILIES:
        return f"the model type {config.model_type!r}"
    rope = config.rope_parameters
    features = {
        f"the activation {config.hidden_act!r}": config.hidden_act not in ("silu", "swish"),
        f"the RoPE type {rope.get('rope_type')!r}": rope.get("rope_type") not in ROPE_TYPES,
        "partial RoPE": rope.get("partial_rotary_factor", 1.0) != 1.0,
        "the checkpoint's quantization": getattr(config, "quantization_config", None) is not None,
        "a head count that is no multiple of the KV heads": (
            config.num_attention_heads % config.num_key_value_heads != 0
        ),
        "an unknown layer type": not set(getattr(config, "layer_types", None) or ())
        <= {"full_attention", "sliding_attention"},
    }
    return next((feature for feature, present in features.items() if present), None)


def _windows(config: Any) -> tuple[int, ...]:
    window = 0 if config.model_type == "llama" else config.sliding_window or 0
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _rope(config: Any, head_size: int) -> tuple[torch.Tensor, float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
