"""Our decoder in Python. The torch and cuda backends each supply its operations, and hold its matrices their way."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from engine.models.architecture import Experts, QkNorm
from engine.models.joined_adapters import JoinedFactors, join_adapters
from engine.models.lora import Lora
from engine.models.matrices import Matrices, Matrix
from engine.models.weights import DecoderWeights


class Operations(Protocol):
    """Those of one forward pass: they know its positions and the KV cache. Norms and sinks are in float32."""

    tokens: Tensor
    logit_rows: Tensor
    adapters: Tensor  # for each token an id or 0; empty if none has one

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor: ...

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, update_norm: Tensor | None, norm: Tensor | None
    ) -> Tensor:
        """Adds `update` to `residual` in place, after its norm and the residual scale. Returns the sum's norm."""

    def mean_squares(self, qkv: Tensor) -> Tensor:
        """[tokens, 2] in float32: of each token's queries, and of its keys."""

    def attend(self, index: int, qkv: Tensor, vectors: dict[str, Tensor], mean_squares: Tensor | None) -> Tensor:
        """Caches layer `index`'s keys and values, and attends as that layer's `Attention` says.

        `vectors` has any "query_norm", "key_norm" and "sinks". Norms of whole projections come with `mean_squares`.
        """

    def activate(self, gate_and_up: Tensor) -> Tensor: ...

    def mix_experts(
        self, experts: Experts, x: Tensor, rows: slice, logits: Tensor, gate_up: Matrix, down: Matrix
    ) -> Tensor:
        """For some rows of the step, the weighted sum of the experts that `logits` pick, without the shared one."""


class _Layer(NamedTuple):
    vectors: dict[str, Tensor]
    matrices: dict[str, Matrix]  # "gate_up" and "down" are a dense MLP's, or a shared expert's
    experts: Sequence[Matrix]  # their gate_up and down


class _Residual:
    """The residual stream, in pieces of rows. While the shards sum one piece's update, they work on another piece."""

    def __init__(self, operations: Operations, stream: Tensor, pieces: list[slice]) -> None:
        self._operations, self._pieces = operations, [stream[rows] for rows in pieces]
        self._updates: Sequence[Callable[[], Tensor | None]] = [lambda: None] * len(pieces)
        self._update_norm: Tensor | None = None

    def add(self, updates: Sequence[Callable[[], Tensor]], norm: Tensor | None) -> None:
        self._updates, self._update_norm = updates, norm

    def normed(self, norm: Tensor | None) -> Iterator[Tensor]:
        """Waits for a piece's update only when that piece is taken."""
        for piece, update in zip(self._pieces, self._updates, strict=True):
            yield self._operations.add_and_norm(piece, update(), self._update_norm, norm)


class Decoder:
    """Nothing here reads a tensor's values on the host, so a CUDA graph can record it."""

    def __init__(self, weights: DecoderWeights, matrices: Matrices) -> None:
        self._shard, self._shape = weights.shard, weights.shard.narrow(weights.architecture)
        self._whole_shape, self._matrices = weights.architecture, matrices
        self.adapters: dict[tuple[int, str], JoinedFactors] = {}
        self._embedding = matrices.table(weights.embedding())
        self._head = self._embedding if weights.architecture.tied_head else matrices.table(weights.head())
        self._final_norm = weights.final_norm().to(matrices.device)
        self._layers = [self._load_layer(weights, index, matrices) for index in range(len(self._shape.layers))]

    def use_adapters(self, adapters: Mapping[int, Lora]) -> None:
        self.adapters = join_adapters(adapters, self._whole_shape, self._shard, self._matrices)

    def forward(self, operations: Operations) -> Tensor:
        """The final hidden state of the rows that need logits."""
        embedded = self._shard.embed(partial(operations.embed, self._embedding), operations.tokens)
        if self._shape.embedding_scale != 1:
            embedded *= self._shape.embedding_scale
        pieces = self._shard.pieces(len(embedded))
        residual, start_sum = _Residual(operations, embedded, pieces), partial(self._shard.start_sum, len(pieces) > 1)
        for index, (vectors, *_) in enumerate(self._layers):
            inputs = residual.normed(vectors.get("attention_norm"))
            multiply = partial(self._multiply, operations, index)
            qkv = [multiply("qkv", *piece) for piece in zip(inputs, pieces, strict=True)]
            mixed = self._attend(operations, index, _joined(qkv))
            updates = [start_sum(multiply("output", mixed[rows], rows)) for rows in pieces]
            residual.add(updates, vectors.get("attention_post_norm"))

            inputs = residual.normed(vectors.get("mlp_norm"))
            updates = [start_sum(self._mlp(operations, index, *piece)) for piece in zip(inputs, pieces, strict=True)]
            residual.add(updates, vectors.get("mlp_post_norm"))
        return _joined(list(residual.normed(self._final_norm))).index_select(0, operations.logit_rows)

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        logits, cap = self._shard.logits(hidden, self._head, out), self._shape.logit_soft_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _multiply(self, operations: Operations, index: int, role: str, x: Tensor, rows: slice) -> Tensor:
        product = operations.multiply(x, self._layers[index].matrices[role])
        if (factors := self.adapters.get((index, role))) and len(operations.adapters):
            factors.add_to(product, x, operations.adapters[rows])
        return product

    def _attend(self, operations: Operations, index: int, qkv: Tensor) -> Tensor:
        mean_squares = None
        if self._shape.layers[index].attention.qk_norm is QkNorm.PROJECTION:  # which spans the heads of every shard
            mean_squares = self._shard.mean(operations.mean_squares(qkv))
        return operations.attend(index, qkv, self._layers[index].vectors, mean_squares)

    def _mlp(self, operations: Operations, index: int, x: Tensor, rows: slice) -> Tensor:
        mlp, (_, matrices, experts) = self._shape.layers[index].mlp, self._layers[index]

        def dense() -> Tensor:
            gated = operations.activate(self._multiply(operations, index, "gate_up", x, rows))
            return self._multiply(operations, index, "down", gated, rows)

        if not isinstance(mlp, Experts):
            return dense()
        logits = operations.multiply(x, matrices["router"])
        mixed = operations.mix_experts(mlp, x, rows, logits, *experts)
        return mixed.addcmul_(logits[:, mlp.count :].sigmoid(), dense()) if mlp.shared_size else mixed

    def _load_layer(self, weights: DecoderWeights, index: int, matrices: Matrices) -> _Layer:
        mlp, (vectors, linears, mlps) = self._shape.layers[index].mlp, weights.layer(index)
        experts = matrices.experts(islice(mlps, mlp.count), mlp.count) if isinstance(mlp, Experts) else []
        for dense in mlps:
            linears |= dense._asdict()
        return _Layer(
            {role: vector.to(matrices.device, copy=True) for role, vector in vectors.items()},
            {role: matrices.dense(role, parts) for role, parts in linears.items()},
            experts,
        )


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
