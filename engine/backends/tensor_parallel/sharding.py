"""Which part of the weights a rank holds, and the collectives that join the parts.

A rank has some attention heads, some of each MLP's neurons and some of the vocabulary. So a layer
needs two sums over the ranks, and the rest of the decoder runs as it does on a narrower model.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import distributed
from torch.nn import functional

from engine.models.architecture import Architecture, DenseMlp, Experts
from engine.models.shard import Shard

# With fewer rows, a product waits for its weights, and two pieces would read them twice.
MIN_PIECE_ROWS = 256
_ROW_ALIGNMENT = 16  # keeps a piece's address aligned as the kernels were compiled for


def check_size(shape: Architecture, size: int) -> None:
    """Past one KV head per rank, several ranks hold the same one."""
    heads, kv_heads = shape.num_heads, shape.num_kv_heads
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if size not in sizes:
        raise ValueError(
            f"tensor_parallel_size={size} does not divide this model's {heads} attention heads and "
            f"{kv_heads} KV heads; use one of {', '.join(map(str, sizes))}"
        )


def _share(count: int, rank: int, size: int) -> range:
    return range(count * rank // size, count * (rank + 1) // size)


def _sum(partial: torch.Tensor) -> torch.Tensor:
    distributed.all_reduce(partial)
    return partial


class RankShard(Shard):
    """Its parts are views of tensors that are mapped from their files, so a rank copies only its own."""

    def __init__(self, whole: Architecture, rank: int, size: int) -> None:
        self._whole, self._rank, self._size = whole, rank, size
        self._kv_heads = max(1, whole.num_kv_heads // size)
        self._tokens = _share(whole.vocab_size, rank, size)
        self._least_piece = MIN_PIECE_ROWS * whole.parameters // whole.active_parameters  # experts share the rows
        self._widths = [len(_share(whole.vocab_size, each, size)) for each in range(size)]

    def narrow(self, whole: Architecture) -> Architecture:
        layers = (replace(layer, mlp=self._narrow_mlp(layer.mlp)) for layer in whole.layers)
        heads = whole.num_heads // self._size
        return replace(whole, num_heads=heads, num_kv_heads=self._kv_heads, layers=tuple(layers))

    def _narrow_mlp(self, mlp: DenseMlp | Experts) -> DenseMlp | Experts:
        if isinstance(mlp, Experts):
            mlp = replace(mlp, shared_size=len(self.share("mlp", mlp.shared_size)))
        return replace(mlp, size=len(self.share("mlp", mlp.size)))

    def share(self, dimension: str, size: int) -> range:
        if dimension == "keys":
            first = self._whole.num_kv_heads * self._rank // self._size
            return range(first * self._whole.head_size, (first + self._kv_heads) * self._whole.head_size)
        return _share(size, self._rank, self._size)

    def embed(self, look_up: Callable[[torch.Tensor], torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
        foreign = (tokens < self._tokens.start) | (tokens >= self._tokens.stop)
        rows = look_up((tokens - self._tokens.start).masked_fill(foreign, 0))
        return _sum(rows.masked_fill(foreign[:, None], 0))

    def pieces(self, rows: int) -> list[slice]:
        half = rows // (2 * _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        return [slice(rows)] if half < self._least_piece else [slice(half), slice(half, rows)]

    def start_sum(self, overlapped: bool, partial: torch.Tensor) -> Callable[[], torch.Tensor]:
        """An overlapped sum runs on NCCL's own stream. There the GPU waits for it, and the host does not."""
        work = distributed.all_reduce(partial, async_op=overlapped)

        def wait() -> torch.Tensor:
            if overlapped:
                work.wait()
            return partial

        return wait

    def mean(self, own: torch.Tensor) -> torch.Tensor:
        return _sum(own) / self._size

    def logits(self, hidden: torch.Tensor, head: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        own = functional.pad(super().logits(hidden, head), (0, max(self._widths) - len(head)))
        parts = [torch.empty_like(own) for _ in self._widths]
        distributed.all_gather(parts, own)  # which needs parts of one size
        return torch.cat([part[:, :width] for part, width in zip(parts, self._widths, strict=True)], 1, out=out)
