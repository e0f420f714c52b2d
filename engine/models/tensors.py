"""A checkpoint's tensors by name, in files or in memory."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open

from engine.errors import ModelLoadError
from engine.models.files import read_json, reading

MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def first_file(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _unpickle(path: Path) -> dict[str, torch.Tensor]:
    """`weights_only` runs no code from the file."""
    return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))


class Tensors:
    def __init__(self, owner: object, sources: Mapping[str, Path | torch.Tensor]) -> None:
        self._owner = str(owner)
        self._sources = sources
        self.names = frozenset(sources)

    @classmethod
    def from_file(cls, path: Path) -> "Tensors":
        """Takes one file or an index of shards. Each is opened now, so that a damaged one is named early."""
        files = [path]
        if path.suffix == ".json":
            with reading(path):
                files = [path.parent / name for name in sorted(set(read_json(path)["weight_map"].values()))]
        sources: dict[str, Path] = {}
        for file in files:
            with reading(file):
                if file.suffix == ".safetensors":
                    with safe_open(file, "pt") as opened:
                        sources |= dict.fromkeys(opened.keys(), file)
                else:
                    sources |= dict.fromkeys(_unpickle(file), file)
        return cls(path.parent, sources)

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """Mapped from its file, which leaves memory again as soon as the tensor is dropped."""
        if name not in self.names:
            raise ModelLoadError(f"{self._owner} lacks the tensor {name}")
        tensor = self._open(name).detach().cpu().contiguous()
        if tensor.shape != shape:
            raise ModelLoadError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ModelLoadError(f"{name} is stored as {tensor.dtype}, which is not supported")
        return tensor

    def _open(self, name: str) -> torch.Tensor:
        source = self._sources[name]
        if isinstance(source, torch.Tensor):
            return source
        with reading(source):
            if source.suffix != ".safetensors":
                return _unpickle(source)[name]
            with safe_open(source, "pt") as file:
                return file.get_tensor(name)
