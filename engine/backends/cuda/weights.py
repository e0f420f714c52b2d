"""The weights on the device, with projections that share an input joined into one matrix."""

from dataclasses import dataclass

import torch

from engine.models.weights import DecoderWeights, LayerWeights, Linear


@dataclass
class FusedLayer:
    attention_norm: torch.Tensor
    qkv: Linear
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None
    output: Linear
    mlp_norm: torch.Tensor
    gate_and_up: Linear
    down: Linear


class FusedWeights(DecoderWeights):
    """Also offers the separate projections, as views, so the reference decoder can run without a second copy."""

    def __init__(self, source: DecoderWeights, device: torch.device, dtype: torch.dtype) -> None:
        self.architecture, self.shard = source.architecture, source.shard
        self._device, self._dtype = device, dtype
        self._embedding = self._place(source.embedding())
        self._head = None if (head := source.head()) is None else self._place(head)
        self._final_norm = self._place(source.final_norm())
        self.layers = [self._fuse(source.layer(index)) for index in range(self.architecture.num_layers)]

    def embedding(self) -> torch.Tensor:
        return self._embedding

    def head(self) -> torch.Tensor | None:
        return self._head

    def final_norm(self) -> torch.Tensor:
        return self._final_norm

    def layer(self, index: int) -> LayerWeights:
        shape, fused = self.architecture, self.layers[index]
        keys = shape.num_kv_heads * shape.head_size
        query, key, value = _split(fused.qkv, [shape.num_heads * shape.head_size, keys, keys])
        gate, up = _split(fused.gate_and_up, [shape.mlp_size] * 2)
        return LayerWeights(
            attention_norm=fused.attention_norm,
            query=query,
            key=key,
            value=value,
            query_norm=fused.query_norm,
            key_norm=fused.key_norm,
            output=Linear(fused.output.weight, fused.output.bias),
            mlp_norm=fused.mlp_norm,
            gate=gate,
            up=up,
            down=Linear(fused.down.weight, fused.down.bias),
        )

    def _fuse(self, layer: LayerWeights) -> FusedLayer:
        return FusedLayer(
            attention_norm=self._place(layer.attention_norm),
            qkv=self._join(layer.query, layer.key, layer.value),
            query_norm=None if layer.query_norm is None else self._place(layer.query_norm),
            key_norm=None if layer.key_norm is None else self._place(layer.key_norm),
            output=self._join(layer.output),
            mlp_norm=self._place(layer.mlp_norm),
            gate_and_up=self._join(layer.gate, layer.up),
            down=self._join(layer.down),
        )

    def _join(self, *parts: Linear) -> Linear:
        weight = self._place(*(part.weight for part in parts))
        if all(part.bias is None for part in parts):
            return Linear(weight)
        biases = (torch.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts)
        return Linear(weight, self._place(*biases))

    def _place(self, *parts: torch.Tensor) -> torch.Tensor:
        """Copies straight into place: temporaries on the device would leave holes between the weights."""
        sizes = [len(part) for part in parts]
        joined = torch.empty(sum(sizes), *parts[0].shape[1:], dtype=self._dtype, device=self._device)
        for target, part in zip(joined.split(sizes), parts, strict=True):
            target.copy_(part)
        return joined


def _split(joined: Linear, sizes: list[int]) -> list[Linear]:
    biases = [None] * len(sizes) if joined.bias is None else joined.bias.split(sizes)
    return [Linear(weight, bias) for weight, bias in zip(joined.weight.split(sizes), biases, strict=True)]
