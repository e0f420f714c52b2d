"""BERT and the families that share its layer, under whatever names their checkpoints use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from engine.errors import ModelLoadError
from engine.models.linear import FLOATS, Linear
from engine.models.reader import Tensors
from engine.pooling.head import ACTIVATIONS, Dense
from engine.pooling.tokens import Tokens


@dataclass(frozen=True)
class _Family:
    prefix: str = "bert."  # of the encoder's tensors, where the checkpoint has a head too
    layer: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"
    classifier: tuple[str, str, str] = ("bert.pooler.dense", "Tanh", "classifier")
    has_types: bool = True
    counts_from_padding: bool = False  # positions start after the padding token's id, and skip that token


_ROBERTA = _Family("roberta.", classifier=("classifier.dense", "Tanh", "classifier.out_proj"), counts_from_padding=True)
_FAMILIES = {
    "bert": _Family(),
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], _ROBERTA),
    "mpnet": replace(
        _ROBERTA,
        prefix="mpnet.",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
        has_types=False,
    ),
    "distilbert": _Family(
        prefix="distilbert.",
        layer="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
        classifier=("pre_classifier", "ReLU", "classifier"),
        has_types=False,
    ),
}
_DISTILBERT_SETTINGS = {
    "dim": "hidden_size",
    "n_heads": "num_attention_heads",
    "n_layers": "num_hidden_layers",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
}
_SIZES = (
    *("hidden_size", "num_attention_heads", "num_hidden_layers"),
    *("intermediate_size", "vocab_size", "max_position_embeddings"),
)
# Our encoder implements only these values.
_PLAIN = {
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "auto_map": None,
    "quantization_config": None,
}


class Norm(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor


class BertLayer(NamedTuple):
    qkv: list[Linear]
    output: Linear
    attention_norm: Norm
    up: Linear
    down: Linear
    mlp_norm: Norm


def _common_names(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("model_type") != "distilbert":
        return config
    return {_DISTILBERT_SETTINGS.get(name, name): value for name, value in config.items() if name != "layer_norm_eps"}


def missing_from_encoder(config: dict[str, Any]) -> str | None:
    """What our own encoder lacks for this model, if anything."""
    config = _common_names(config)
    if str(config.get("model_type")) not in _FAMILIES:
        return f"the family {config.get('model_type')}"
    unusual = [name for name, value in _PLAIN.items() if config.get(name, value) != value]
    unusual += [name for name in _SIZES if type(config.get(name)) is not int or config[name] < 1]
    return f"{unusual[0]}={config.get(unusual[0])!r}" if unusual else None


def first_position(config: dict[str, Any]) -> int:
    family = _FAMILIES.get(str(config.get("model_type")))
    if family is None or not family.counts_from_padding:
        return 0
    return 2 if config["model_type"] == "mpnet" else config.get("pad_token_id", 1) + 1


class BertWeights:
    """Reads each tensor when it is asked for, and checks its shape."""

    def __init__(self, config: dict[str, Any], tensors: Tensors) -> None:
        self._config = config = _common_names(config)
        self._tensors, self._family = tensors, _FAMILIES[config["model_type"]]
        self._prefix = "" if "embeddings.word_embeddings.weight" in tensors.names else self._family.prefix
        self.hidden_size, self.num_heads, self.num_layers, self.mlp_size, self._vocab_size, self._positions = map(
            config.__getitem__, _SIZES
        )
        self.epsilon = float(config.get("layer_norm_eps", 1e-12))
        self.first_position = first_position(config)
        if self.hidden_size % self.num_heads:
            raise ModelLoadError(f"hidden_size {self.hidden_size} is no multiple of the {self.num_heads} heads")

    @property
    def stored_dtype(self) -> str:
        return self.layer(0).output.format

    def tables(self) -> list[torch.Tensor]:
        """The embeddings of words, of positions and, if the family has them, of token types."""
        rows = {"word": self._vocab_size, "position": self._positions}
        if self._family.has_types:
            rows["token_type"] = self._config.get("type_vocab_size", 2)
        at = f"{self._prefix}embeddings."
        return [self._read(f"{at}{name}_embeddings.weight", count, self.hidden_size) for name, count in rows.items()]

    def input_norm(self) -> Norm:
        return self._norm(f"{self._prefix}embeddings.LayerNorm")

    def layer(self, index: int) -> BertLayer:
        family, size, at = self._family, self.hidden_size, f"{self._prefix}{self._family.layer}.{index}."
        return BertLayer(
            [self._linear(at + name, size, size) for name in family.qkv],
            self._linear(at + family.output, size, size),
            self._norm(at + family.attention_norm),
            self._linear(at + family.up, self.mlp_size, size),
            self._linear(at + family.down, size, self.mlp_size),
            self._norm(at + family.mlp_norm),
        )

    def position_bias(self) -> torch.Tensor | None:
        """MPNet's, as [head, the key's position minus the query's], where the middle column is for no distance."""
        if self._config["model_type"] != "mpnet":
            return None
        name = f"{self._prefix}encoder.relative_attention_bias.weight"
        table = self._read(name, self._config.get("relative_attention_num_buckets", 32), self.num_heads)
        offsets = torch.arange(1 - self._positions, self._positions)
        # Each direction has 16 buckets: 8 for the nearest tokens, and 8 that widen up to a distance of 128.
        distances = offsets.abs()
        far = (8 + (distances.clamp(min=8) / 8).log() / np.log(128 / 8) * 8).long().clamp(max=15)
        return table[torch.where(distances < 8, distances, far) + 16 * (offsets > 0)].T.float()

    def classifier(self) -> tuple[Dense, Dense]:
        """It reads the first token."""
        (hidden, activation, out), size = self._family.classifier, self.hidden_size

        def arrays(name: str, outputs: int) -> tuple[np.ndarray, np.ndarray]:
            return own_array(self._read(f"{name}.weight", outputs, size)), own_array(
                self._read(f"{name}.bias", outputs)
            )

        return Dense(*arrays(hidden, size), ACTIVATIONS[activation]), Dense(*arrays(out, 1))

    def _linear(self, name: str, outputs: int, inputs: int) -> Linear:
        return Linear(self._read(f"{name}.weight", outputs, inputs), self._read(f"{name}.bias", outputs))

    def _norm(self, name: str) -> Norm:
        parts = ("gamma", "beta") if f"{name}.gamma" in self._tensors.names else ("weight", "bias")
        return Norm(*(self._read(f"{name}.{part}", self.hidden_size) for part in parts))

    def _read(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._tensors.names:
            raise ModelLoadError(f"the checkpoint lacks the tensor {name}")
        tensor = self._tensors.read(name)
        if tensor.shape != shape:
            raise ModelLoadError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        if not tensor.is_floating_point():
            raise ModelLoadError(f"{name} is stored as {tensor.dtype}, which is not supported")
        return tensor if tensor.dtype in FLOATS else tensor.float()


def own_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.to(torch.float32, copy=True).numpy()


def table_rows(batch: Sequence[Tokens], first_position: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Each token's row in each of the `tables`, and where each sequence starts and the last one ends."""
    lengths = [len(each.ids) for each in batch]
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    ids = np.fromiter(chain.from_iterable(each.ids for each in batch), np.int64)
    types = np.fromiter(chain.from_iterable(each.types for each in batch), np.int64)
    padding = first_position - 1  # no token's id, where positions count from 0
    counted = ids != padding
    before = np.cumsum(counted) - counted
    positions = before - np.repeat(before[starts[:-1]], lengths) + first_position
    return [ids, np.where(counted, positions, padding), types], starts
