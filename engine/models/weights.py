"""Our decoder's weights by role, read a layer at a time so that a backend never holds them twice."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from engine.models.architecture import Architecture, unsupported_feature
from engine.models.checkpoint import Checkpoint
from engine.models.linear import Linear, read_floats, read_linear

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"
# Each role's names in a checkpoint, with the dimensions of their outputs and inputs. A role's parts share one input.
_LINEARS = {
    "qkv": [
        ("self_attn.q_proj", "queries", "hidden"),
        ("self_attn.k_proj", "keys", "hidden"),
        ("self_attn.v_proj", "keys", "hidden"),
    ],
    "output": [("self_attn.o_proj", "hidden", "queries")],
    "gate_up": [("mlp.gate_proj", "mlp", "hidden"), ("mlp.up_proj", "mlp", "hidden")],
    "down": [("mlp.down_proj", "hidden", "mlp")],
}
_NORMS = {"attention_norm": ("input_layernorm", "hidden"), "mlp_norm": ("post_attention_layernorm", "hidden")}
_QK_NORMS = {"query_norm": ("self_attn.q_norm", "head"), "key_norm": ("self_attn.k_norm", "head")}


class LayerWeights(NamedTuple):
    norms: dict[str, torch.Tensor]
    linears: dict[str, list[Linear]]


class Shard:
    """The part of a model that one decoder holds: here, all of it. Tensor parallelism overrides each method."""

    def narrow(self, whole: Architecture) -> Architecture:
        """As this shard's KV cache and kernels see the model."""
        return whole

    def share(self, dimension: str, size: int) -> range:
        """This shard's part of a dimension that `_LINEARS` names, or of the vocabulary."""
        return range(size)

    def embed(self, look_up: Callable[[torch.Tensor], torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
        """`look_up` takes row numbers in this shard's own embedding."""
        return look_up(tokens)

    def sum(self, partial: torch.Tensor) -> torch.Tensor:
        """Completes a projection whose inputs are divided among the shards."""
        return partial

    def logits(self, hidden: torch.Tensor, head: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return torch.mm(hidden, head.T, out=out)


def missing_from_decoder(checkpoint: Checkpoint) -> str | None:
    """Something that the checkpoint needs and our decoder lacks."""
    if checkpoint.reader.has_own_code:
        return "the model's own code"
    if feature := unsupported_feature(checkpoint.model_config):
        return feature
    if not any(name.startswith("model.layers.") for name in checkpoint.tensors.names):
        return "this naming of tensors"
    return checkpoint.adapter.unsupported_feature(checkpoint.tensors.names) if checkpoint.adapter else None


class DecoderWeights:
    """Can be pickled for a process that has not imported transformers. Each method reads only `shard`'s part."""

    shard = Shard()

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors, self._adapter = checkpoint.tensors, checkpoint.adapter
        self.max_positions: int = checkpoint.model_config.max_position_embeddings
        self.architecture = shape = Architecture.from_config(checkpoint.model_config)
        self._sizes = {
            "vocabulary": shape.vocab_size,
            "hidden": shape.hidden_size,
            "head": shape.head_size,
            "queries": shape.num_heads * shape.head_size,
            "keys": shape.num_kv_heads * shape.head_size,
        }
        # Like transformers, believe the tensors if they differ although the configuration ties them.
        if shape.tied_head and {f"{_EMBEDDING}.weight", f"{_HEAD}.weight"} <= self._tensors.names:
            is_tied = torch.equal(self.embedding().widened().weight, self.head().widened().weight)
            self.architecture = replace(shape, tied_head=is_tied)

    def settings(self) -> dict[str, Any]:
        """Those that two versions of one model share."""
        return vars(self.architecture) | {"max_position_embeddings": self.max_positions}

    def embedding(self) -> Linear:
        is_saved_as_head = self.architecture.tied_head and f"{_EMBEDDING}.weight" not in self._tensors.names
        return self._linear(_HEAD if is_saved_as_head else _EMBEDDING, "vocabulary", "hidden")

    def head(self) -> Linear:
        """For an architecture whose head is not tied."""
        return self._linear(_HEAD, "vocabulary", "hidden")

    def final_norm(self) -> torch.Tensor:
        return self._norm("model.norm", "hidden")

    def layer(self, index: int) -> LayerWeights:
        layer, prefix = self.architecture.layers[index], f"model.layers.{index}."
        norms = _NORMS | (_QK_NORMS if layer.attention.qk_norm else {})
        return LayerWeights(
            {role: self._norm(prefix + name, size) for role, (name, size) in norms.items()},
            {
                role: [self._linear(prefix + name, *dimensions, mlp=layer.mlp.size) for name, *dimensions in parts]
                for role, parts in _LINEARS.items()
            },
        )

    def _norm(self, name: str, dimension: str) -> torch.Tensor:
        return read_floats(self._tensors, f"{name}.weight", self._sizes[dimension])

    def _linear(self, name: str, *dimensions: str, **layer_sizes: int) -> Linear:
        sizes = [(self._sizes | layer_sizes)[dimension] for dimension in dimensions]
        linear = read_linear(self._tensors, name, *sizes)
        if self._adapter is not None:
            linear = Linear(self._adapter.merge(f"{name}.weight", linear.widened().weight), linear.bias)
        return linear.part(*(slice(own.start, own.stop) for own in map(self.shard.share, dimensions, sizes)))
