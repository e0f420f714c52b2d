"""Tensors in safetensors files or in PyTorch's pickles."""

import json
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from engine.models.files import mapped_bytes, reading, shard_of_tensors, stamp

_DTYPES = {
    **{"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8},
}
_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the two fields between it and the data


class FileTensors:
    """One file or an index of shards. Each is opened at once, so that a damaged one is named early."""

    def __init__(self, path: Path) -> None:
        index = shard_of_tensors(path) if path.suffix == ".json" else {}
        self._files: dict[str, _Safetensors | _Pickle] = {}
        self.stale: dict[str, Path] = {}  # copies of tensors for which the index names an earlier shard
        for shard in sorted(set(index.values())) or [path.name]:
            with reading(location := path.parent / shard):
                file = _Safetensors(location) if location.suffix == ".safetensors" else _Pickle(location)
            for name in file.names:
                if name in self._files and index.get(name, shard) != shard:
                    self.stale[name] = location
                else:
                    self._files[name] = file
        self.names = frozenset(self._files)

    def read(self, name: str) -> torch.Tensor:
        """Mapped from its file, which leaves memory again as soon as the tensor is dropped."""
        file = self._files[name]
        with reading(file.path):
            return file.read(name)


class _Safetensors:
    """`safe_open` parses the whole header each time, and if it is kept open, all that was read stays in memory."""

    def __init__(self, path: Path) -> None:
        self.path, self._stamp = path, stamp(path)
        self.names = safe_open(path, "pt").keys()  # which also checks the header
        with path.open("rb") as file:
            self._header: dict[str, Any] = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._start = file.tell()

    def read(self, name: str) -> torch.Tensor:
        entry = self._header[name]
        (first, end), dtype = entry["data_offsets"], _DTYPES.get(entry["dtype"])
        if dtype is None or first == end or (self._start + first) % dtype.itemsize:
            return safe_open(self.path, "pt").get_tensor(name)
        data = mapped_bytes(self.path, self._stamp, self._start + first, end - first)
        return torch.from_numpy(data).view(dtype).view(entry["shape"])


class _Pickle:
    """Unpickled once, to learn where each tensor lies. Kept open, it too would hold all that was read in memory."""

    def __init__(self, path: Path) -> None:
        self.path, self._stamp = path, stamp(path)
        tensors = self._load()
        self.names, self._places = list(tensors), _places(path, tensors)

    def read(self, name: str) -> torch.Tensor:
        if name not in self._places:
            return self._load()[name].detach()
        offset, dtype, shape, strides = self._places[name]
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        data = mapped_bytes(self.path, self._stamp, offset, count * dtype.itemsize)
        return torch.from_numpy(data).view(dtype).as_strided(shape, strides)

    def _load(self) -> dict[str, torch.Tensor]:
        """`weights_only` runs no code from the file."""
        return dict(torch.load(self.path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(self.path)))


class _Place(NamedTuple):
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _places(path: Path, loaded: dict[str, Any]) -> dict[str, _Place]:
    """There are none in a file that can only be read whole, such as one from before PyTorch 1.6."""
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        entries = [each for each in archive.infolist() if each.filename.split("/")[1:-1] == ["data"] and each.file_size]
    tensors = {name: each for name, each in loaded.items() if torch.is_tensor(each) and each.numel()}
    storages = {each.untyped_storage().data_ptr() for each in tensors.values()}
    if not storages or len(storages) != len(entries):
        return {}
    # All storages are parts of one mapping of the file, so the first one tells where that starts.
    with path.open("rb") as file:
        file.seek(min(each.header_offset for each in entries))
        name_and_padding = sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
        start = min(storages) - file.tell() - name_and_padding
    return {
        name: _Place(each.data_ptr() - start, each.dtype, tuple(each.shape), each.stride())
        for name, each in tensors.items()
    }
