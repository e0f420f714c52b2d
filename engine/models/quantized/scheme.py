"""What the readers of all schemes share.

The tensors say which matrices are quantized, and their shapes say in which of the configured ways. So the lists of
modules in a configuration are not needed, whose names change from one version of transformers to the next.
"""

from collections.abc import Collection, Iterable
from math import ceil
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from engine.errors import ModelLoadError
from engine.models.linear import FLOATS, GroupedLinear, read_checked
from engine.models.reader import Tensors

ALL = -1  # as a block's height or width
_PACKED_WEIGHTS = ("qweight", "weight_packed")


class UnsupportedSchemeError(ModelLoadError):
    """Its message completes "our decoder lacks"."""


class Layout(NamedTuple):
    """A block of `rows` outputs and `columns` inputs shares a scale."""

    bits: int
    rows: int
    columns: int


class StoredMatrix(NamedTuple):
    """The tensors of one linear layer, by the last part of their names."""

    tensors: Tensors
    name: str
    outputs: int
    inputs: int

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.tensors.names

    def read(self, part: str, dtypes: tuple[torch.dtype, ...], *shape: int) -> torch.Tensor:
        return read_checked(self.tensors, f"{self.name}.{part}", dtypes, shape or None)

    def read_scales(self, part: str) -> torch.Tensor:
        return as_scales(self.read(part, (*FLOATS, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8)))

    def find_layout(self, layouts: Iterable[Layout], scales: torch.Tensor, words: int | None = None) -> Layout:
        """The one with so many scales, and with so many 32-bit words for an output if it is packed."""
        fitting = set()
        for bits, *block in layouts:
            sizes = self.outputs, self.inputs
            rows, columns = (size if own == ALL else min(own, size) for own, size in zip(block, sizes, strict=True))
            grid = ceil(self.outputs / rows), ceil(self.inputs / columns)
            if (*scales.shape, 1, 1)[: max(2, scales.ndim)] == grid and words in (None, ceil(self.inputs * bits / 32)):
                fitting.add(Layout(bits, rows, columns))
        if len(fitting) != 1:
            packing = "" if words is None else f" and {words} words for each output"
            raise ModelLoadError(
                f"{self.name} has scales of shape {tuple(scales.shape)}{packing}, which for a matrix of shape "
                f"{sizes} fits {'several' if fitting else 'none'} of the layouts in quantization_config"
            )
        return fitting.pop()

    def per_output(self, factors: torch.Tensor, layout: Layout) -> torch.Tensor:
        """From one for each block to float32 [outputs, groups]."""
        grid = factors.float().reshape(ceil(self.outputs / layout.rows), -1)
        return grid.repeat_interleave(layout.rows, 0)[: self.outputs]

    def read_groups(self, part: str, layout: Layout, is_needed: bool) -> torch.Tensor | None:
        """Quantizing in the order of the activations scatters a group's inputs."""
        if not (is_needed or self.has(part)):
            return None
        groups = self.read(part, (torch.int32, torch.int64), self.inputs).long()
        if groups.min() < 0 or groups.max() * layout.columns >= self.inputs:
            raise ModelLoadError(f"{self.name}.{part} names a group that has no scale")
        return None if torch.equal(groups, torch.arange(self.inputs) // layout.columns) else groups


class Scheme:
    """`QuantizedTensors` over a checkpoint's own. A subclass refuses in `__init__` what it does not implement."""

    scheme: str
    wider: tuple[str, ...] = ()  # what the checkpoint would quantize while it runs, and we do not

    def __init__(self, tensors: Tensors, settings: dict[str, Any]) -> None:
        self._tensors = tensors
        modules = (name.rpartition(".") for name in tensors.names)
        self.names = tensors.names | {f"{name}.weight" for name, _, part in modules if part in _PACKED_WEIGHTS}

    def read(self, name: str) -> torch.Tensor:
        if name not in self._tensors.names:
            raise ModelLoadError(f"{name} is packed in a way that {self.scheme} does not use")
        return self._tensors.read(name)

    def read_quantized(self, name: str, outputs: int, inputs: int) -> GroupedLinear | None:
        linear = self._read_matrix(StoredMatrix(self._tensors, name, outputs, inputs))
        if linear is not None:
            require_finite(name, linear.scales)
        return linear

    def _read_matrix(self, matrix: StoredMatrix) -> GroupedLinear | None:
        return None

    def _refuse_others(self, settings: dict[str, Any], known: Collection[str]) -> None:
        """Any other setting that is on may change what the tensors mean."""
        if unknown := [name for name, value in settings.items() if value and name not in known]:
            raise UnsupportedSchemeError(f"the {self.scheme} setting {unknown[0]}")

    def _choice(self, settings: dict[str, Any], name: str, *choices: Any) -> Any:
        """The first is the default."""
        value = choices[0] if settings.get(name) is None else settings[name]
        if (value := value.lower() if isinstance(value, str) else value) not in choices:
            raise UnsupportedSchemeError(f"{self.scheme} with {name}={value!r}")
        return value


def checked_layout(bits: int, rows: Any, columns: Any) -> Layout:
    for size in (rows, columns):
        if not isinstance(size, int) or (size < 1 and size != ALL):
            raise ModelLoadError(f"quantization_config gives {size!r} as the size of a group or block")
    return Layout(bits, rows, columns)


def require_finite(name: str, scales: torch.Tensor) -> None:
    if not scales.isfinite().all():
        raise ModelLoadError(f"{name} has a scale that is not finite")


def as_scales(stored: torch.Tensor) -> torch.Tensor:
    """A byte is an exponent, as in the MX formats."""
    return (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()


def unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Each row is a stream of numbers, from its lowest bit on. Returns them as uint8, with any padding at the end."""
    stream = words.contiguous().view(torch.uint8)
    if bits == 8:
        return stream
    if bits == 4:  # the common case, several times faster
        pairs = stream.numpy().astype("<u2")
        return torch.from_numpy(((pairs | pairs << 4) & 0x0F0F).view("u1"))
    # Eight numbers take `bits` bytes. One that does not end in its first byte takes the rest from the next.
    octets = functional.pad(stream, (0, -stream.shape[-1] % bits)).unflatten(-1, (-1, bits))
    numbers = []
    for byte, shift in (divmod(index * bits, 8) for index in range(8)):
        low = octets[..., byte] >> shift
        numbers.append((low | octets[..., byte + 1] << 8 - shift if shift + bits > 8 else low) & 2**bits - 1)
    return torch.stack(numbers, -1).flatten(-2)
