"""Which part of the weights a rank holds, and the collectives that join the parts.

A rank has some attention heads, some of the MLP's neurons and some of the vocabulary. So a layer
needs two sums over the ranks, and the rest of the decoder runs as it does on a narrower model.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import distributed
from torch.nn import functional

from engine.models.architecture import Architecture
from engine.models.shard import Shard
from engine.models.weights import DecoderWeights, LayerWeights, Linear


def check_size(shape: Architecture, size: int) -> None:
    """Past one KV head per rank, several ranks hold the same one."""
    heads, kv_heads = shape.num_heads, shape.num_kv_heads
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if size not in sizes:
        raise ValueError(
            f"tensor_parallel_size={size} does not divide this model's {heads} attention heads and "
            f"{kv_heads} KV heads; use one of {', '.join(map(str, sizes))}"
        )


def _share(count: int, rank: int, size: int) -> slice:
    return slice(count * rank // size, count * (rank + 1) // size)


class RankShard(Shard):
    def __init__(self, rank: int, size: int, vocab_size: int) -> None:
        shares = [_share(vocab_size, each, size) for each in range(size)]
        self.tokens = shares[rank]
        self._widths = [share.stop - share.start for share in shares]

    def embed(self, look_up: Callable[[torch.Tensor], torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
        foreign = (tokens < self.tokens.start) | (tokens >= self.tokens.stop)
        rows = look_up((tokens - self.tokens.start).masked_fill(foreign, 0))
        return self.sum(rows.masked_fill(foreign[:, None], 0))

    def sum(self, partial: torch.Tensor) -> torch.Tensor:
        distributed.all_reduce(partial)
        return partial

    def logits(self, hidden: torch.Tensor, head: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        own = functional.pad(super().logits(hidden, head), (0, max(self._widths) - len(head)))
        parts = [torch.empty_like(own) for _ in self._widths]
        distributed.all_gather(parts, own)  # which needs parts of one size
        return torch.cat([part[:, :width] for part, width in zip(parts, self._widths, strict=True)], 1, out=out)


class ShardedWeights(DecoderWeights):
    """Views of tensors that are mapped from their files, so a rank copies only its own part."""

    shard: RankShard

    def __init__(self, whole: DecoderWeights, rank: int, size: int) -> None:
        shape = whole.architecture
        self._whole, self._rank = whole, rank
        self.shard = RankShard(rank, size, shape.vocab_size)
        heads, kv_heads = shape.num_heads // size, max(1, shape.num_kv_heads // size)
        first_kv_head = shape.num_kv_heads * rank // size
        self._queries = _share(shape.num_heads * shape.head_size, rank, size)
        self._keys = slice(first_kv_head * shape.head_size, (first_kv_head + kv_heads) * shape.head_size)
        self._neurons = _share(shape.mlp_size, rank, size)
        mlp_size = self._neurons.stop - self._neurons.start
        self.architecture = replace(shape, num_heads=heads, num_kv_heads=kv_heads, mlp_size=mlp_size)

    def embedding(self) -> torch.Tensor:
        return self._whole.embedding()[self.shard.tokens]

    def head(self) -> torch.Tensor | None:
        return None if (head := self._whole.head()) is None else head[self.shard.tokens]

    def final_norm(self) -> torch.Tensor:
        return self._whole.final_norm()

    def layer(self, index: int) -> LayerWeights:
        layer = self._whole.layer(index)
        return replace(
            layer,
            query=self._outputs(layer.query, self._queries),
            key=self._outputs(layer.key, self._keys),
            value=self._outputs(layer.value, self._keys),
            output=self._inputs(layer.output, self._queries),
            gate=self._outputs(layer.gate, self._neurons),
            up=self._outputs(layer.up, self._neurons),
            down=self._inputs(layer.down, self._neurons),
        )

    @staticmethod
    def _outputs(whole: Linear, own: slice) -> Linear:
        return Linear(whole.weight[own], None if whole.bias is None else whole.bias[own])

    def _inputs(self, whole: Linear, own: slice) -> Linear:
        """The ranks' results are summed, so only one of them adds the bias."""
        return Linear(whole.weight[:, own], whole.bias if self._rank == 0 else None)
