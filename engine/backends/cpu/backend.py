"""Hands the weights to the C++ decoder, which then runs each step in one call without the GIL."""

from dataclasses import is_dataclass
from typing import Any

import torch

from engine import host
from engine.backends.cpu import _native  # type: ignore[attr-defined]
from engine.backends.cpu.instruction_set import choose_instruction_set
from engine.backends.protocol import Batch
from engine.models.architecture import Architecture
from engine.models.linear import Linear
from engine.models.weights import DecoderWeights
from engine.sampling.rows import Sampled, SamplingRows

_BYTES_PER_WEIGHT = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1}


def _description(part: Any) -> Any:
    """The C++ classes have the same names and fields, so one that the C++ lacks raises."""
    if is_dataclass(part):
        return getattr(_native, type(part).__name__)(**{name: _description(each) for name, each in vars(part).items()})
    return list(map(_description, part)) if isinstance(part, tuple) else part


def _linear(stored: Linear) -> Any:
    linear = stored.widened()
    bias = None if linear.bias is None else linear.bias.float().numpy()
    return _native.Linear(_native.Format[linear.format], linear.weight.view(torch.uint8).numpy(), bias)


class CpuBackend:
    name = "cpu"

    def __init__(self, shape: Architecture, dtype: str, quantization: str | None, num_threads: int | None) -> None:
        self._shape = shape
        self._format = quantization or dtype
        self._instruction_set = choose_instruction_set()
        # Where both 16-bit formats are widened, float16 costs the same and has three more bits of precision.
        widened = dtype == "bfloat16" and not _native.multiplies_bfloat16(self._instruction_set)
        self._cache_format = _native.Format["float16" if widened else dtype]
        self._threads = num_threads or host.usable_cores()
        self._machine: Any = None
        self._weights: Any = None
        self._decoder: Any = None
        threads = "1 thread" if self._threads == 1 else f"{self._threads} threads"
        self.description = f"cpu ({self._instruction_set}, {self._format}, {threads})"
        self.weight_bytes = shape.parameters * _BYTES_PER_WEIGHT[self._format]
        self.block_bytes: int = _native.block_bytes(_description(shape), self._cache_format)

    def load_weights(self, source: DecoderWeights, /) -> None:
        machine = _native.Machine(self._instruction_set, self._threads)
        weights = _native.Weights(machine, _description(self._shape), _native.Format[self._format])
        weights.add_embedding([_linear(source.embedding())])
        weights.add_head([] if self._shape.tied_head else [_linear(source.head())], source.final_norm().tolist())
        for index in range(len(self._shape.layers)):
            norms, linears = source.layer(index)
            weights.add_layer(
                **{role: norm.tolist() for role, norm in norms.items()},
                **{role: list(map(_linear, parts)) for role, parts in linears.items()},
            )
            del linears  # before the next layer is read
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
        out = Sampled.empty(rows, self._shape.vocab_size)
        self._decoder.step(batch, rows, out)
        return out
