"""Our decoder's weights by role, read a layer at a time so that a backend never holds them twice."""

from dataclasses import dataclass, replace

import torch

from engine.models.architecture import Architecture, unsupported_feature
from engine.models.checkpoint import Checkpoint
from engine.models.reader import read_floats
from engine.models.shard import Shard

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass
class Linear:
    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None = None


@dataclass
class LayerWeights:
    attention_norm: torch.Tensor
    query: Linear
    key: Linear
    value: Linear
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None
    output: Linear
    mlp_norm: torch.Tensor
    gate: Linear
    up: Linear
    down: Linear


def missing_from_decoder(checkpoint: Checkpoint) -> str | None:
    """Something that the checkpoint needs and our decoder lacks."""
    if checkpoint.reader.has_own_code:
        return "the model's own code"
    if feature := unsupported_feature(checkpoint.config):
        return feature
    if not any(name.startswith("model.layers.") for name in checkpoint.tensors.names):
        return "this naming of tensors"
    return checkpoint.adapter.unsupported_feature(checkpoint.tensors.names) if checkpoint.adapter else None


class DecoderWeights:
    """Can be pickled for a process that has not imported transformers."""

    shard = Shard()

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors, self._adapter = checkpoint.tensors, checkpoint.adapter
        self.architecture = Architecture.from_config(checkpoint.config)
        # Like transformers, believe the tensors if they differ although the configuration ties them.
        if self.architecture.tied_head and {_EMBEDDING, _HEAD} <= self._tensors.names:
            is_tied = torch.equal(self._table(_EMBEDDING), self._table(_HEAD))
            self.architecture = replace(self.architecture, tied_head=is_tied)

    def embedding(self) -> torch.Tensor:
        is_saved_as_head = self.architecture.tied_head and _EMBEDDING not in self._tensors.names
        return self._table(_HEAD if is_saved_as_head else _EMBEDDING)

    def head(self) -> torch.Tensor | None:
        """None when it is the embedding."""
        return None if self.architecture.tied_head else self._table(_HEAD)

    def final_norm(self) -> torch.Tensor:
        return read_floats(self._tensors, "model.norm.weight", self.architecture.hidden_size)

    def layer(self, index: int) -> LayerWeights:
        shape, tensors, prefix = self.architecture, self._tensors, f"model.layers.{index}."
        hidden, queries = shape.hidden_size, shape.num_heads * shape.head_size
        keys = shape.num_kv_heads * shape.head_size

        def optional(name: str, size: int) -> torch.Tensor | None:
            return read_floats(tensors, prefix + name, size) if prefix + name in tensors.names else None

        def linear(name: str, outputs: int, inputs: int) -> Linear:
            weight = read_floats(tensors, f"{prefix}{name}.weight", outputs, inputs)
            if self._adapter is not None:
                weight = self._adapter.merge(f"{prefix}{name}.weight", weight)
            return Linear(weight, optional(f"{name}.bias", outputs))

        return LayerWeights(
            attention_norm=read_floats(tensors, prefix + "input_layernorm.weight", hidden),
            query=linear("self_attn.q_proj", queries, hidden),
            key=linear("self_attn.k_proj", keys, hidden),
            value=linear("self_attn.v_proj", keys, hidden),
            query_norm=optional("self_attn.q_norm.weight", shape.head_size),
            key_norm=optional("self_attn.k_norm.weight", shape.head_size),
            output=linear("self_attn.o_proj", hidden, queries),
            mlp_norm=read_floats(tensors, prefix + "post_attention_layernorm.weight", hidden),
            gate=linear("mlp.gate_proj", shape.mlp_size, hidden),
            up=linear("mlp.up_proj", shape.mlp_size, hidden),
            down=linear("mlp.down_proj", hidden, shape.mlp_size),
        )

    def _table(self, name: str) -> torch.Tensor:
        return read_floats(self._tensors, name, self.architecture.vocab_size, self.architecture.hidden_size)
