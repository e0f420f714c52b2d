"""Our decoder in plain PyTorch, written to be read: other backends are tested against it."""

from dataclasses import dataclass, fields

import torch
from torch.nn import functional

from engine.backends.protocol import BLOCK_SIZE, Batch
from engine.models.weights import DecoderWeights, LayerWeights, Linear


@dataclass
class _Sequence:
    rows: slice  # its tokens in the batch
    slots: torch.Tensor  # the cache slot of each position so far


def _linear(x: torch.Tensor, layer: Linear) -> torch.Tensor:
    return functional.linear(x, layer.weight, layer.bias)


class Decoder:
    def __init__(self, weights: DecoderWeights, device: torch.device, dtype: torch.dtype) -> None:
        self.shape = weights.architecture
        self._shard, self._device, self._dtype = weights.shard, device, dtype
        self._embedding = self._place(weights.embedding())
        self._head = self._embedding if (head := weights.head()) is None else self._place(head)
        self._final_norm = self._place(weights.final_norm())
        self._layers = [self._place_layer(weights.layer(i)) for i in range(self.shape.num_layers)]
        self._frequencies = torch.tensor(self.shape.rope_frequencies, device=device)

    def forward(self, batch: Batch, cache: torch.Tensor) -> torch.Tensor:
        """The final hidden state of `batch.logit_rows`. `cache` is [layers, 2, slots, KV heads, head size]."""
        positions = self._indices(batch.positions)
        sequences = self._sequences(batch)
        new_slots = torch.cat([sequence.slots[positions[sequence.rows]] for sequence in sequences])
        angles = (positions[:, None] * self._frequencies).repeat(1, 2)[:, None]
        cos, sin = ((wave * self.shape.rope_scale).to(self._dtype) for wave in (angles.cos(), angles.sin()))

        x = self._shard.embed(self._embedding.__getitem__, self._indices(batch.tokens))
        for index, layer in enumerate(self._layers):
            query, key, value = self._project(self._norm(x, layer.attention_norm), layer)
            if self.shape.rotated[index]:
                query, key = self._rotate(query, cos, sin), self._rotate(key, cos, sin)
            cache[index, 0, new_slots], cache[index, 1, new_slots] = key, value
            window = self.shape.windows[index]
            mixed = [self._attend(query[s.rows], cache[index][:, s.slots], window) for s in sequences]
            x = x + self._shard.sum(_linear(torch.cat(mixed), layer.output))
            normed = self._norm(x, layer.mlp_norm)
            gated = functional.silu(_linear(normed, layer.gate)) * _linear(normed, layer.up)
            x = x + self._shard.sum(_linear(gated, layer.down))
        return self._norm(x[self._indices(batch.logit_rows)], self._final_norm)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._shard.logits(hidden, self._head)

    def _sequences(self, batch: Batch) -> list[_Sequence]:
        slots = self._indices(batch.blocks)[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=self._device)
        sequences = []
        for i in range(len(batch.token_starts) - 1):
            rows = slice(batch.token_starts[i], batch.token_starts[i + 1])
            own = slots[batch.block_starts[i] : batch.block_starts[i + 1]].flatten()
            sequences.append(_Sequence(rows, own[: batch.positions[rows.stop - 1] + 1]))
        return sequences

    def _project(self, x: torch.Tensor, layer: LayerWeights) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        query, key, value = (
            _linear(x, part).unflatten(1, (-1, self.shape.head_size)) for part in (layer.query, layer.key, layer.value)
        )
        if layer.query_norm is not None:
            query = self._norm(query, layer.query_norm)
        if layer.key_norm is not None:
            key = self._norm(key, layer.key_norm)
        return query, key, value

    def _attend(self, query: torch.Tensor, history: torch.Tensor, window: int) -> torch.Tensor:
        keys, values = history.transpose(1, 2)[:, None]
        seen = torch.arange(keys.shape[2], device=self._device)
        distance = seen[-len(query) :, None] - seen
        visible = (distance >= 0) & (distance < (window or len(seen)))
        mixed = functional.scaled_dot_product_attention(
            query.transpose(0, 1)[None], keys, values, attn_mask=visible, enable_gqa=True
        )
        return mixed[0].transpose(0, 1).flatten(1)

    @staticmethod
    def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    def _norm(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return weight * functional.rms_norm(x.float(), x.shape[-1:], eps=self.shape.norm_epsilon).to(x.dtype)

    def _indices(self, values: object) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)

    def _place(self, tensor: torch.Tensor) -> torch.Tensor:
        # A file's tensors are copied, as it may change. Those already on the GPU are shared.
        return tensor.to(self._device, self._dtype, copy=tensor.is_cpu)

    def _place_layer(self, layer: LayerWeights) -> LayerWeights:
        for field in fields(layer):
            part = getattr(layer, field.name)
            if isinstance(part, Linear):
                part.weight = self._place(part.weight)
                part.bias = None if part.bias is None else self._place(part.bias)
            elif part is not None:
                setattr(layer, field.name, self._place(part))
        return layer
