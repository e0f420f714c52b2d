"""Our decoder in Python. The torch and cuda backends each supply the operations between its matrix products."""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from engine.models.linear import Linear
from engine.models.weights import DecoderWeights


class Operations(Protocol):
    """Those of one forward pass: they know its positions and the KV cache."""

    tokens: Tensor
    logit_rows: Tensor

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor: ...

    def add_and_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        """Adds `update` to `residual` in place, and returns the norm of the sum."""

    def attend(self, index: int, qkv: Tensor, query_norm: Tensor | None, key_norm: Tensor | None) -> Tensor:
        """Caches layer `index`'s keys and values, and attends as that layer's `Attention` says."""

    def gated_silu(self, gate_and_up: Tensor) -> Tensor: ...


class Decoder:
    """Nothing here reads a tensor's values on the host, so a CUDA graph can record it."""

    def __init__(self, weights: DecoderWeights, device: torch.device, dtype: torch.dtype) -> None:
        self._shard, self._device, self._dtype = weights.shard, device, dtype
        self._embedding = self._place(weights.embedding().widened().weight)
        self._head = self._embedding if weights.architecture.tied_head else self._place(weights.head().widened().weight)
        self._final_norm = self._place(weights.final_norm())
        self._layers = [
            (
                {role: self._place(norm) for role, norm in layer.norms.items()},
                {role: self._product(parts) for role, parts in layer.linears.items()},
            )
            for layer in map(weights.layer, range(len(weights.architecture.layers)))
        ]

    def forward(self, operations: Operations) -> Tensor:
        """The final hidden state of the rows that need logits."""
        residual = self._shard.embed(partial(operations.embed, self._embedding), operations.tokens)
        update = None
        for index, (norms, linears) in enumerate(self._layers):
            x = operations.add_and_norm(residual, update, norms["attention_norm"])
            x = operations.attend(index, linears["qkv"](x), norms.get("query_norm"), norms.get("key_norm"))
            update = self._shard.sum(linears["output"](x))
            x = operations.add_and_norm(residual, update, norms["mlp_norm"])
            update = self._shard.sum(linears["down"](operations.gated_silu(linears["gate_up"](x))))
        return operations.add_and_norm(residual, update, self._final_norm).index_select(0, operations.logit_rows)

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        return self._shard.logits(hidden, self._head, out)

    def _product(self, parts: list[Linear]) -> partial[Tensor]:
        """Parts that share an input become one matrix."""
        parts = [part.widened() for part in parts]
        biases = [torch.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts]
        bias = None if all(part.bias is None for part in parts) else self._place(*biases)
        return partial(functional.linear, weight=self._place(*(part.weight for part in parts)), bias=bias)

    def _place(self, *parts: Tensor) -> Tensor:
        """Copies straight into place: temporaries on the device would leave holes between the weights."""
        sizes = [len(part) for part in parts]
        joined = torch.empty(sum(sizes), *parts[0].shape[1:], dtype=self._dtype, device=self._device)
        for target, part in zip(joined.split(sizes), parts, strict=True):
            target.copy_(part)
        return joined
