"""The places where a decoder that holds part of a model meets the other parts."""

from collections.abc import Callable

import torch


class Shard:
    """The whole model, so there is nobody to meet. Tensor parallelism overrides each method."""

    def embed(self, look_up: Callable[[torch.Tensor], torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
        """`look_up` takes row numbers in this shard's own embedding."""
        return look_up(tokens)

    def sum(self, partial: torch.Tensor) -> torch.Tensor:
        """Completes a projection whose inputs are divided among the shards."""
        return partial

    def logits(self, hidden: torch.Tensor, head: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return torch.mm(hidden, head.T, out=out)
