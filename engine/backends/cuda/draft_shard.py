"""Models of one family pad the same vocabulary to different sizes, so a draft model's is cut or padded to fit."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch.nn import functional

from engine.models.architecture import Architecture
from engine.models.weights import Shard


class DraftShard(Shard):
    def __init__(self, own_size: int, size: int) -> None:
        self._kept, self._size = min(own_size, size), size

    def narrow(self, whole: Architecture) -> Architecture:
        return replace(whole, vocab_size=self._size)

    def share(self, dimension: str, size: int) -> range:
        return range(self._kept if dimension == "vocabulary" else size)

    def embed(self, look_up: Callable[[torch.Tensor], torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
        return look_up(tokens if self._kept == self._size else tokens.clamp(max=self._kept - 1))

    def logits(self, hidden: torch.Tensor, head: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        if self._kept == self._size:
            return super().logits(hidden, head, out)
        lowest = torch.finfo(hidden.dtype).min  # the sampler takes infinity for an overflow
        padded = functional.pad(super().logits(hidden, head), (0, self._size - self._kept), value=lowest)
        return padded if out is None else out.copy_(padded)
