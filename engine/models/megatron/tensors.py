"""Megatron's parameters under the names, and in the arrangement, of a Hugging Face checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from engine.models.megatron.parameters import EMBEDDING, Parameters
from engine.models.megatron.settings import Settings
from engine.models.megatron.torch_dist import StoredTensor
from engine.models.megatron.unpickling import allocate

_Step = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True, slots=True)
class _Recipe:
    load: Callable[[], torch.Tensor]
    steps: tuple[_Step, ...] = ()


class MegatronTensors:
    """Holds no data: every `read` goes to the shards."""

    def __init__(self, parameters: Parameters, settings: Settings, config: Any) -> None:
        mapping = _Gpt2Mapping if config.model_type == "gpt2" else _Mapping
        self._recipes = mapping(parameters, settings, config).build()
        parameters.require_all_taken()
        self.names = frozenset(self._recipes)

    def read(self, name: str) -> torch.Tensor:
        recipe = self._recipes[name]
        tensor = recipe.load()
        for step in recipe.steps:
            tensor = step(tensor)
        return tensor.contiguous()


class _Mapping:
    """For the families that name their tensors as Llama does."""

    embedding, final_norm, layers = "model.embed_tokens", "model.norm", "model.layers"
    attention_norm, mlp_norm = "input_layernorm", "post_attention_layernorm"

    def __init__(self, parameters: Parameters, settings: Settings, config: Any) -> None:
        self.parameters, self.settings, self.config = parameters, settings, config
        self.hidden, self.queries = settings.hidden_size, settings.num_attention_heads * settings.kv_channels
        self.recipes: dict[str, _Recipe] = {}

    def build(self) -> dict[str, _Recipe]:
        tables = {f"{self.embedding}.weight": EMBEDDING}
        if not self.settings.share_embeddings_and_output_weights:
            tables["lm_head.weight"] = "output_layer.weight"
        padded_size = self.parameters.peek(EMBEDDING).shape[0]
        for name, source in tables.items():
            self.add(name, self.parameters.take(source, padded_size, self.hidden).rows(0, self.config.vocab_size))
        for layer, has_experts in enumerate(self.settings.expert_layers()):
            name, source = f"{self.layers}.{layer}", f"decoder.layers.{layer}"
            self.norm(f"{name}.{self.attention_norm}", f"{source}.input_layernorm", self.hidden)
            self.attention(name, f"{source}.self_attention")
            self.norm(f"{name}.{self.mlp_norm}", f"{source}.pre_mlp_layernorm", self.hidden)
            if has_experts:
                self.experts(name, f"{source}.mlp")
            else:
                self.mlp(f"{name}.mlp", f"{source}.mlp", self.settings.ffn_hidden_size)
        self.norm(self.final_norm, "decoder.final_layernorm", self.hidden)
        return self.recipes

    def add(self, name: str, stored: StoredTensor, *steps: _Step) -> None:
        self.recipes[name] = _Recipe(stored.read, steps)

    def add_zeros(self, name: str, *shape: int) -> None:
        """For a tensor that the family has and this model lacks."""
        self.recipes[name] = _Recipe(partial(torch.zeros, shape, dtype=self.config.dtype))

    def norm(self, name: str, source: str, size: int, *steps: _Step) -> None:
        # Nemotron in transformers also stores the scale less one.
        shift = self.settings.layernorm_zero_centered_gamma - (self.config.model_type == "nemotron")
        shifting = [partial(_shifted, by=shift)] if shift else []
        self.add(f"{name}.weight", self.parameters.take(f"{source}.weight", size), *shifting, *steps)
        if self.settings.normalization == "LayerNorm":
            self.add(f"{name}.bias", self.parameters.take(f"{source}.bias", size))

    def linear(self, name: str, source: str, outputs: int, inputs: int, *steps: _Step) -> None:
        self.add(f"{name}.weight", self.parameters.take(f"{source}.weight", outputs, inputs), *steps)
        if self.settings.add_bias_linear:
            self.add(f"{name}.bias", self.parameters.take(f"{source}.bias", outputs))

    def take_qkv(self, source: str) -> dict[str, StoredTensor]:
        settings = self.settings
        outputs = self.queries + 2 * settings.num_query_groups * settings.kv_channels
        fused = {"weight": self.parameters.take(f"{source}.linear_qkv.weight", outputs, self.hidden)}
        if settings.add_bias_linear or settings.add_qkv_bias:
            fused["bias"] = self.parameters.take(f"{source}.linear_qkv.bias", outputs)
        return fused

    def attention(self, layer: str, source: str) -> None:
        settings, name = self.settings, f"{layer}.self_attn"
        groups, head_size = settings.num_query_groups, settings.kv_channels
        rotated = int(head_size * settings.rotary_percent)
        reordering = [partial(_pairs_to_halves, head_size=head_size, rotated=rotated)] * settings.rotary_interleaved
        for kind, fused in self.take_qkv(source).items():
            # Each group holds its query heads, then its key, then its value.
            query, key, value = (
                partial(_from_each_group, groups=groups, rows=slice(*ends))
                for ends in ((0, -2 * head_size), (-2 * head_size, -head_size), (-head_size, None))
            )
            self.add(f"{name}.q_proj.{kind}", fused, query, *reordering)
            self.add(f"{name}.k_proj.{kind}", fused, key, *reordering)
            self.add(f"{name}.v_proj.{kind}", fused, value)
        if settings.qk_layernorm:
            self.norm(f"{name}.q_norm", f"{source}.q_layernorm", head_size, *reordering)
            self.norm(f"{name}.k_norm", f"{source}.k_layernorm", head_size, *reordering)
        self.linear(f"{name}.o_proj", f"{source}.linear_proj", self.hidden, self.queries)
        if getattr(self.config, "attention_bias", False) and not settings.add_bias_linear:
            self.add_zeros(f"{name}.o_proj.bias", self.hidden)

    def mlp(
        self, name: str, source: str, size: int, *down_steps: _Step, parts: str = "gate_proj up_proj down_proj"
    ) -> None:
        gate, up, down = (f"{name}.{part}" for part in parts.split())
        self.linear(down, f"{source}.linear_fc2", self.hidden, size, *down_steps)
        if not self.settings.gated_linear_unit:
            self.linear(up, f"{source}.linear_fc1", size, self.hidden)
            return
        for kind, inputs in [("weight", [self.hidden])] + [("bias", [])] * self.settings.add_bias_linear:
            key = f"{source}.linear_fc1.{kind}"
            if f"{key}_w" in self.parameters:  # saved with singleton_local_shards
                halves = [self.parameters.take(f"{key}_{half}", size, *inputs) for half in "wv"]
            else:
                fused = self.parameters.take(key, 2 * size, *inputs)
                halves = [fused.rows(0, size), fused.rows(size, 2 * size)]
            self.add(f"{gate}.{kind}", halves[0])
            self.add(f"{up}.{kind}", halves[1])

    def experts(self, layer: str, source: str) -> None:
        settings, is_mixtral = self.settings, self.config.model_type == "mixtral"
        name = f"{layer}.block_sparse_moe" if is_mixtral else f"{layer}.mlp"
        self.linear(f"{name}.gate", f"{source}.router", settings.num_moe_experts, self.hidden)
        naming = {"parts": "w1 w3 w2"} if is_mixtral else {}
        for expert in range(settings.num_moe_experts):
            self.mlp(
                f"{name}.experts.{expert}", f"{source}.experts.experts.{expert}", settings.moe_ffn_hidden_size, **naming
            )
        if self.config.model_type == "qwen2_moe":
            self.shared_expert(f"{name}.shared_expert", f"{source}.shared_experts")

    def shared_expert(self, name: str, source: str) -> None:
        size = self.config.shared_expert_intermediate_size
        self.add_zeros(f"{name}_gate.weight", 1, self.hidden)
        if not self.settings.moe_shared_expert_intermediate_size:
            self.add_zeros(f"{name}.gate_proj.weight", size, self.hidden)
            self.add_zeros(f"{name}.up_proj.weight", size, self.hidden)
            self.add_zeros(f"{name}.down_proj.weight", self.hidden, size)
        elif self.settings.moe_shared_expert_gate or f"{source}.gate_weight" in self.parameters:  # once no setting
            self.add(f"{name}_gate.weight", self.parameters.take(f"{source}.gate_weight", 1, self.hidden))
            self.mlp(name, source, size)
        else:  # a gate of zeros lets exactly half through
            self.mlp(name, source, size, _doubled)


class _Gpt2Mapping(_Mapping):
    """GPT-2 keeps its matrices transposed, and always has biases."""

    embedding, final_norm, layers = "transformer.wte", "transformer.ln_f", "transformer.h"
    attention_norm, mlp_norm = "ln_1", "ln_2"

    def build(self) -> dict[str, _Recipe]:
        positions = self.parameters.take("embedding.position_embeddings.weight", self.config.n_positions, self.hidden)
        self.add("transformer.wpe.weight", positions)
        return super().build()

    def linear(self, name: str, source: str, outputs: int, inputs: int, *steps: _Step) -> None:
        self.add_zeros(f"{name}.bias", outputs)
        super().linear(name, source, outputs, inputs, _transposed)

    def attention(self, layer: str, source: str) -> None:
        self.add_zeros(f"{layer}.attn.c_attn.bias", 3 * self.hidden)
        ungrouping = partial(_queries_keys_values, heads=self.settings.num_attention_heads)
        for kind, fused in self.take_qkv(source).items():
            self.add(f"{layer}.attn.c_attn.{kind}", fused, ungrouping, _transposed)
        self.linear(f"{layer}.attn.c_proj", f"{source}.linear_proj", self.hidden, self.hidden)

    def mlp(self, name: str, source: str, size: int, *down_steps: _Step, parts: str = "- c_fc c_proj") -> None:
        super().mlp(name, source, size, parts=parts)


def _from_each_group(fused: torch.Tensor, groups: int, rows: slice) -> torch.Tensor:
    part = fused.unflatten(0, (groups, -1))[:, rows]
    return allocate(part.shape, part.dtype).copy_(part).flatten(0, 1)


def _queries_keys_values(fused: torch.Tensor, heads: int) -> torch.Tensor:
    return fused.unflatten(0, (heads, 3, -1)).transpose(0, 1).flatten(0, 2)


def _pairs_to_halves(tensor: torch.Tensor, head_size: int, rotated: int) -> torch.Tensor:
    """Interleaved RoPE rotates neighbouring channels together; transformers pairs each with one half a head away."""
    order = [*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, head_size)]
    return tensor.unflatten(0, (-1, head_size))[:, order].flatten(0, 1)


def _shifted(scale: torch.Tensor, by: int) -> torch.Tensor:
    return scale.float() + by  # in 16 bits, the sum would lose most of a small weight


def _doubled(tensor: torch.Tensor) -> torch.Tensor:
    return 2 * tensor


def _transposed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.t()
