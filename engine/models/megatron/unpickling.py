"""Reads a checkpoint's pickles as plain data. Nothing that they name is imported or called."""

import math
import mmap
import pickle
import zipfile
from contextlib import suppress
from typing import IO, Any

import torch

from engine.errors import ModelLoadError
from engine.models.megatron.storage import Span

STORAGES = {
    torch.float32: "torch.FloatStorage",
    torch.bfloat16: "torch.BFloat16Storage",
    torch.float16: "torch.HalfStorage",
}
_BLOCK_BYTES = 2**20
_SMALLEST_MAPPING = 2**16

# What the index of tensors and a training run's arguments refer to: whole packages, and single names.
_ALLOWED_PACKAGES = {"torch", "megatron", "transformer_engine", "numpy", "pathlib", "datetime", "collections"}
_ALLOWED_NAMES = {
    *("argparse.Namespace", "types.SimpleNamespace", "signal.Signals", "functools.partial"),
    *("_codecs.encode", "_io.BytesIO", "copyreg._reconstructor", "copy_reg._reconstructor"),
    *(
        f"{module}.{name}"
        for module in ("builtins", "__builtin__")
        for name in ("object", "set", "frozenset", "list", "dict", "int", "long", "bytes", "range", "slice", "getattr")
    ),
}


class Record:
    """Stands in for an object. Its class has the original's qualified name as `__name__`."""

    arguments: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments, record.items = arguments, {}
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def __repr__(self) -> str:
        return type(self).__name__


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], source: Span) -> None:
        super().__init__(file)
        self._source = source

    def find_class(self, module: str, name: str) -> type[Record]:
        qualified = f"{module}.{name}"
        if module.partition(".")[0] not in _ALLOWED_PACKAGES and qualified not in _ALLOWED_NAMES:
            raise ModelLoadError(f"{self._source} refers to {qualified!r}, which is not allowed in a checkpoint")
        return type(qualified, (Record,), {})

    def persistent_load(self, identity: Any) -> Any:
        """Describes a tensor's storage, whose data is another file of the archive."""
        return identity


def read_pickle(source: Span) -> Any:
    with source.open() as file:
        return _Unpickler(file, source).load()


def read_saved_object(source: Span) -> Any:
    """What `torch.save` wrote, without its tensors' data."""
    with source.open() as file, zipfile.ZipFile(file) as archive, _member(archive, "data.pkl") as pickled:
        return _Unpickler(pickled, source).load()


def read_saved_tensor(source: Span, dtype: torch.dtype) -> torch.Tensor:
    """Unlike `torch.load`, this checks the data against its CRC."""
    with source.open() as file, zipfile.ZipFile(file) as archive:
        with _member(archive, "data.pkl") as pickled:
            (_, kind, key, _, count), offset, shape, strides, *_ = _Unpickler(pickled, source).load().arguments
        if kind.__name__ != STORAGES[dtype] or count * dtype.itemsize > source.size:
            raise ModelLoadError(f"{source} does not agree with .metadata; it may be from another save")
        storage = allocate((count,), dtype)
        with _member(archive, f"data/{key}") as data:
            for block in storage.view(torch.uint8).split(_BLOCK_BYTES):
                if data.readinto(block.numpy()) != len(block):
                    raise ModelLoadError(f"{source} is damaged: a tensor's data ends early")
        return storage.as_strided(shape, strides, offset)


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Zeros, whose memory returns to the system when they are dropped. `malloc` would keep a tenth of the model."""
    if (size := math.prod(shape) * dtype.itemsize) < _SMALLEST_MAPPING:
        return torch.zeros(shape, dtype=dtype)
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # not every system has huge pages, which save most of the page faults
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def _member(archive: zipfile.ZipFile, name: str) -> Any:
    entry = archive.getinfo(f"{archive.namelist()[0].partition('/')[0]}/{name}")
    if entry.compress_type != zipfile.ZIP_STORED:  # it could expand to any size
        raise ValueError("it is compressed, so torch.save did not write it")
    if not entry.CRC:  # torch can be told to compute none
        del entry.CRC
    return archive.open(entry)
