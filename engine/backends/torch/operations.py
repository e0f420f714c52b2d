"""The decoder's operations in plain PyTorch, written to be read: other backends are tested against them."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.protocol import BLOCK_SIZE, Batch
from engine.models.architecture import Architecture, Attention, Experts, Rope
from engine.models.matrices import Matrix


def empty_cache(shape: Architecture, num_blocks: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    size = (shape.cache_layout.layers_per_block, 2, num_blocks * BLOCK_SIZE, shape.num_kv_heads, shape.head_size)
    return torch.empty(size, dtype=dtype, device=device)


class TorchOperations:
    def __init__(self, shape: Architecture, batch: Batch, cache: Tensor) -> None:
        self._shape, self._cache, self._layout = shape, cache, shape.cache_layout
        indices = partial(torch.tensor, dtype=torch.long, device=cache.device)
        self.tokens, self.logit_rows = indices(batch.tokens), indices(batch.logit_rows)
        self.adapters = indices(batch.token_adapters())
        self._positions = indices(batch.positions)
        slots, groups = indices(batch.blocks)[:, None] * BLOCK_SIZE + indices(range(BLOCK_SIZE)), self._layout.windows
        # For each group of layers: each sequence's rows in the batch, and the cache slots of the positions they see.
        self._sequences: list[list[tuple[slice, Tensor]]] = [[] for _ in groups]
        for (start, end), (first, last) in zip(pairwise(batch.token_starts), pairwise(batch.block_starts), strict=True):
            for group, window in enumerate(groups):
                seen = slice(max(0, batch.positions[start] + 1 - window) if window else 0, batch.positions[end - 1] + 1)
                own = slots[first + group : last : len(groups)].flatten()
                self._sequences[group].append((slice(start, end), own[seen]))
        self._new_slots = [torch.cat([own[rows.start - rows.stop :] for rows, own in each]) for each in self._sequences]
        self._cos_sin = {rope: self._angles(rope) for rope in {layer.attention.rope for layer in shape.layers} if rope}

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor:
        return table[tokens]

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        return matrix.product(x)

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, update_norm: Tensor | None, norm: Tensor | None
    ) -> Tensor:
        if update is not None:
            residual.add_(self._norm(update, update_norm), alpha=self._shape.residual_scale)
        return self._norm(residual, norm)

    def mean_squares(self, qkv: Tensor) -> Tensor:
        return torch.stack([part.float().square().mean((1, 2)) for part in self._heads(qkv)[:2]], 1)

    def attend(self, index: int, qkv: Tensor, vectors: dict[str, Tensor], mean_squares: Tensor | None) -> Tensor:
        attention, sinks = self._shape.layers[index].attention, vectors.get("sinks")
        group, cache = self._layout.groups[index], self._cache[self._layout.slots[index]]
        query, key, value = self._heads(qkv)
        if mean_squares is None:
            query, key = self._norm(query, vectors.get("query_norm")), self._norm(key, vectors.get("key_norm"))
        else:
            query_scale, key_scale = (mean_squares.T[..., None, None] + self._shape.norm_epsilon).rsqrt()
            query = (query * query_scale * vectors["query_norm"].view(query.shape[1:])).to(qkv.dtype)
            key = (key * key_scale * vectors["key_norm"].view(key.shape[1:])).to(qkv.dtype)
        if attention.rope is not None:
            query, key = self._rotate(query, attention.rope), self._rotate(key, attention.rope)
        if scaling := attention.length_scaling:
            factors = 1 + scaling.rate * torch.log1p(self._positions // scaling.period)
            query = query * factors[:, None, None].to(query.dtype)
        cache[0, self._new_slots[group]], cache[1, self._new_slots[group]] = key, value
        return torch.cat(
            [_attend(query[rows], cache[:, own], attention, sinks) for rows, own in self._sequences[group]]
        )

    def activate(self, gate_and_up: Tensor) -> Tensor:
        activation, (gate, up) = self._shape.activation, gate_and_up.float().chunk(2, 1)
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        opening = torch.sigmoid(gate * (activation.slope + activation.cubic * gate * gate))
        return (gate * opening * (up + activation.up_offset)).to(gate_and_up.dtype)

    def mix_experts(
        self, experts: Experts, x: Tensor, rows: slice, logits: Tensor, gate_up: Matrix, down: Matrix
    ) -> Tensor:
        logits = logits[:, : experts.count].float()
        best, picked = (ranked[:, : experts.per_token] for ranked in logits.sort(descending=True, stable=True))
        weights = best.softmax(1) if experts.normalized else logits.softmax(1).gather(1, picked)
        results = x.new_empty(*picked.shape, x.shape[1])
        for expert in picked.unique().tolist():
            own, ranks = torch.where(picked == expert)
            results[own, ranks] = down.product(self.activate(gate_up.product(x[own], expert)), expert)
        return (results * weights[..., None]).sum(1).to(x.dtype)

    def _heads(self, qkv: Tensor) -> list[Tensor]:
        shape = self._shape
        return qkv.unflatten(1, (-1, shape.head_size)).split([shape.num_heads, *[shape.num_kv_heads] * 2], 1)

    def _angles(self, rope: Rope) -> list[Tensor]:
        angles = self._positions[:, None] * torch.tensor(rope.frequencies, device=self._cache.device)
        return [(values[:, None] * rope.scale).to(self._cache.dtype) for values in (angles.cos(), angles.sin())]

    def _rotate(self, x: Tensor, rope: Rope) -> Tensor:
        (cos, sin), pairs = self._cos_sin[rope], len(rope.frequencies)
        first, second, rest = x.tensor_split([pairs, 2 * pairs], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def _norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return x
        return (weight * functional.rms_norm(x.float(), x.shape[-1:], eps=self._shape.norm_epsilon)).to(x.dtype)


def _attend(query: Tensor, history: Tensor, attention: Attention, sinks: Tensor | None) -> Tensor:
    query, (keys, values) = query.transpose(0, 1), history.transpose(1, 2)  # heads first
    seen = torch.arange(keys.shape[1], device=query.device)
    distance = seen[-query.shape[1] :, None] - seen
    visible = (distance >= 0) & (distance < (attention.window or len(seen)))
    if not attention.soft_cap and sinks is None:
        (mixed,) = functional.scaled_dot_product_attention(
            query[None], keys[None], values[None], attn_mask=visible, scale=attention.scale, enable_gqa=True
        )
        return mixed.transpose(0, 1).flatten(1)
    scores = (query.unflatten(0, (len(keys), -1)).float() @ keys[:, None].float().mT).flatten(0, 1) * attention.scale
    if attention.soft_cap:
        scores = attention.soft_cap * torch.tanh(scores / attention.soft_cap)
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(2, keepdim=True)
    weights = (scores - (total if sinks is None else total.logaddexp(sinks[:, None, None]))).exp()
    mixed = weights.unflatten(0, (len(keys), -1)) @ values[:, None].float()
    return mixed.flatten(0, 1).transpose(0, 1).flatten(1).to(query.dtype)
