"""Chooses the fastest backend that can run here. An implementation is imported only once chosen."""

import gc
import logging
import traceback

import torch

from engine.backends.protocol import Backend, StepLimits
from engine.backends.torch.device import DeviceLostError
from engine.config import EngineConfig
from engine.errors import ModelLoadError, describe
from engine.models.weights import DecoderWeights

logger = logging.getLogger(__name__)

# Enough tokens to keep the multipliers busy. More would only lengthen the pause between streamed tokens.
STEP_TOKENS = {"cpu": 512, "cuda": 4096}


def transformers_backend(config: EngineConfig, missing: str | None) -> Backend:
    """`missing` is what our decoder lacks for this model, if anything."""
    for_decoder_only = {
        "backend": config.backend not in ("auto", "transformers"),
        "quantization": config.quantization is not None,
        "tensor_parallel_size": config.tensor_parallel_size > 1,
    }
    if name := next((name for name, is_set in for_decoder_only.items() if is_set), None):
        obstacle = f"which lacks {missing}" if missing else "not backend 'transformers'"
        raise ValueError(f"{name}={getattr(config, name)!r} needs our own decoder, {obstacle}")

    from engine.backends.transformers.backend import TransformersBackend

    return TransformersBackend(choose_device(config), config, missing)


def select_backend(weights: DecoderWeights, config: EngineConfig) -> Backend:
    """For a model that our decoder covers."""
    device, shape = choose_device(config), weights.shard.narrow(weights.architecture)
    dtype = weights.embedding().widened().format if config.dtype == "auto" else config.dtype
    if config.tensor_parallel_size > 1:
        from engine.backends.tensor_parallel.backend import TensorParallelBackend

        return TensorParallelBackend(weights, device, dtype, config)
    fallback_reason = None
    prefers_cuda = _prefers_cuda(device, config)
    if device.type == "cpu" and config.backend != "torch" and not prefers_cuda:
        try:
            from engine.backends.cpu.backend import CpuBackend
        except ImportError as error:
            fallback_reason = f"the native CPU extension is missing ({describe(error)}); run `make install`"
            if config.backend == "cpu" or config.quantization:
                raise ModelLoadError(fallback_reason) from error
            logger.warning("FALLING BACK TO THE TORCH BACKEND, several times slower: %s", fallback_reason)
        else:
            return CpuBackend(shape, dtype, config.quantization, config.num_threads)
    if config.backend == "cpu":
        raise ValueError(f"backend 'cpu' cannot run on device {device}")
    if config.quantization and (config.quantization == "w8a8" or not prefers_cuda):
        able = "cpu" if config.quantization == "w8a8" else "cpu or cuda"
        raise ValueError(f"quantization {config.quantization!r} needs the {able} backend")
    if prefers_cuda:
        try:
            limits = step_limits(config, config.max_seq_len or weights.max_positions)
            return _start_cuda(weights, device, dtype, limits, config.quantization)
        except (ModelLoadError, DeviceLostError, MemoryError):
            raise  # the torch backend would fare no better
        except Exception as error:
            fallback_reason = f"the cuda backend failed its first-start check ({describe(error)})"
            if config.backend == "cuda" or config.quantization:
                raise ModelLoadError(fallback_reason) from error
            # As text: a log record that kept the traceback would keep the weights on the GPU.
            details = traceback.format_exc()
            logger.warning("FALLING BACK TO THE TORCH BACKEND, several times slower: %s\n%s", fallback_reason, details)
        gc.collect()

    from engine.backends.torch.backend import TorchBackend

    backend = TorchBackend(shape, device, dtype)
    if fallback_reason:
        backend.description += f", which is slow, because {fallback_reason}"
    return backend


def step_limits(config: EngineConfig, max_seq_len: int) -> StepLimits:
    tokens = config.max_step_tokens or STEP_TOKENS[choose_device(config).type]
    return StepLimits(max(tokens, config.max_batch_size), config.max_batch_size, max_seq_len)


def _prefers_cuda(device: torch.device, config: EngineConfig) -> bool:
    return config.backend == "cuda" or (config.backend == "auto" and device.type == "cuda")


def _start_cuda(
    weights: DecoderWeights, device: torch.device, dtype: str, limits: StepLimits, quantization: str | None
) -> Backend:
    import triton

    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise ModelLoadError("backend 'cuda' needs a GPU, or TRITON_INTERPRET=1 to test its kernels on the CPU")

    from engine.backends.cuda.first_start import start_checked

    return start_checked(weights, device, dtype, limits, quantization)


def choose_device(config: EngineConfig) -> torch.device:
    if config.device == "auto":
        wants_cpu = config.backend == "cpu" or (config.quantization is not None and config.backend != "cuda")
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
