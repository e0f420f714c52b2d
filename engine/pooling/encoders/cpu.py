"""A BERT-like encoder in C++: one call runs a step's texts end to end, without padding and without the GIL."""

from collections.abc import Sequence
from functools import reduce
from operator import iadd
from typing import Any

import numpy as np

from engine import host
from engine.backends.cpu import _native  # type: ignore[attr-defined]
from engine.backends.cpu.instruction_set import choose_instruction_set
from engine.backends.cpu.packing import native_linear
from engine.pooling.bert import BertWeights, Norm, own_array, table_rows
from engine.pooling.tokens import Tokens


class CpuEncoder:
    name = "cpu"

    def __init__(self, weights: BertWeights, precision: str, num_threads: int | None) -> None:
        instruction_set, threads = choose_instruction_set(), num_threads or host.usable_cores()
        self.description = f"cpu ({instruction_set}, {precision}, {threads} thread{'s' * (threads > 1)})"
        self._tables, self._first_position = list(map(own_array, weights.tables())), weights.first_position
        bias = weights.position_bias()
        self._layers = _native.Encoder(
            _native.Machine(instruction_set, threads),
            _native.Format[precision],
            *(weights.hidden_size, weights.num_heads, weights.mlp_size, weights.epsilon),
            _norm(weights.input_norm()),
            [] if bias is None else bias.flatten().tolist(),
        )
        for layer in map(weights.layer, range(weights.num_layers)):
            self._layers.add_layer(
                qkv=list(map(native_linear, layer.qkv)),
                output=[native_linear(layer.output)],
                attention_norm=_norm(layer.attention_norm),
                up=[native_linear(layer.up)],
                down=[native_linear(layer.down)],
                mlp_norm=_norm(layer.mlp_norm),
            )

    def encode(self, batch: Sequence[Tokens]) -> list[np.ndarray]:
        rows, starts = table_rows(batch, self._first_position)
        states = reduce(iadd, (table[each] for table, each in zip(self._tables, rows, strict=False)))
        self._layers.run(states, starts)
        return np.split(states, starts[1:-1])


def _norm(norm: Norm) -> Any:
    return _native.LayerNorm(norm.weight.tolist(), norm.bias.tolist())
