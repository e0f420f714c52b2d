"""A linear layer in the format that its checkpoint stores."""

from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import torch

from engine.errors import ModelLoadError
from engine.models.reader import Tensors

# The 4-bit floats of MXFP4, by their bits.
FLOAT4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_ROWS_AT_ONCE = 256  # so that widening needs little memory beside its result


@dataclass(frozen=True)
class Linear:
    """A plain matrix. Another format is a subclass that overrides `format`, `widened` and `part`."""

    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None = None

    @property
    def format(self) -> str:
        return str(self.weight.dtype).removeprefix("torch.")

    def widened(self) -> "Linear":
        """As a plain matrix, for a backend with no kernel for this format."""
        return self

    def part(self, outputs: slice, inputs: slice) -> "Linear":
        """The results of parts that divide the inputs are summed, so only the first has the bias."""
        return Linear(self.weight[outputs, inputs], None if self.bias is None or inputs.start else self.bias[outputs])


@dataclass(frozen=True, kw_only=True)
class GroupedLinear(Linear):
    """A weight is `(level - zero) * scale + offset`, where the last three are those of its output and group of inputs.

    `weight` has a level in each byte, whatever its `bits`: as uint8 from 0 up, as int8 around 0, or as an 8-bit float.
    """

    bits: int
    group_size: int  # the last group may be shorter
    scales: torch.Tensor  # float32 [outputs, groups], as are the next two
    zeros: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    table: tuple[float, ...] | None = None  # what each level stands for, if not for itself
    groups: torch.Tensor | None = None  # int64 [inputs]: each input's group, if those are not runs of `group_size`

    @property
    def format(self) -> str:
        return f"{'float' if self.weight.is_floating_point() or self.table == FLOAT4 else 'int'}{self.bits}"

    def input_groups(self) -> torch.Tensor:
        return torch.arange(self.weight.shape[1]) // self.group_size if self.groups is None else self.groups

    def widened(self) -> Linear:
        """In float32, so that only the backend rounds."""
        weight, groups = torch.empty(self.weight.shape), self.input_groups()
        table = None if self.table is None else torch.tensor(self.table)
        for first in range(0, len(weight), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            values = weight[rows].copy_(self.weight[rows] if table is None else table[self.weight[rows].int()])
            for apply, factors in ((values.sub_, self.zeros), (values.mul_, self.scales), (values.add_, self.offsets)):
                if factors is not None:
                    apply(factors[rows].gather(1, groups.expand_as(values)))
        return Linear(weight, self.bias)

    def part(self, outputs: slice, inputs: slice) -> "GroupedLinear":
        levels, size = super().part(outputs, inputs), self.group_size
        first, width = inputs.start or 0, levels.weight.shape[1]
        own, groups = slice(first // size, -(-(first + width) // size)), None
        if self.groups is not None or (first % size and own.stop - own.start > 1):
            own, groups = slice(None), self.input_groups()[inputs]
        return replace(
            self,
            weight=levels.weight,
            bias=levels.bias,
            scales=self.scales[outputs, own],
            zeros=None if self.zeros is None else self.zeros[outputs, own],
            offsets=None if self.offsets is None else self.offsets[outputs, own],
            groups=groups,
        )


@runtime_checkable
class QuantizedTensors(Tensors, Protocol):
    """`names` has `{name}.weight` for each quantized matrix too, whatever its tensors are called."""

    @property
    def scheme(self) -> str:
        """For the engine's description, such as "AWQ"."""

    def read_quantized(self, name: str, outputs: int, inputs: int) -> GroupedLinear | None:
        """Without its bias. None for a matrix that `read` gives as plain floats."""


def read_linear(tensors: Tensors, name: str, outputs: int, inputs: int) -> Linear:
    bias = read_floats(tensors, f"{name}.bias", outputs) if f"{name}.bias" in tensors.names else None
    if isinstance(tensors, QuantizedTensors) and (linear := tensors.read_quantized(name, outputs, inputs)):
        return replace(linear, bias=bias)
    return Linear(read_floats(tensors, f"{name}.weight", outputs, inputs), bias)


def read_floats(tensors: Tensors, name: str, *shape: int) -> torch.Tensor:
    tensor = read_checked(tensors, name, (*FLOATS, torch.float64), shape)
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def read_checked(
    tensors: Tensors, name: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...] | None = None
) -> torch.Tensor:
    if name not in tensors.names:
        raise ModelLoadError(f"the checkpoint lacks the tensor {name}")
    tensor = tensors.read(name).cpu().contiguous()
    if shape is not None and tensor.shape != shape:
        raise ModelLoadError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
    if tensor.dtype not in dtypes:
        raise ModelLoadError(f"{name} is stored as {tensor.dtype}, which is not supported")
    return tensor


def require_finite(name: str, tensor: torch.Tensor, dtype: torch.dtype | None) -> None:
    """Also once it is rounded to `dtype`."""
    if tensor.is_floating_point() and tensor.numel():
        extremes = torch.stack((tensor if tensor.element_size() > 1 else tensor.float()).aminmax())
        if not extremes.to(dtype if dtype in FLOATS else extremes.dtype).isfinite().all():
            found = extremes[extremes.abs().argmax()].item()
            raise ModelLoadError(f"{name} has the value {found:g}, which the model cannot compute with")
