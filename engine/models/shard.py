"""The part of a model that one decoder holds."""

from collections.abc import Callable

import torch

from engine.models.architecture import Architecture


class Shard:
    """Here, all of the model. Tensor parallelism overrides each method."""

    def narrow(self, whole: Architecture) -> Architecture:
        """As this shard's KV cache and kernels see the model."""
        return whole

    def share(self, dimension: str, size: int) -> range:
        """This shard's part of the vocabulary, the queries, keys or heads, or an MLP."""
        return range(size)

    def embed(self, look_up: Callable[[torch.Tensor], torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
        """`look_up` takes row numbers in this shard's own embedding."""
        return look_up(tokens)

    def pieces(self, rows: int) -> list[slice]:
        """The runs of a step's rows that take turns, so that one's sum overlaps with another's products."""
        return [slice(rows)]

    def start_sum(self, overlapped: bool, partial: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Completes a projection whose inputs are divided among the shards. The returned function waits for that."""
        return lambda: partial

    def mean(self, own: torch.Tensor) -> torch.Tensor:
        """Over the shards."""
        return own

    def logits(self, hidden: torch.Tensor, head: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return torch.mm(hidden, head.T, out=out)
