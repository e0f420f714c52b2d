"""Chooses the fastest backend that can run here. An implementation is imported only once chosen."""

import gc
import logging
import traceback
from dataclasses import replace

import torch

from engine.backends.protocol import Backend, StepLimits
from engine.backends.torch.device import DeviceLostError, unusable_gpu
from engine.config import DEFAULT_BATCH_SIZE, EngineConfig
from engine.errors import ModelLoadError, describe
from engine.models.weights import DecoderWeights

logger = logging.getLogger(__name__)

# Enough tokens to keep the multipliers busy. More would only lengthen the pause between streamed tokens.
STEP_TOKENS = {"cpu": 512, "cuda": 4096}
# The cuda backend's default requests and tokens in a step, for a GPU with at least this many GiB.
GPU_STEP_SIZES = {70: (1024, 8192), 20: (256, 4096), 0: (128, 4096)}


class FirstStartError(ModelLoadError):
    """The cuda backend cannot serve here, though the torch backend may."""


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
    dtype = weights.stored_dtype() if config.dtype == "auto" else config.dtype
    if config.tensor_parallel_size > 1:
        return _start_ranks(weights, device, dtype, config)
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
                raise FirstStartError(fallback_reason) from error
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
    sequences = config.max_batch_size or DEFAULT_BATCH_SIZE
    return StepLimits(max(tokens, sequences), sequences, max_seq_len)


def with_gpu_defaults(config: EngineConfig) -> EngineConfig:
    """For a model that our decoder covers. The other backends go through a step's requests one by one."""
    device = choose_device(config)
    if device.type != "cuda" or not _prefers_cuda(device, config):
        return config
    memory = torch.cuda.get_device_properties(device).total_memory / 2**30
    sequences, tokens = next(sizes for least, sizes in GPU_STEP_SIZES.items() if memory >= least)
    tokens = config.max_step_tokens or tokens
    sequences = config.max_batch_size or min(sequences, max(tokens, DEFAULT_BATCH_SIZE))
    return replace(config, max_batch_size=sequences, max_step_tokens=tokens)


def _start_ranks(weights: DecoderWeights, device: torch.device, dtype: str, config: EngineConfig) -> Backend:
    """No rank may fall back by itself, as the others would wait for it in a collective. All start again together."""
    from engine.backends.tensor_parallel.backend import TensorParallelBackend

    if config.backend != "auto" or not _prefers_cuda(device, config):
        return TensorParallelBackend(weights, device, dtype, config)
    try:
        return TensorParallelBackend(weights, device, dtype, replace(config, backend="cuda"))
    except (FirstStartError, DeviceLostError) as error:
        if config.quantization or not any(isinstance(each, FirstStartError) for each in (error, error.__cause__)):
            raise
        reason = str(error)
    logger.warning("FALLING BACK TO THE TORCH BACKEND, several times slower: %s", reason)
    backend = TensorParallelBackend(weights, device, dtype, replace(config, backend="torch"))
    backend.description += f", which is slow, because {reason}"
    return backend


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


def check_gpu_is_usable(config: EngineConfig) -> None:
    """A GPU that is there and that torch cannot use is an error if it was asked for, and otherwise a warning."""
    asked = str(config.device).startswith("cuda")
    if not (asked or (config.device == "auto" and not _wants_cpu(config))) or not (problem := unusable_gpu()):
        return
    if asked:
        raise ModelLoadError(f"device {config.device} cannot be used: {problem}")
    logger.warning("THIS MACHINE HAS A GPU, BUT THE MODEL WILL RUN ON THE CPU: %s", problem)


def _wants_cpu(config: EngineConfig) -> bool:
    return config.backend == "cpu" or (config.quantization is not None and config.backend != "cuda")


def choose_device(config: EngineConfig) -> torch.device:
    if config.device == "auto":
        return torch.device("cuda" if not _wants_cpu(config) and torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(config.device)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N; got {config.device!r}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {device} is not available: torch sees {torch.cuda.device_count()} GPUs")
    return device
