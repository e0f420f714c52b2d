"""Hands the weights to the C++ decoder, which then runs each step in one call without the GIL."""

from typing import Any

import numpy as np
import torch

from engine import host
from engine.backends.cpu import _native  # type: ignore[attr-defined]
from engine.backends.cpu.instruction_set import choose_instruction_set
from engine.backends.protocol import Batch
from engine.models.weights import DecoderWeights, Linear
from engine.sampling.rows import Sampled, SamplingRows

_SIZES = ("vocab_size", "hidden_size", "mlp_size", "num_layers", "num_heads", "num_kv_heads", "head_size")
_BYTES_PER_WEIGHT = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1}


def _linear(layer: Linear) -> tuple[np.ndarray, np.ndarray | None]:
    weight = layer.weight.view(torch.int16) if layer.weight.dtype == torch.bfloat16 else layer.weight
    return weight.numpy(), None if layer.bias is None else layer.bias.float().numpy()


def _vector(values: torch.Tensor | None) -> list[float]:
    return [] if values is None else values.tolist()


class CpuBackend:
    name = "cpu"

    def __init__(self, weights: DecoderWeights, dtype: str, quantization: str | None, num_threads: int | None) -> None:
        shape = weights.architecture
        self._source = weights
        self._format = quantization or dtype
        self._instruction_set = choose_instruction_set()
        # Where both 16-bit formats are widened, float16 costs the same and has three more bits of precision.
        widened = dtype == "bfloat16" and not _native.multiplies_bfloat16(self._instruction_set)
        self._cache_format = _native.Format["float16" if widened else dtype]
        self._threads = num_threads or host.usable_cores()
        self._shape = _native.Shape(
            **{name: getattr(shape, name) for name in _SIZES},
            norm_epsilon=shape.norm_epsilon,
            rope_frequencies=shape.rope_frequencies,
            rope_scale=shape.rope_scale,
        )
        self._machine: Any = None
        self._weights: Any = None
        self._decoder: Any = None
        threads = "1 thread" if self._threads == 1 else f"{self._threads} threads"
        self.description = f"cpu ({self._instruction_set}, {self._format}, {threads})"
        self.weight_bytes = shape.parameters * _BYTES_PER_WEIGHT[self._format]
        self.block_bytes: int = _native.block_bytes(self._shape, self._cache_format)

    def load_weights(self) -> None:
        source, shape = self._source, self._source.architecture
        machine = _native.Machine(self._instruction_set, self._threads)
        weights = _native.Weights(machine, self._shape, _native.Format[self._format])
        for index in range(shape.num_layers):
            parts = {
                name: _linear(part) if isinstance(part, Linear) else _vector(part)
                for name, part in vars(source.layer(index)).items()
            }
            weights.add_layer(window=shape.windows[index], rotated=shape.rotated[index], **parts)
        head = source.head()
        weights.finish(
            embedding=_linear(Linear(source.embedding())),
            head=None if head is None else _linear(Linear(head)),
            final_norm=_vector(source.final_norm()),
        )
        self._machine, self._weights = machine, weights

    def release_weights(self) -> None:
        self._machine = self._weights = None

    def free_memory(self) -> int:
        return host.free_memory()

    def allocate_cache(self, num_blocks: int) -> None:
        self._decoder = _native.Decoder(self._machine, self._weights, self._cache_format, num_blocks)

    def release_cache(self) -> None:
        self._decoder = None

    def step(self, batch: Batch, rows: SamplingRows) -> Sampled:
        out = Sampled.empty(rows, self._source.architecture.vocab_size)
        self._decoder.step(batch, rows, out)
        return out
