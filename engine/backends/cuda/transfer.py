"""Moves a step's arrays between host and device in one copy each way, without making the host wait."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch

from engine.backends.torch.device import Device

ALIGNMENT = 16  # Triton compiles a kernel anew for a pointer that is aligned to less
PAGE = 4096  # arrays start on one and copies end on one, so that few views serve steps of many sizes
_CACHED_VIEWS = 4096
_TORCH_TYPES = {np.dtype(name): getattr(torch, name) for name in ("uint8", "int32", "int64", "float32", "float64")}


def aligned(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit


def packed_size(arrays: Sequence[np.ndarray]) -> int:
    return sum([aligned(array.nbytes, PAGE) for array in arrays])


def _view(memory: torch.Tensor, start: int, size: int, dtype: np.dtype) -> torch.Tensor:
    return memory[start : start + size].view(_TORCH_TYPES[dtype])


def _heads(first: torch.Tensor, second: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    return first[:size], second[:size]


class Mirror:
    """Bytes on the device, and as many in pinned host memory."""

    def __init__(self, device: Device, capacity: int) -> None:
        self.capacity, self._device = aligned(capacity, PAGE), device
        pinned = torch.zeros(self.capacity, dtype=torch.uint8, pin_memory=device.is_gpu)
        self._host = pinned.numpy()
        self._bytes = self._host.data
        self.on_device = torch.zeros_like(pinned, device=device.where, pin_memory=False)
        self._copied = torch.cuda.Event() if device.is_gpu else None
        self._view = lru_cache(_CACHED_VIEWS)(partial(_view, self.on_device))
        self._heads = lru_cache(_CACHED_VIEWS)(partial(_heads, pinned, self.on_device))
        self._overflow: Mirror | None = None

    def upload(self, arrays: Sequence[np.ndarray], skip: int = 0) -> list[torch.Tensor]:
        """Packs flat arrays in order, so an array's address depends only on the sizes of those before it.

        It returns all but the first `skip`, which a graph reads. Those from the first that does not fit go
        through a second mirror, which grows to hold them.
        """
        self._wait()  # the last copy may still be reading the host's side
        tensors, start = [], 0
        for index, array in enumerate(arrays):
            if start + (size := array.nbytes) > self.capacity:
                tensors += self._upload_overflow(arrays[index:])
                break
            self._bytes[start : start + size] = array.tobytes()  # unlike NumPy's own copy, this keeps the GIL
            if index >= skip:
                tensors.append(self._view(start, size, array.dtype))
            start += aligned(size, PAGE)
        self._copy(*self._heads(start))
        return tensors

    def start_download(self, size: int) -> None:
        pinned, on_device = self._heads(aligned(size, PAGE))
        self._copy(on_device, pinned)

    def downloaded(self) -> np.ndarray:
        """Waits for the download, but not for work that was queued after it. The next one overwrites these bytes."""
        self._wait()
        return self._host

    def _upload_overflow(self, arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
        if self._overflow is None or self._overflow.capacity < packed_size(arrays):
            self._overflow = None  # torch reuses its memory only after the work that is queued
            self._overflow = Mirror(self._device, 1 << (packed_size(arrays) - 1).bit_length())
        return self._overflow.upload(arrays)

    def _copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)
        if self._copied is not None:
            self._copied.record()

    def _wait(self) -> None:
        if self._copied is not None and not self._copied.query():  # unlike waiting, asking keeps the GIL
            self._copied.synchronize()
