"""Our decoder's weights by role, read a layer at a time so that a backend never holds them twice."""

from dataclasses import dataclass

import torch

from engine.models.architecture import Architecture
from engine.models.checkpoint import Checkpoint
from engine.models.shard import Shard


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


class DecoderWeights:
    shard = Shard()

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.architecture = Architecture.from_config(checkpoint.config)

    def embedding(self) -> torch.Tensor:
        name = "model.embed_tokens.weight"
        if self.architecture.tied_head and name not in self._checkpoint:
            name = "lm_head.weight"
        return self._checkpoint.tensor(name, self.architecture.vocab_size, self.architecture.hidden_size)

    def head(self) -> torch.Tensor | None:
        """None when it is the embedding."""
        shape = self.architecture
        if shape.tied_head:
            return None
        return self._checkpoint.tensor("lm_head.weight", shape.vocab_size, shape.hidden_size)

    def final_norm(self) -> torch.Tensor:
        return self._checkpoint.tensor("model.norm.weight", self.architecture.hidden_size)

    def layer(self, index: int) -> LayerWeights:
        shape, checkpoint, prefix = self.architecture, self._checkpoint, f"model.layers.{index}."
        hidden, queries = shape.hidden_size, shape.num_heads * shape.head_size
        keys = shape.num_kv_heads * shape.head_size

        def optional(name: str, size: int) -> torch.Tensor | None:
            return checkpoint.tensor(prefix + name, size) if prefix + name in checkpoint else None

        def linear(name: str, outputs: int, inputs: int) -> Linear:
            weight = checkpoint.tensor(f"{prefix}{name}.weight", outputs, inputs)
            return Linear(weight, optional(f"{name}.bias", outputs))

        return LayerWeights(
            attention_norm=checkpoint.tensor(prefix + "input_layernorm.weight", hidden),
            query=linear("self_attn.q_proj", queries, hidden),
            key=linear("self_attn.k_proj", keys, hidden),
            value=linear("self_attn.v_proj", keys, hidden),
            query_norm=optional("self_attn.q_norm.weight", shape.head_size),
            key_norm=optional("self_attn.k_norm.weight", shape.head_size),
            output=linear("self_attn.o_proj", hidden, queries),
            mlp_norm=checkpoint.tensor(prefix + "post_attention_layernorm.weight", hidden),
            gate=linear("mlp.gate_proj", shape.mlp_size, hidden),
            up=linear("mlp.up_proj", shape.mlp_size, hidden),
            down=linear("mlp.down_proj", hidden, shape.mlp_size),
        )
