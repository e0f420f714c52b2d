"""Tensors in safetensors files or in PyTorch's pickles."""

import json
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from engine.models.files import mapped_bytes, reading, shard_of_tensors, stamp

_DTYPES = {
    **{"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8},
}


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
    def __init__(self, path: Path) -> None:
        self.path = path
        self.names = list(self._load())

    def read(self, name: str) -> torch.Tensor:
        return self._load()[name].detach()

    def _load(self) -> dict[str, torch.Tensor]:
        """`weights_only` runs no code from the file."""
        return dict(torch.load(self.path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(self.path)))
