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


@dataclass(frozen=True)
class ModelShape:
    """A Llama decoder. An embedding table that is not the head is left out, as a step reads one row of it."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool = True

    @classmethod
    def of(cls, folder: Path) -> "ModelShape":
        config = json.loads((folder / "config.json").read_text())
        if config["model_type"] == "gpt2":  # its two MLP matrices of 4 * hidden weigh as much as three of 8/3 * hidden
            hidden, heads = config["n_embd"], config["n_head"]
            return cls(config["n_layer"], hidden, 8 * hidden // 3, heads, heads, config["vocab_size"])
        return cls(**{name: config[key] for name, key in _CONFIG_KEYS.items()})

    def as_config(self) -> dict[str, int]:
        return {key: getattr(self, name) for name, key in _CONFIG_KEYS.items()}

    @property
    def kv_width(self) -> int:
        return self.hidden // self.heads * self.kv_heads

    @property
    def body_weights(self) -> int:
        return self.layers * self.hidden * (2 * self.hidden + 2 * self.kv_width + 3 * self.intermediate)

    @property
    def head_weights(self) -> int:
        return self.vocabulary * self.hidden

    def weight_bytes(self, bits: int) -> int:
        return (self.body_weights + self.head_weights) * bits // 8
