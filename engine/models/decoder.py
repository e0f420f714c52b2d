"""Our decoder in Python. The torch and cuda backends each supply the operations between its matrix products."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from engine.models.architecture import DenseMlp, Experts, QkNorm
from engine.models.linear import Linear
from engine.models.weights import DecoderWeights, Mlp

Product = Callable[[Tensor], Tensor]


class Stack(NamedTuple):
    """One matrix of each expert."""

    weight: Tensor  # [experts, outputs, inputs]
    bias: Tensor | None


class Operations(Protocol):
    """Those of one forward pass: they know its positions and the KV cache. Norms and sinks are in float32."""

    tokens: Tensor
    logit_rows: Tensor

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor: ...

    def add_and_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        """Adds `update` to `residual` in place, and returns the norm of the sum."""

    def attend(
        self, index: int, qkv: Tensor, query_norm: Tensor | None, key_norm: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        """Caches layer `index`'s keys and values, and attends as that layer's `Attention` says. Norms are per head."""

    def activate(self, gate_and_up: Tensor) -> Tensor: ...

    def mix_experts(self, experts: Experts, x: Tensor, logits: Tensor, gate_up: Stack, down: Stack) -> Tensor:
        """The weighted sum of the experts that the router's `logits` pick for each row, without the shared one."""


class _Layer(NamedTuple):
    vectors: dict[str, Tensor]
    products: dict[str, Product]  # "gate_up" and "down" are a dense MLP's, or a shared expert's
    stacks: list[Stack]  # the experts' gate_up and down


class Decoder:
    """Nothing here reads a tensor's values on the host, so a CUDA graph can record it."""

    def __init__(self, weights: DecoderWeights, device: torch.device, dtype: torch.dtype) -> None:
        self._shard, self._device, self._dtype = weights.shard, device, dtype
        self._shape = weights.shard.narrow(weights.architecture)
        self._embedding = self._place(weights.embedding().widened().weight)
        self._head = self._embedding if weights.architecture.tied_head else self._place(weights.head().widened().weight)
        self._final_norm = weights.final_norm().to(device)
        self._layers = [self._load_layer(weights, index) for index in range(len(self._shape.layers))]

    def forward(self, operations: Operations) -> Tensor:
        """The final hidden state of the rows that need logits."""
        residual = self._shard.embed(partial(operations.embed, self._embedding), operations.tokens)
        if self._shape.embedding_scale != 1:
            residual *= self._shape.embedding_scale
        update = None
        for index, layer in enumerate(self._layers):
            for part, name in ((self._attention, "attention"), (self._mlp, "mlp")):
                if self._shape.pre_norm:
                    x = operations.add_and_norm(residual, update, layer.vectors[f"{name}_norm"])
                else:
                    x = residual if update is None else residual.add_(update)
                update = self._shard.sum(part(operations, index, x))
                if self._shape.post_norm:
                    update = operations.add_and_norm(update, None, layer.vectors[f"{name}_post_norm"])
                if self._shape.residual_scale != 1:
                    update *= self._shape.residual_scale
        return operations.add_and_norm(residual, update, self._final_norm).index_select(0, operations.logit_rows)

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        logits, cap = self._shard.logits(hidden, self._head, out), self._shape.logit_soft_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _attention(self, operations: Operations, index: int, x: Tensor) -> Tensor:
        vectors, products, _ = self._layers[index]
        qkv, query_norm, key_norm = products["qkv"](x), vectors.get("query_norm"), vectors.get("key_norm")
        if self._shape.layers[index].attention.qk_norm is QkNorm.PROJECTION:
            self._norm_projections(qkv, vectors["query_norm"], vectors["key_norm"])
            query_norm = key_norm = None
        return products["output"](operations.attend(index, qkv, query_norm, key_norm, vectors.get("sinks")))

    def _norm_projections(self, qkv: Tensor, query_norm: Tensor, key_norm: Tensor) -> None:
        """In place. These norms span the heads of every shard."""
        queries, keys, _ = qkv.split([len(query_norm), len(key_norm), len(key_norm)], 1)
        squares = torch.stack([part.float().square().mean(1, keepdim=True) for part in (queries, keys)])
        scales = (self._shard.mean(squares) + self._shape.norm_epsilon).rsqrt()
        queries *= scales[0] * query_norm
        keys *= scales[1] * key_norm

    def _mlp(self, operations: Operations, index: int, x: Tensor) -> Tensor:
        mlp, (_, products, stacks) = self._shape.layers[index].mlp, self._layers[index]
        if isinstance(mlp, DenseMlp):
            return products["down"](operations.activate(products["gate_up"](x)))
        logits = products["router"](x)
        mixed = operations.mix_experts(mlp, x, logits[:, : mlp.count], *stacks)
        if mlp.shared_size:
            mixed += logits[:, mlp.count :].sigmoid() * products["down"](operations.activate(products["gate_up"](x)))
        return mixed

    def _load_layer(self, weights: DecoderWeights, index: int) -> _Layer:
        mlp, (vectors, linears, mlps) = self._shape.layers[index].mlp, weights.layer(index)
        stacks = self._stacks(islice(mlps, mlp.count), mlp.count) if isinstance(mlp, Experts) else []
        for dense in mlps:
            linears |= dense._asdict()
        return _Layer(
            {role: vector.to(self._device, copy=True) for role, vector in vectors.items()},
            {role: self._product(parts) for role, parts in linears.items()},
            stacks,
        )

    def _product(self, parts: list[Linear]) -> Product:
        """Parts that share an input become one matrix."""
        parts = [part.widened() for part in parts]
        bias = None if (joined := _joined_bias(parts)) is None else self._place(joined)
        return partial(functional.linear, weight=self._place(*(part.weight for part in parts)), bias=bias)

    def _stacks(self, mlps: Iterable[Mlp], count: int) -> list[Stack]:
        stacks: list[Stack] = []
        for expert, mlp in enumerate(mlps):
            for role, stored in enumerate(mlp):
                parts = [part.widened() for part in stored]
                weight, bias = torch.cat([part.weight for part in parts]), _joined_bias(parts)
                if expert == 0:
                    empty = partial(torch.empty, count, dtype=self._dtype, device=self._device)
                    stacks.append(Stack(empty(*weight.shape), None if bias is None else empty(len(bias))))
                stacks[role].weight[expert] = weight
                if (biases := stacks[role].bias) is not None:
                    biases[expert] = 0 if bias is None else bias
        return stacks

    def _place(self, *parts: Tensor) -> Tensor:
        """Copies straight into place: temporaries on the device would leave holes between the weights."""
        sizes = [len(part) for part in parts]
        joined = torch.empty(sum(sizes), *parts[0].shape[1:], dtype=self._dtype, device=self._device)
        for target, part in zip(joined.split(sizes), parts, strict=True):
            target.copy_(part)
        return joined


def _joined_bias(parts: list[Linear]) -> Tensor | None:
    if all(part.bias is None for part in parts):
        return None
    return torch.cat([torch.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts])
