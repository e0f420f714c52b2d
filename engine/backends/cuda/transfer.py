"""Moves a step's arrays between host and device in one copy each way, without making the host wait."""

from collections.abc import Sequence

import numpy as np
import torch

from engine.backends.torch.device import Device

ALIGNMENT = 16  # Triton compiles a kernel anew for a pointer that is aligned to less
_TORCH_TYPES = {np.dtype(name): getattr(torch, name) for name in ("uint8", "int32", "int64", "float32", "float64")}


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Mirror:
    """Bytes on the device, and as many in pinned host memory."""

    def __init__(self, device: Device, capacity: int) -> None:
        self._where = device.where
        self._pinned = torch.zeros(_aligned(capacity), dtype=torch.uint8, pin_memory=device.is_gpu)
        self._host = self._pinned.numpy()
        self.on_device = torch.zeros_like(self._pinned, device=device.where, pin_memory=False)
        self._copied = torch.cuda.Event() if device.is_gpu else None

    def upload(self, arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
        """Packs flat arrays in order, so an array's address depends only on the sizes of those before it."""
        self._wait()  # the last copy may still be reading the host's side
        tensors, end = [], 0
        for array in arrays:
            start = _aligned(end)
            if start + array.nbytes > len(self._host):  # only very long lists of logit edits get here
                tensors.append(torch.from_numpy(array).to(self._where, non_blocking=True))
                continue
            end = start + array.nbytes
            self._host[start:end] = array.view(np.uint8)
            tensors.append(self.on_device[start:end].view(_TORCH_TYPES[array.dtype]))
        self._copy(self._pinned[:end], self.on_device[:end])
        return tensors

    def start_download(self, size: int) -> None:
        self._copy(self.on_device[:size], self._pinned[:size])

    def downloaded(self) -> np.ndarray:
        """Waits for the download, but not for work that was queued after it. The next one overwrites these bytes."""
        self._wait()
        return self._host

    def _copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)
        if self._copied is not None:
            self._copied.record()

    def _wait(self) -> None:
        if self._copied is not None:
            self._copied.synchronize()
