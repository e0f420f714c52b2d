"""A model's dimensions, and the number of weights that a step reads."""

import json
from dataclasses import dataclass
from pathlib import Path

_CONFIG_KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "intermediate": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "vocabulary": "vocab_size",
    "tied": "tie_word_embeddings",
}
# By family, for those that are not Llama's.
_OWN_KEYS = {
    "gemma3_text": {"head_size": "head_dim", "window": "sliding_window"},
    "qwen3_moe": {
        "head_size": "head_dim",
        "intermediate": "moe_intermediate_size",
        "experts": "num_local_experts",
        "experts_per_token": "num_experts_per_tok",
    },
}
FULL_ATTENTION_EVERY = 6  # layers, in Gemma 3


@dataclass(frozen=True)
class ModelShape:
    """An embedding table that is not the head is left out, as a step reads one row of it."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool = True
    family: str = "llama"
    head_size: int | None = None
    window: int | None = None
    experts: int = 1
    experts_per_token: int = 1

    @classmethod
    def of(cls, folder: Path) -> "ModelShape":
        config = json.loads((folder / "config.json").read_text())
        family = config["model_type"]
        if family == "gpt2":  # its two MLP matrices of 4 * hidden weigh as much as three of 8/3 * hidden
            hidden, heads = config["n_embd"], config["n_head"]
            return cls(config["n_layer"], hidden, 8 * hidden // 3, heads, heads, config["vocab_size"])
        return cls(family=family, **{name: config[key] for name, key in _keys(family).items()})

    def as_config(self) -> dict[str, int]:
        return {key: getattr(self, name) for name, key in _keys(self.family).items()}

    @property
    def query_width(self) -> int:
        return self.heads * (self.head_size or self.hidden // self.heads)

    @property
    def kv_width(self) -> int:
        return self.query_width // self.heads * self.kv_heads

    @property
    def body_weights(self) -> int:
        return self.body_weights_with(self.experts)

    def body_weights_with(self, experts: float) -> int:
        return int(
            self.layers * self.hidden * (2 * self.query_width + 2 * self.kv_width + 3 * self.intermediate * experts)
        )

    @property
    def head_weights(self) -> int:
        return self.vocabulary * self.hidden

    def attended(self, position: int) -> int:
        """The positions that the token at `position`, counted from 1, attends to in all layers together."""
        full = self.layers // FULL_ATTENTION_EVERY if self.window else self.layers
        return full * position + (self.layers - full) * min(position, self.window or 0)

    def weight_bytes(self, bits: int) -> int:
        return (self.body_weights + self.head_weights) * bits // 8


def _keys(family: str) -> dict[str, str]:
    return _CONFIG_KEYS | _OWN_KEYS.get(family, {})
