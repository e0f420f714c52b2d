"""The device that a backend's tensors live on: its memory, and what its errors mean."""

import contextlib
import glob
import os
import threading
from collections.abc import Iterator

import torch

from engine import host
from engine.errors import EngineError, describe

# A process captures one CUDA graph at a time, and must not free device memory meanwhile.
CAPTURE_LOCK = threading.RLock()
_GPU_FILES = "/dev/nvidia[0-9]*"


class DeviceLostError(EngineError):
    """The GPU refuses all further work from this process."""


def unusable_gpu() -> str | None:
    """If this process is given an NVIDIA GPU that torch cannot use: why, and the fix."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or torch.cuda.is_available() or not (glob.glob(_GPU_FILES) or torch.cuda.device_count()):
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA; delete .venv and run `make install CUDA=1`"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f"torch {torch.__version__} cannot start CUDA ({describe(error)}). It needs an NVIDIA driver for CUDA "
            f"{torch.version.cuda}: update the driver, or install a build of torch for the CUDA version that "
            "nvidia-smi shows"
        )
    return None


class Device:
    def __init__(self, where: torch.device) -> None:
        self.is_gpu = where.type == "cuda"
        # Each thread has a current GPU of its own, so "cuda" is pinned down once.
        needs_index = self.is_gpu and where.index is None
        self.where = torch.device("cuda", torch.cuda.current_device()) if needs_index else where
        self.return_memory()
        self.free_at_start = self.free_memory()

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.where)[0] if self.is_gpu else host.free_memory()

    def return_memory(self) -> None:
        """Hands the driver what torch has cached. Never raises, as it also runs after the GPU is lost."""
        if self.is_gpu:
            with CAPTURE_LOCK, contextlib.suppress(RuntimeError), torch.cuda.device(self.where):
                self.synchronize()
                torch.cuda.empty_cache()

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.current_stream(self.where).synchronize()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes this the thread's GPU, and tells an error that passes from one that is final."""
        try:
            with torch.cuda.device(self.where) if self.is_gpu else contextlib.nullcontext():
                yield
        except torch.OutOfMemoryError as error:
            advice = "lower gpu_memory_utilization, kv_cache_bytes or max_step_tokens"
            raise MemoryError(f"{self.where} is out of memory; {advice} ({describe(error)})") from error
        except Exception as error:
            try:
                self.synchronize()  # after a fatal error, every CUDA call repeats it
            except RuntimeError:
                raise DeviceLostError(f"{self.where} failed for good: {describe(error)}") from error
            raise
