"""Tensors that replace some of a checkpoint's. They lie in a temporary file, which every replica and rank can map."""

import _thread
import contextlib
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from engine.errors import ModelLoadError
from engine.models.files import reading
from engine.models.linear import FLOATS, require_finite
from engine.models.reader import Tensors

_ALIGNMENT = 64
_PIECE_NUMBERS = 2**20
_HEAD = "lm_head.weight"
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "embeddings.weight")
_IMAGE_MODULES = ("vision_tower.", "multi_modal_projector.")
# From a name in transformers' memory to the one in some checkpoints' files.
_RENAMES = (
    *(("model.language_model.", "language_model.model."), ("model.language_model.", "language_model.")),
    *(("lm_head.", "language_model.lm_head."), ("transformer.", ""), ("model.", "")),
    *((".mlp.", ".block_sparse_moe."), (".gate_proj.", ".w1."), (".up_proj.", ".w3."), (".down_proj.", ".w2.")),
    *(("experts.gate_up_proj", "input_linear.weight"), ("experts.down_proj", "output_linear.weight")),
    ("router.weight", "router.layer.weight"),
)


class _File:
    """Deleted with the last tensor that lies in it. A pickled copy does not own it."""

    def __init__(self) -> None:
        descriptor, self.path = tempfile.mkstemp(prefix="tideloop-weights-")
        weakref.finalize(self, _delete, self.path, descriptor)


def _delete(path: str, descriptor: int) -> None:
    """The last close frees the file's pages, which takes a second for 8 GB, so no request waits for that."""
    Path(path).unlink(missing_ok=True)
    with contextlib.suppress(RuntimeError):  # the interpreter is ending
        _thread.start_new_thread(os.close, (descriptor,))  # `threading` takes locks, which a finalizer must not


class SavedTensor(NamedTuple):
    file: _File
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read(self) -> torch.Tensor:
        with reading(self.file.path):
            size = self.dtype.itemsize * int(np.prod(self.shape))
            mapped = np.memmap(self.file.path, np.uint8, "c", self.offset, size)
        return torch.from_numpy(mapped).view(self.dtype).view(self.shape)


class UpdatedTensors:
    def __init__(self, base: Tensors, updates: Mapping[str, SavedTensor]) -> None:
        self.names, self._base, self._updates = base.names, base, updates

    def read(self, name: str) -> torch.Tensor:
        return self._updates[name].read() if name in self._updates else self._base.read(name)


def save_updates(
    named_tensors: Iterable[tuple[str, Any]], base: Tensors, is_tied: bool, dtype: torch.dtype | None
) -> dict[str, SavedTensor]:
    """Checks and writes one at a time, under the names that `base` has. They must fit in `dtype`, or in base's own.

    A matrix that `base` has in `dtype` is rounded to that here, which halves the file of a trainer in float32.
    """
    file, saved, head = _File(), dict[str, SavedTensor](), None
    embedding = _tied_embedding(base) if is_tied else None
    # Not "wb": ext4 writes a file that was truncated to disk as soon as it is closed.
    with reading("the new weights"), open(file.path, "r+b") as out:
        for given, value in named_tensors:
            if not isinstance(given, str) or not isinstance(value, torch.Tensor | np.ndarray):
                raise ModelLoadError(f"new weights are pairs of a name and a tensor; got {given!r} and {type(value)}")
            with reading(given):
                whole = torch.as_tensor(value).detach().cpu()
            if embedding and given.endswith(_HEAD):
                head = whole
                continue
            for name, tensor in _as_stored(given, whole, base.names):
                if name in saved:
                    raise ModelLoadError(f"the new weights have {given} twice")
                _check(given, tensor, old := base.read(name), dtype)
                kept = old.dtype if old.dtype == dtype and old.ndim > 1 else tensor.dtype
                out.write(bytes(-out.tell() % _ALIGNMENT))
                saved[name] = SavedTensor(file, out.tell(), kept, tuple(tensor.shape))
                out.writelines(piece.view(torch.uint8).numpy().data for piece in _pieces(tensor, kept))
    if head is not None and not (embedding in saved and _rounds_to(head, saved[embedding].read())):
        raise ModelLoadError(f"{_HEAD} is tied to {embedding}, so the new weights must have the same values for that")
    if not saved:
        raise ModelLoadError("the new weights have no tensor of the language model")
    if embedding in saved:
        saved |= {name: saved[embedding] for name in base.names if name.endswith(_HEAD)}
    return saved


def _pieces(tensor: torch.Tensor, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """Small enough to stay in the cache, and to need no fresh pages."""
    return (piece.to(dtype) for piece in tensor.reshape(-1).split(_PIECE_NUMBERS))


def _rounds_to(given: torch.Tensor, saved: torch.Tensor) -> bool:
    pieces = _pieces(given, saved.dtype), _pieces(saved, saved.dtype)
    return given.shape == saved.shape and all(map(torch.equal, *pieces))


def _tied_embedding(base: Tensors) -> str | None:
    """Like transformers, believe the tensors if they differ although the configuration ties them."""
    names = sorted(name for name in base.names if not any(part in name for part in _IMAGE_MODULES))
    embedding = next((name for ending in _EMBEDDINGS for name in names if name.endswith(ending)), None)
    heads = [name for name in names if name.endswith(_HEAD)]
    return embedding if embedding and all(torch.equal(base.read(embedding), base.read(h)) for h in heads) else None


def _as_stored(name: str, tensor: torch.Tensor, names: frozenset[str]) -> Iterator[tuple[str, torch.Tensor]]:
    spellings = [name]
    for ours, theirs in _RENAMES:
        spellings += [each.replace(ours, theirs, 1) for each in spellings if ours in each]
    module, _, matrix = name.rpartition(".")
    if stored := next((each for each in spellings if each in names), None):
        yield stored, tensor
    elif module.endswith(".experts") and matrix in ("gate_up_proj", "down_proj") and tensor.ndim == 3:
        parts = ("gate_proj", "up_proj") if matrix == "gate_up_proj" else ("down_proj",)
        for index, expert in enumerate(tensor):
            for part, own in zip(parts, expert.chunk(len(parts)), strict=True):
                yield from _as_stored(f"{module}.{index}.{part}.weight", own, names)
    # Requests are text, so these never run.
    elif not any(part in name and any(part in each for each in names) for part in _IMAGE_MODULES):
        raise ModelLoadError(f"this model has no tensor {name}")


def _check(name: str, tensor: torch.Tensor, old: torch.Tensor, dtype: torch.dtype | None) -> None:
    if tensor.shape != old.shape:
        raise ModelLoadError(f"the new {name} has shape {tuple(tensor.shape)}, and this model's has {tuple(old.shape)}")
    if tensor.dtype not in (FLOATS if old.is_floating_point() else (old.dtype,)):
        raise ModelLoadError(f"the new {name} is of {tensor.dtype}, and this model's is of {old.dtype}")
    require_finite(f"the new {name}", tensor, dtype or old.dtype)
