"""The `torch_dist` format: an index of whole tensors, and shard files that hold the chunks that each rank saved."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from engine.errors import ModelLoadError
from engine.models.files import reading
from engine.models.megatron.storage import Folder, Span
from engine.models.megatron.unpickling import STORAGES, allocate, read_pickle, read_saved_object, read_saved_tensor

_DTYPES = {str(dtype): dtype for dtype in STORAGES}
_TRAINING_STATE = re.compile(r"(^|\.)(optimizer|opt_param_scheduler|rng_state|rerun_state\w*|_extra_state\d*)([./]|$)")
_COMMON_STATE = "common_state/shard_0_1"


@dataclass(frozen=True, slots=True)
class Chunk:
    span: Span
    shape: tuple[int, ...]  # as saved
    offsets: tuple[int, ...]  # in the tensor or part that lists this chunk; negative if it starts before that
    index: tuple[int, ...] = ()  # picks that part on the leading axes

    def load(self, dtype: torch.dtype) -> torch.Tensor:
        tensor = read_saved_tensor(self.span, dtype)
        if tensor.numel() != math.prod(self.shape):
            raise ModelLoadError(f"{self.span} does not agree with .metadata; it may be from another save")
        return tensor.reshape(self.shape)[self.index]


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor on disk, or a part of one. Only `read` touches its data."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: tuple[Chunk, ...]

    def unbind(self) -> list["StoredTensor"]:
        """Splits the first axis, of layers or experts."""
        parts: list[list[Chunk]] = [[] for _ in range(self.shape[0])]
        for chunk in self.chunks:
            for step in range(chunk.shape[len(chunk.index)]):
                parts[chunk.offsets[0] + step].append(
                    Chunk(chunk.span, chunk.shape, chunk.offsets[1:], (*chunk.index, step))
                )
        return [StoredTensor(self.shape[1:], self.dtype, tuple(chunks)) for chunks in parts]

    def rows(self, start: int, stop: int) -> "StoredTensor":
        chunks = tuple(
            replace(chunk, offsets=(chunk.offsets[0] - start, *chunk.offsets[1:]))
            for chunk in self.chunks
            if start - chunk.shape[len(chunk.index)] < chunk.offsets[0] < stop
        )
        return StoredTensor((stop - start, *self.shape[1:]), self.dtype, chunks)

    def read(self) -> torch.Tensor:
        first = self.chunks[0]
        if len(self.chunks) == 1 and math.prod(first.shape) < 2 * math.prod(self.shape):  # a view wastes little
            return self._inside(first).contiguous()
        whole = allocate(self.shape, self.dtype)
        for chunk in self.chunks:
            ranges = zip(chunk.offsets, chunk.shape[len(chunk.index) :], strict=True)
            whole[tuple(slice(max(offset, 0), offset + size) for offset, size in ranges)] = self._inside(chunk)
        return whole

    def _inside(self, chunk: Chunk) -> torch.Tensor:
        ranges = zip(chunk.offsets, self.shape, strict=True)
        return chunk.load(self.dtype)[tuple(slice(max(-offset, 0), size - offset) for offset, size in ranges)]


class Index:
    """A checkpoint's `.metadata`. Shards that hold only training state are never opened, and may be missing."""

    def __init__(self, folder: Folder) -> None:
        if (source := folder.file(".metadata")) is None:
            raise ModelLoadError(
                f"{folder / '.metadata'} is missing: the save did not finish, or a copy left out this hidden file"
            )
        self.source, self._folder = source, folder
        self._shards: dict[str, Span] = {}
        metadata = read_pickle(source)
        with reading(source):
            self._entries = {
                key: entry.state
                for key, entry in metadata.state["state_dict_metadata"].items()
                if type(entry).__name__.endswith(".TensorStorageMetadata") and not _TRAINING_STATE.search(key)
            }
            self._places = {
                (item.state["fqn"], _numbers(item.state.get("offset"))): place.state
                for item, place in metadata.state["storage_data"].items()
                if item.state["fqn"] in self._entries or item.state["fqn"] == _COMMON_STATE
            }
        self.keys: frozenset[str] = frozenset(self._entries)

    def tensor(self, key: str) -> StoredTensor:
        """Checks that all of it is on disk."""
        with reading(f"{key} in {self.source}"):
            entry = self._entries[key]
            shape, dtype = _numbers(entry["size"]), entry["properties"].state[0].__name__
            if dtype not in _DTYPES:
                raise ModelLoadError(f"{key} in {self.source} is stored as {dtype}, which is not supported")
            boxes = {_numbers(chunk.state["offsets"]): _numbers(chunk.state["sizes"]) for chunk in entry["chunks"]}
            ends = (end for box in boxes.items() for end in zip(*box, shape, strict=True))
            is_inside = all(0 <= offset <= offset + size <= limit for offset, size, limit in ends)
            if not is_inside or sum(map(math.prod, boxes.values())) != math.prod(shape):
                raise ModelLoadError(f"{self.source} is damaged: the chunks of {key} do not make up the tensor")
            chunks = tuple(Chunk(self._span(key, offsets), sizes, offsets) for offsets, sizes in boxes.items())
        if any(math.prod(chunk.shape) * _DTYPES[dtype].itemsize > chunk.span.size for chunk in chunks):
            raise ModelLoadError(f"{self.source} is damaged: {key} is larger than its data")
        return StoredTensor(shape, _DTYPES[dtype], chunks)

    def common_state(self) -> tuple[Span, Any] | None:
        """What was saved beside the tensors, and where. Newer releases keep it in a shard."""
        if source := self._folder.file("common.pt"):
            return source, read_saved_object(source)
        if (_COMMON_STATE, ()) not in self._places:
            return None
        with reading(self.source):
            source = self._span(_COMMON_STATE, ())
            return source, read_saved_object(source)[0]

    def _span(self, key: str, offsets: tuple[int, ...]) -> Span:
        place = self._places[key, offsets]
        if transforms := place.get("transform_descriptors"):
            raise ModelLoadError(f"{self.source} stores {key} through {transforms}, which is not supported")
        if (name := place["relative_path"]) not in self._shards:
            if (shard := self._folder.file(name)) is None:
                raise ModelLoadError(f"the shard {self._folder / name} is missing; it holds a part of {key}")
            self._shards[name] = shard
        return self._shards[name].part(place["offset"], place["length"])


def _numbers(size: Any) -> tuple[int, ...]:
    """From a pickled `torch.Size`."""
    return () if size is None else tuple(map(int, size.arguments[0]))
