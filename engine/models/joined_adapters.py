"""How the Python decoder holds adapters: the ranks of all of them follow each other in one pair of matrices.

So a step with any mix of adapters takes the same two products, which a CUDA graph can record.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from engine.models.architecture import Architecture
from engine.models.lora import Lora
from engine.models.matrices import Matrices
from engine.models.shard import Shard


class JoinedFactors(NamedTuple):
    down: Tensor  # [inputs, ranks]
    up: Tensor  # [ranks, outputs]
    owners: Tensor  # [ranks]: the adapter's id

    def add_to(self, product: Tensor, x: Tensor, adapters: Tensor) -> None:
        product.addmm_((x @ self.down).masked_fill_(adapters[:, None] != self.owners, 0), self.up)


def join_adapters(
    adapters: Mapping[int, Lora], whole: Architecture, shard: Shard, matrices: Matrices
) -> dict[tuple[int, str], JoinedFactors]:
    """By layer and role."""
    joined = {}
    for index, layers in enumerate(zip(*(lora.layers(whole, shard) for lora in adapters.values()), strict=True)):
        parts = defaultdict(list)
        for adapter, layer in zip(adapters, layers, strict=True):
            for role, (down, ups) in layer.items():
                parts[role].append((down, torch.cat(ups).T, torch.full([len(down)], adapter, dtype=torch.int32)))
        for role, own in parts.items():
            down, up, owners = (torch.cat(each).to(matrices.device) for each in zip(*own, strict=True))
            joined[index, role] = JoinedFactors(down.to(matrices.dtype).T, up.to(matrices.dtype), owners)
    return joined
