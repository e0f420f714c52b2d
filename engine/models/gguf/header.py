"""The settings and the table of tensors at the start of a GGUF file.

`gguf.GGUFReader` is not used: it makes several arrays for each token and merge of the vocabulary, so that it takes
about ten seconds and hundreds of megabytes to open a current model.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from engine.errors import ModelLoadError
from engine.models.files import mapped_bytes, reading, stamp
from engine.models.gguf.naming import MAGIC, parts

_SCALARS = {
    GGUFValueType[name]: code
    for name, code in {
        **{"UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q", "BOOL": "?", "FLOAT32": "f"},
        **{"INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q", "FLOAT64": "d"},
    }.items()
}
_LENGTH = struct.Struct("<Q")


class Stored(NamedTuple):
    """A tensor's place in a file."""

    file: Path
    stamp: tuple[int, ...]
    offset: int
    shape: tuple[int, ...]  # in torch's order
    type: GGMLQuantizationType

    @property
    def size(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // weights * size

    def rows(self) -> np.ndarray:
        """Its bytes, mapped from the file. Each number of a vector is a row."""
        return mapped_bytes(self.file, self.stamp, self.offset, self.size).reshape(self.shape[0], -1)

    def unstacked(self) -> list["Stored"]:
        size = self.size // self.shape[0]
        return [self._replace(offset=self.offset + i * size, shape=self.shape[1:]) for i in range(self.shape[0])]


def read_model(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The first part's settings, and the tensors of all the parts."""
    if len(parts(path.name)) == 1:  # it may be a link to a part
        path = path.resolve()
    headers = [_read_file(path.with_name(name).resolve()) for name in parts(path.name)]
    settings, tensors = headers[0][0], {name: each for _, own in headers for name, each in own.items()}
    if (count := settings.get("split.count") or 1) != len(headers):
        raise ModelLoadError(f"{path} is one of {count} parts, whose names must end as in -00001-of-00002.gguf")
    if (count := settings.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ModelLoadError(f"the parts of {path} hold {len(tensors)} tensors, and not {count}")
    return settings, tensors


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    with reading(path), path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise ModelLoadError(f"{path} is not a GGUF file; it may be a Git LFS pointer or a failed download")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _Parser(path, data).parse()
            except (struct.error, OverflowError):
                raise ModelLoadError(f"{path} is truncated or damaged: its header runs past its end") from None


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._position = path, data, len(MAGIC)
        self._stamp = stamp(path)

    def parse(self) -> tuple[dict[str, Any], dict[str, Stored]]:
        version, tensor_count, setting_count = self._numbers("IQQ")
        if version not in (2, 3):
            kind = "big-endian" if version >> 16 else f"of version {version}"
            raise ModelLoadError(f"{self._path} is {kind}, and only little-endian GGUF 2 and 3 can be read")
        settings = {self._strings(1)[0]: self._value() for _ in range(setting_count)}
        tensors = dict(self._tensor() for _ in range(tensor_count))
        start = self._position + -self._position % settings.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        for name, each in tensors.items():
            if start + each.offset + each.size > len(self._data):
                raise ModelLoadError(f"{self._path} is truncated: it ends before the tensor {name} does")
        return settings, {name: each._replace(offset=start + each.offset) for name, each in tensors.items()}

    def _tensor(self) -> tuple[str, Stored]:
        (name,), (dimensions,) = self._strings(1), self._numbers("I")
        *shape, kind, offset = self._numbers(f"{dimensions}QIQ")
        if kind not in GGML_QUANT_SIZES:
            raise ModelLoadError(f"{name} in {self._path} has the type {kind}, which the gguf package does not know")
        if not 1 <= dimensions <= 4 or 0 in shape or shape[0] % GGML_QUANT_SIZES[kind][0]:
            raise ModelLoadError(f"{self._path} is damaged: the shape of {name} is not valid")
        return name, Stored(self._path, self._stamp, offset, tuple(reversed(shape)), GGMLQuantizationType(kind))

    def _value(self) -> Any:
        (kind,), count = self._numbers("I"), 1
        if is_list := kind == GGUFValueType.ARRAY:
            kind, count = self._numbers("IQ")
        if kind != GGUFValueType.STRING and kind not in _SCALARS:
            raise ModelLoadError(f"{self._path} is damaged: a setting has the type {kind}")
        values = self._strings(count) if kind == GGUFValueType.STRING else self._numbers(f"{count}{_SCALARS[kind]}")
        if is_list:
            return list(values)
        return float(str(np.float32(values[0]))) if kind == GGUFValueType.FLOAT32 else values[0]  # 1e-5, not 9.99...

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._position)
        self._position += struct.calcsize(f"<{layout}")
        return values

    def _strings(self, count: int) -> list[str]:
        data, end, strings = self._data, self._position, []
        for _ in range(count):
            start, end = end + 8, end + 8 + _LENGTH.unpack_from(data, end)[0]
            if end > len(data):
                raise OverflowError
            strings.append(data[start:end].decode(errors="backslashreplace"))
        self._position = end
        return strings
