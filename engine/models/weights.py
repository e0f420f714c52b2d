"""Our decoder's weights by role, read a layer at a time so that a backend never holds them twice."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch

from engine.models.architecture import Experts, QkNorm
from engine.models.checkpoint import Checkpoint
from engine.models.configuration import sequence_limit
from engine.models.families import FAMILIES, describe, logit_scale, unsupported_feature
from engine.models.files import reading
from engine.models.linear import GroupedLinear, Linear, QuantizedTensors, read_floats, read_linear
from engine.models.quantized import UnsupportedSchemeError, stored_tensors
from engine.models.quantized.floats import read_mxfp4_experts
from engine.models.shard import Shard

# Where the text model and its head lie: alone, and in a multimodal model as it is saved and as it is in memory.
_PREFIXES = {
    "model.": "lm_head",
    "language_model.model.": "language_model.lm_head",
    "model.language_model.": "lm_head",
    "language_model.": "language_model.lm_head",
}
# By whether a layer has norms before its parts, and after them.
_NORMS = {
    (True, False): {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"},
    (False, True): {"attention_post_norm": "post_attention_layernorm", "mlp_post_norm": "post_feedforward_layernorm"},
}
_NORMS[True, True] = _NORMS[False, True] | {
    "attention_norm": "input_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
}
_ROUTERS = (
    "mlp.gate",
    "mlp.router",
    "block_sparse_moe.gate",
    "block_sparse_moe.router",
    "block_sparse_moe.router.layer",
)
# The tensors of all experts' gate and up, and of their down: in transformers' memory, and in Granite's files.
_STACKS = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))
_ALL = slice(None)


class Mlp(NamedTuple):
    gate_up: list[Linear]
    down: list[Linear]


class LayerWeights(NamedTuple):
    vectors: dict[str, torch.Tensor]  # in float32: the norms, and the attention sinks
    linears: dict[str, list[Linear]]  # "qkv", "output" and any "router"; the parts of each share one input
    mlps: Iterator[Mlp]  # one, or one for each expert, read when it is taken


def missing_from_decoder(checkpoint: Checkpoint) -> str | None:
    """Something that the checkpoint needs and our decoder lacks."""
    if checkpoint.reader.has_own_code:
        return "the model's own code"
    if feature := unsupported_feature(checkpoint.model_config):
        return feature
    try:
        names = stored_tensors(checkpoint).names
    except UnsupportedSchemeError as lacking:
        return str(lacking)
    if _prefix(names) is None:
        return "this naming of tensors"
    return checkpoint.adapter.unsupported_feature(names) if checkpoint.adapter else None


def _prefix(names: frozenset[str]) -> str | None:
    return next((prefix for prefix in _PREFIXES if any(name.startswith(f"{prefix}layers.") for name in names)), None)


class DecoderWeights:
    """Can be pickled for a process that has not imported transformers. Each method reads only `shard`'s part."""

    shard = Shard()

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors, self._adapter = stored_tensors(checkpoint), checkpoint.adapter
        config, names = checkpoint.text_config, self._tensors.names
        self._modules = {name.rpartition(".")[0] for name in names}
        self._prefix = _prefix(names) or "model."
        self._embedding, self._head = f"{self._prefix}embed_tokens", _PREFIXES[self._prefix]
        self._norm_offset, self._logit_scale = FAMILIES[config.model_type].norm_offset, logit_scale(config)
        self._stacks_transposed = config.model_type == "gpt_oss"
        self.max_positions = sequence_limit(config, checkpoint.max_seq_len)
        is_tied = bool(checkpoint.model_config.tie_word_embeddings)
        with reading(f"the configuration of {checkpoint.name}"):
            self.architecture = replace(describe(config, checkpoint.max_seq_len), tied_head=is_tied)
        # Like transformers, believe the tensors if they differ although the configuration ties them.
        if is_tied and {self._embedding, self._head} <= self._modules:
            is_tied = torch.equal(self.embedding().widened().weight, self.head().widened().weight)
            self.architecture = replace(self.architecture, tied_head=is_tied)

    def settings(self) -> dict[str, Any]:
        """Those that two versions of one model share."""
        return vars(self.architecture) | {"max_position_embeddings": self.max_positions}

    def stored_dtype(self) -> str:
        embedding = self.embedding()
        return embedding.format if type(embedding) is Linear else "bfloat16"

    def describe_storage(self, kept_share: float, is_requantized: bool) -> str:
        """Continues the description of a backend that keeps that share of the quantized matrices as they are."""
        if not isinstance(self._tensors, QuantizedTensors):
            return ""
        if kept_share == 1 and self._adapter is None:
            state = "kept as stored"
        else:
            state = "partly widened" if kept_share else "requantized" if is_requantized else "widened"
        wider = " and ".join(getattr(self._tensors, "wider", ()))
        return f", with {self._tensors.scheme} weights {state}" + (f", without quantizing the {wider}" if wider else "")

    def embedding(self) -> Linear:
        is_saved_as_head = self.architecture.tied_head and self._embedding not in self._modules
        return self._table(self._head if is_saved_as_head else self._embedding)

    def head(self) -> Linear:
        """For an architecture whose head is not tied."""
        return self._table(self._head)

    def final_norm(self) -> torch.Tensor:
        return self._norm(f"{self._prefix}norm", self.architecture.hidden_size) * self._logit_scale

    def layer(self, index: int) -> LayerWeights:
        shape, prefix = self.architecture, f"{self._prefix}layers.{index}"
        mlp, hidden, attention = shape.layers[index].mlp, shape.hidden_size, f"{prefix}.self_attn"
        queries, keys = shape.num_heads * shape.head_size, shape.num_kv_heads * shape.head_size
        parts = [("q_proj", "queries", queries), ("k_proj", "keys", keys), ("v_proj", "keys", keys)]
        linears = {
            "qkv": self._projections(attention, "qkv_proj", parts),
            "output": [self._linear(f"{attention}.o_proj", hidden, queries).part(_ALL, self._own("queries", queries))],
        }
        if not isinstance(mlp, Experts):
            return LayerWeights(self._vectors(index), linears, (self._mlp(f"{prefix}.mlp", n) for n in mlp.sizes))
        router = next((name for name in _ROUTERS if f"{prefix}.{name}" in self._modules), _ROUTERS[0])
        linears["router"] = [self._linear(f"{prefix}.{router}", mlp.count, hidden)]
        if mlp.shared_size:
            linears["router"].append(self._linear(f"{prefix}.mlp.shared_expert_gate", 1, hidden))
        return LayerWeights(self._vectors(index), linears, self._experts(f"{prefix}.{router.partition('.')[0]}", mlp))

    def _vectors(self, index: int) -> dict[str, torch.Tensor]:
        shape, prefix = self.architecture, f"{self._prefix}layers.{index}"
        attention, norms = shape.layers[index].attention, _NORMS[shape.pre_norm, shape.post_norm]
        vectors = {role: self._norm(f"{prefix}.{name}", shape.hidden_size) for role, name in norms.items()}
        for role, dimension, heads in (
            ("query_norm", "queries", shape.num_heads),
            ("key_norm", "keys", shape.num_kv_heads),
        ):
            name, size = f"{prefix}.self_attn.{role[0]}_norm", heads * shape.head_size
            if attention.qk_norm is QkNorm.HEAD:
                vectors[role] = self._norm(name, shape.head_size)
            elif attention.qk_norm is QkNorm.PROJECTION:
                vectors[role] = self._norm(name, size)[self._own(dimension, size)]
        if attention.sinks:
            sinks = read_floats(self._tensors, f"{prefix}.self_attn.sinks", shape.num_heads)
            vectors["sinks"] = sinks[self._own("heads", shape.num_heads)].float()
        return vectors

    def _experts(self, module: str, experts: Experts) -> Iterator[Mlp]:
        stacks = ([f"{module}.{name}" for name in names] for names in _STACKS)
        if stack := next((names for names in stacks if names[0].rpartition(".")[0] in self._modules), None):
            own = self._own("mlp", experts.size)
            for gate, up, down in self._stacked_experts(stack, experts):
                yield Mlp([gate.part(own, _ALL), up.part(own, _ALL)], [down.part(_ALL, own)])
        else:
            yield from (self._mlp(f"{module}.experts.{index}", experts.size) for index in range(experts.count))
        if experts.shared_size:
            yield self._mlp(f"{module}.shared_expert", experts.shared_size)

    def _stacked_experts(self, names: list[str], experts: Experts) -> Iterator[tuple[Linear, Linear, Linear]]:
        """Each expert's gate, up and down. gpt-oss has them transposed, and its gate and up take turns."""
        size, hidden, is_transposed = experts.size, self.architecture.hidden_size, self._stacks_transposed

        def unstack(name: str, outputs: int, inputs: int) -> Iterator[Linear]:
            if not is_transposed:
                return map(Linear, read_floats(self._tensors, name, experts.count, outputs, inputs))
            biases = read_floats(self._tensors, f"{name}_bias", experts.count, outputs)
            if f"{name}_blocks" in self._tensors.names:
                return read_mxfp4_experts(self._tensors, name, biases, inputs)
            return map(Linear, read_floats(self._tensors, name, experts.count, inputs, outputs).transpose(1, 2), biases)

        gate, up = (slice(0, None, 2), slice(1, None, 2)) if is_transposed else (slice(size), slice(size, None))
        stacks = unstack(names[0], 2 * size, hidden), unstack(names[1], hidden, size)
        for both, down in zip(*stacks, strict=True):
            yield both.part(gate, _ALL), both.part(up, _ALL), down

    def _mlp(self, module: str, size: int) -> Mlp:
        gate, up, down = (
            ("w1", "w3", "w2") if f"{module}.w1" in self._modules else ("gate_proj", "up_proj", "down_proj")
        )
        return Mlp(
            self._projections(module, "gate_up_proj", [(gate, "mlp", size), (up, "mlp", size)]),
            [self._linear(f"{module}.{down}", self.architecture.hidden_size, size).part(_ALL, self._own("mlp", size))],
        )

    def _projections(self, module: str, fused_name: str, parts: list[tuple[str, str, int]]) -> list[Linear]:
        """Parts have a name, and the dimension and size of their outputs. Phi stores them as one matrix."""
        hidden, sizes = self.architecture.hidden_size, [size for *_, size in parts]
        if f"{module}.{fused_name}" in self._modules:
            fused = self._linear(f"{module}.{fused_name}", sum(sizes), hidden)
            linears = [fused.part(slice(*ends), _ALL) for ends in pairwise(accumulate(sizes, initial=0))]
        else:
            linears = [self._linear(f"{module}.{name}", size, hidden) for name, _, size in parts]
        owns = [self._own(dimension, size) for _, dimension, size in parts]
        return [linear.part(own, _ALL) for linear, own in zip(linears, owns, strict=True)]

    def _table(self, name: str) -> Linear:
        size = self.architecture.vocab_size
        return self._linear(name, size, self.architecture.hidden_size).part(self._own("vocabulary", size), _ALL)

    def _norm(self, name: str, size: int) -> torch.Tensor:
        return read_floats(self._tensors, f"{name}.weight", size).float() + self._norm_offset

    def _linear(self, name: str, outputs: int, inputs: int) -> Linear:
        linear = read_linear(self._tensors, name, outputs, inputs)
        if self._adapter is None or (isinstance(linear, GroupedLinear) and not self._adapter.adapts(f"{name}.weight")):
            return linear
        return Linear(self._adapter.merge(f"{name}.weight", linear.widened().weight), linear.bias)

    def _own(self, dimension: str, size: int) -> slice:
        own = self.shard.share(dimension, size)
        return slice(own.start, own.stop)
