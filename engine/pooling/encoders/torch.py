"""A BERT-like encoder in PyTorch, for any device. Only its attention pads; the products run on the tokens alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from engine.backends.torch.device import Device
from engine.models.linear import Linear
from engine.pooling.bert import BertWeights, table_rows
from engine.pooling.encoders.padding import similar_lengths
from engine.pooling.tokens import Tokens

# Attention is a small part of the work, so fewer launches are worth more padding.
ATTENTION_PADDING = 1.0


class _Group(NamedTuple):
    """Sequences that are padded to one length."""

    bias: torch.Tensor
    rows: torch.Tensor  # [sequence, slot]: the token that fills each slot
    real_slots: torch.Tensor  # of the flattened slots, those that are no padding
    real_rows: torch.Tensor  # and their tokens


class TorchEncoder:
    name = "torch"

    def __init__(self, weights: BertWeights, device: Device, dtype: str) -> None:
        self.description = f"torch ({device.where}, {dtype})"
        self._device, self._heads, self._epsilon = device, weights.num_heads, weights.epsilon

        def own(*tensors: torch.Tensor) -> list[torch.Tensor]:
            return [each.to(device.where, getattr(torch, dtype), copy=True) for each in tensors]

        def joined(*parts: Linear) -> list[torch.Tensor]:
            biases = [part.bias for part in parts if part.bias is not None]
            return own(torch.cat([part.weight for part in parts]), torch.cat(biases))

        with device.in_use():
            self._tables, self._first_position = own(*weights.tables()), weights.first_position
            self._input_norm, bias = own(*weights.input_norm()), weights.position_bias()
            self._position_bias = None if bias is None else own(bias)[0]
            self._layers = [
                (joined(*qkv), joined(output), own(*attention_norm), joined(up), joined(down), own(*mlp_norm))
                for qkv, output, attention_norm, up, down, mlp_norm in map(weights.layer, range(weights.num_layers))
            ]

    @torch.inference_mode()
    def encode(self, batch: Sequence[Tokens]) -> list[np.ndarray]:
        indices, starts = table_rows(batch, self._first_position)
        with self._device.in_use():
            rows = [torch.from_numpy(each).to(self._device.where) for each in indices]
            states = torch.stack([table[each] for table, each in zip(self._tables, rows, strict=False)]).sum(0)
            states = self._norm(states, self._input_norm)
            groups = [
                self._layout(starts, group) for group in similar_lengths(np.diff(starts).tolist(), ATTENTION_PADDING)
            ]
            for qkv, output, attention_norm, up, down, mlp_norm in self._layers:
                attended = self._attend(functional.linear(states, *qkv), groups)
                states = self._norm(states + functional.linear(attended, *output), attention_norm)
                activated = functional.gelu(functional.linear(states, *up))
                states = self._norm(states + functional.linear(activated, *down), mlp_norm)
            return np.split(states.float().cpu().numpy(), starts[1:-1])

    def _norm(self, states: torch.Tensor, norm: list[torch.Tensor]) -> torch.Tensor:
        return functional.layer_norm(states, states.shape[1:], norm[0], norm[1], self._epsilon)

    def _layout(self, starts: np.ndarray, group: list[int]) -> _Group:
        lengths = np.diff(starts)[group, None]
        steps = np.arange(lengths.max())
        # Padding repeats a sequence's own last token, so it can bring no NaN from another's.
        rows, real = starts[group, None] + np.minimum(steps, lengths - 1), steps < lengths
        bias = torch.from_numpy(np.where(real, 0, -np.inf)[:, None, None]).to(self._tables[0])
        if self._position_bias is not None:
            bias = bias + self._position_bias[:, steps - steps[:, None] + self._position_bias.shape[1] // 2]
        arrays = rows, np.flatnonzero(real), rows[real]
        return _Group(bias, *(torch.from_numpy(each).to(self._device.where) for each in arrays))

    def _attend(self, qkv: torch.Tensor, groups: list[_Group]) -> torch.Tensor:
        out = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
        for group in groups:
            queries, keys, values = qkv[group.rows].unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(queries, keys, values, group.bias)
            out[group.real_rows] = attended.transpose(1, 2).reshape(-1, out.shape[1])[group.real_slots]
        return out
