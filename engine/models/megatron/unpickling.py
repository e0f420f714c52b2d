"""Reads a checkpoint's pickles as plain data. Nothing that they name is imported or called."""

import pickle
import zipfile
from typing import IO, Any

from engine.errors import ModelLoadError
from engine.models.megatron.storage import Span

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

    def persistent_load(self, identity: Any) -> None:
        """A tensor's data, which settings do not need."""


def read_pickle(source: Span) -> Any:
    with source.open() as file:
        return _Unpickler(file, source).load()


def read_saved_object(source: Span) -> Any:
    """What `torch.save` wrote, without its tensors."""
    with source.open() as file, zipfile.ZipFile(file) as archive:
        entry = archive.getinfo(archive.namelist()[0].partition("/")[0] + "/data.pkl")
        if entry.compress_type != zipfile.ZIP_STORED:  # it could expand to any size
            raise ModelLoadError(f"{source} is compressed, so torch.save did not write it")
        with archive.open(entry) as pickled:
            return _Unpickler(pickled, source).load()
