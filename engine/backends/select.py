"""Chooses the fastest backend that can run here. An implementation is imported only once chosen."""

import logging

import torch

from engine.backends.protocol import Backend
from engine.config import EngineConfig
from engine.errors import ModelLoadError, describe
from engine.models.weights import DecoderWeights

logger = logging.getLogger(__name__)


def select_backend(weights: DecoderWeights, config: EngineConfig) -> Backend:
    device = _device(config)
    dtype = config.dtype
    if dtype == "auto":
        dtype = str(weights.embedding().dtype).removeprefix("torch.")
    fallback_reason = None
    if device.type == "cpu" and config.backend != "torch":
        try:
            from engine.backends.cpu.backend import CpuBackend
        except ImportError as error:
            fallback_reason = f"the native CPU extension is missing ({describe(error)}); run `make install`"
            if config.backend == "cpu" or config.quantization:
                raise ModelLoadError(fallback_reason) from error
            logger.warning("FALLING BACK TO THE TORCH BACKEND, several times slower: %s", fallback_reason)
        else:
            return CpuBackend(weights, dtype, config.quantization, config.num_threads)
    if config.backend == "cpu":
        raise ValueError(f"backend 'cpu' cannot run on device {device}")
    if config.quantization:
        raise ValueError(f"quantization {config.quantization!r} needs the cpu backend")

    from engine.backends.torch.backend import TorchBackend

    backend = TorchBackend(weights, device, dtype)
    if fallback_reason:
        backend.description += f", which is slow, because {fallback_reason}"
    return backend


def _device(config: EngineConfig) -> torch.device:
    if config.device == "auto":
        wants_cpu = config.backend == "cpu" or config.quantization is not None
        return torch.device("cuda" if not wants_cpu and torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(config.device)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N; got {config.device!r}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {device} is not available: torch sees {torch.cuda.device_count()} GPUs")
    return device
