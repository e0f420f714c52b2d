"""The decoder's operations in plain PyTorch, written to be read: other backends are tested against them."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.protocol import BLOCK_SIZE, Batch
from engine.models.architecture import Architecture, Rope


def empty_cache(shape: Architecture, num_blocks: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    size = (len(shape.layers), 2, num_blocks * BLOCK_SIZE, shape.num_kv_heads, shape.head_size)
    return torch.empty(size, dtype=dtype, device=device)


class TorchOperations:
    def __init__(self, shape: Architecture, batch: Batch, cache: Tensor) -> None:
        self._shape, self._cache = shape, cache
        indices = partial(torch.tensor, dtype=torch.long, device=cache.device)
        self.tokens, self.logit_rows = indices(batch.tokens), indices(batch.logit_rows)
        self._positions = indices(batch.positions)
        slots = indices(batch.blocks)[:, None] * BLOCK_SIZE + indices(range(BLOCK_SIZE))
        # Each sequence's rows in the batch, and the cache slot of each of its positions so far.
        self._sequences = [
            (slice(start, end), slots[slice(*blocks)].flatten()[: batch.positions[end - 1] + 1])
            for (start, end), blocks in zip(pairwise(batch.token_starts), pairwise(batch.block_starts), strict=True)
        ]
        self._new_slots = torch.cat([own[self._positions[rows]] for rows, own in self._sequences])
        self._cos_sin = {rope: self._angles(rope) for rope in {layer.attention.rope for layer in shape.layers} if rope}

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor:
        return table[tokens]

    def add_and_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        return self._norm(residual if update is None else residual.add_(update), weight)

    def attend(self, index: int, qkv: Tensor, query_norm: Tensor | None, key_norm: Tensor | None) -> Tensor:
        shape, attention, cache = self._shape, self._shape.layers[index].attention, self._cache[index]
        heads = [shape.num_heads, shape.num_kv_heads, shape.num_kv_heads]
        query, key, value = qkv.unflatten(1, (-1, shape.head_size)).split(heads, 1)
        if query_norm is not None and key_norm is not None:
            query, key = self._norm(query, query_norm), self._norm(key, key_norm)
        if attention.rope is not None:
            query, key = self._rotate(query, attention.rope), self._rotate(key, attention.rope)
        cache[0, self._new_slots], cache[1, self._new_slots] = key, value
        return torch.cat([_attend(query[rows], cache[:, own], attention.window) for rows, own in self._sequences])

    def gated_silu(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, 1)
        return functional.silu(gate) * up

    def _angles(self, rope: Rope) -> list[Tensor]:
        angles = self._positions[:, None] * torch.tensor(rope.frequencies, device=self._cache.device)
        angles = angles.repeat(1, 2)[:, None]
        return [(values * rope.scale).to(self._cache.dtype) for values in (angles.cos(), angles.sin())]

    def _rotate(self, x: Tensor, rope: Rope) -> Tensor:
        (cos, sin), (first, second) = self._cos_sin[rope], x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return weight * functional.rms_norm(x.float(), x.shape[-1:], eps=self._shape.norm_epsilon).to(x.dtype)


def _attend(query: Tensor, history: Tensor, window: int) -> Tensor:
    keys, values = history.transpose(1, 2)[:, None]
    seen = torch.arange(keys.shape[2], device=query.device)
    distance = seen[-len(query) :, None] - seen
    visible = (distance >= 0) & (distance < (window or len(seen)))
    mixed = functional.scaled_dot_product_attention(
        query.transpose(0, 1)[None], keys, values, attn_mask=visible, enable_gqa=True
    )
    return mixed[0].transpose(0, 1).flatten(1)
