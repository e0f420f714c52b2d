"""The part of a model that one decoder holds, and the operations that join the parts."""

from collections.abc import Callable

import torch

from engine.models.architecture import Architecture


class Shard:
    """The whole model. Tensor parallelism overrides each method."""

    def narrow(self, whole: Architecture) -> Architecture:
        """As this shard's KV cache and kernels see the model."""
        return whole

    def share(self, dimension: str, size: int) -> slice:
        """This shard's part of a dimension that `weights.py` names."""
        return slice(0, size)

    def embed(self, look_up: Callable[[torch.Tensor], torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
        """`look_up` takes row numbers in this shard's own embedding."""
        return look_up(tokens)

    def sum(self, partial: torch.Tensor) -> torch.Tensor:
        """Completes a projection whose inputs are divided among the shards."""
        return partial

    def logits(self, hidden: torch.Tensor, head: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return torch.mm(hidden, head.T, out=out)
