"""Loads a checkpoint into a backend and sizes its KV cache."""

import contextlib
import logging
import os
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from engine.backends.protocol import (
    BLOCK_SIZE,
    Backend,
    DraftingBackend,
    GpuBackend,
    RemoteBackend,
    StepLimits,
    cache_windows,
)
from engine.backends.select import select_backend, step_limits, transformers_backend, with_gpu_defaults
from engine.backends.trial import cache_budget
from engine.config import EngineConfig
from engine.errors import ModelLoadError
from engine.execution.prepare import Preparer
from engine.execution.reloading import OpenedModel
from engine.execution.speculation.sources import choose_sources, open_draft_model, refuse_unsupported
from engine.models.checkpoint import Checkpoint, ModelSource
from engine.models.configuration import sequence_limit
from engine.models.versions import WeightVersion
from engine.models.weights import DecoderWeights, missing_from_decoder
from engine.scheduling.block_pool import BlockPool, most_blocks
from engine.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

MIN_PREFIX_CACHE_BYTES = 128 * 2**20


@dataclass(frozen=True)
class LoadedModel:
    backend: Backend
    pool: BlockPool
    preparer: Preparer
    limits: StepLimits
    model: OpenedModel
    draft_model: OpenedModel | None
    version: WeightVersion
    drafters: tuple[str, ...] = ()

    @property
    def max_batch_size(self) -> int:
        return self.limits.sequences


@contextlib.contextmanager
def _ordinary_tensors() -> Iterator[None]:
    """A tensor that is made in the caller's inference mode could not be written on the engine's thread."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@_ordinary_tensors()
def load_model(model: ModelSource, config: EngineConfig) -> LoadedModel:
    if config.tensor_parallel_size > 1 and not isinstance(model, str | os.PathLike):  # each rank would get all of it
        raise ValueError("tensor_parallel_size needs a checkpoint on disk: call save_pretrained, and pass that folder")
    checkpoint = Checkpoint(model, config)
    preparer = load_preparer(checkpoint, config)
    missing = missing_from_decoder(checkpoint)
    config = config if missing else with_gpu_defaults(config)
    limits = step_limits(config, preparer.max_seq_len)
    weights: Checkpoint | DecoderWeights
    if missing or config.backend == "transformers":
        weights, backend = checkpoint, transformers_backend(config, missing)
    else:
        backend = select_backend(weights := DecoderWeights(checkpoint), config)
    draft = None
    try:
        refuse_unsupported(backend, config)
        if isinstance(backend, DraftingBackend) and config.draft_model is not None:
            draft_checkpoint = open_draft_model(checkpoint, config.draft_model)
            draft = OpenedModel(draft_checkpoint, DecoderWeights(draft_checkpoint))
            backend.use_draft_model(draft.weights)
        version = WeightVersion.of(checkpoint)
        backend.load_weights(weights)
        if isinstance(weights, DecoderWeights):
            kept_share = 0.0 if config.quantization else getattr(backend, "kept_share", 0.0)
            backend.description += weights.describe_storage(kept_share, is_requantized=config.quantization is not None)
        drafters = choose_sources(backend, config)
        set_aside = backend.copy_bytes if isinstance(backend, DraftingBackend) and "self" in drafters else 0
        pool = _make_pool(backend, config, limits, preparer.vocab_size, set_aside)
        backend.allocate_cache(pool.num_blocks)
    except BaseException:
        if isinstance(backend, RemoteBackend):
            backend.close()
        raise
    capacity = _longest_sequence(pool.num_blocks, backend, limits)
    if capacity < preparer.max_seq_len:
        logger.warning("The KV cache holds %d tokens, so requests are limited to that length", capacity)
        preparer = replace(preparer, max_seq_len=capacity)
    return LoadedModel(backend, pool, preparer, limits, OpenedModel(checkpoint, weights), draft, version, drafters)


def load_preparer(checkpoint: Checkpoint, config: EngineConfig) -> Preparer:
    """The tokenizer and limits, without loading the weights."""
    max_seq_len = sequence_limit(checkpoint.text_config, config.max_seq_len)
    pretrained = checkpoint.load_tokenizer()
    eos_ids, generation_config = checkpoint.eos_ids(pretrained), checkpoint.reader.generation_config
    return Preparer(Tokenizer(pretrained), checkpoint.vocab_size, max_seq_len, eos_ids, generation_config)


def _blocks_for(tokens: int, backend: Backend, limits: StepLimits) -> int:
    return most_blocks(tokens, cache_windows(backend), BLOCK_SIZE, limits.tokens)


def _longest_sequence(num_blocks: int, backend: Backend, limits: StepLimits) -> int:
    return bisect_right(range(1, limits.seq_len + 1), num_blocks, key=lambda n: _blocks_for(n, backend, limits))


def _make_pool(
    backend: Backend, config: EngineConfig, limits: StepLimits, vocab_size: int, set_aside: int
) -> BlockPool:
    """`set_aside` is memory that is free now, and will be taken later."""
    if not getattr(backend, "is_paged", True):
        return _size_pool(backend, replace(config, prefix_cache_bytes=0), limits)
    if isinstance(backend, GpuBackend) and backend.device.is_gpu and config.kv_cache_bytes is None:
        return _size_gpu_pool(backend, config, limits, vocab_size)
    return _size_pool(backend, config, limits, set_aside)


def _size_gpu_pool(backend: GpuBackend, config: EngineConfig, limits: StepLimits, vocab_size: int) -> BlockPool:
    """GPU memory is taken all at once, so idle blocks cost nothing, and any of them may cache a prefix."""
    utilization = config.gpu_memory_utilization
    budget = cache_budget(backend, limits, vocab_size, utilization)
    if budget < (least := _blocks_for(1, backend, limits) * backend.block_bytes):
        raise ModelLoadError(
            f"no GPU memory is left for the KV cache: {(least - budget) / 2**20:.0f} MiB are missing "
            f"at gpu_memory_utilization={utilization}; raise that, or lower max_step_tokens or max_batch_size"
        )
    prefix_bytes = budget if config.prefix_cache_bytes is None else config.prefix_cache_bytes
    allowance = -(-prefix_bytes // backend.block_bytes)
    return BlockPool(budget // backend.block_bytes, BLOCK_SIZE, allowance, cache_windows(backend))


def _size_pool(backend: Backend, config: EngineConfig, limits: StepLimits, set_aside: int = 0) -> BlockPool:
    prefix_bytes = config.prefix_cache_bytes
    if prefix_bytes is None:
        prefix_bytes = config.kv_cache_bytes or max(MIN_PREFIX_CACHE_BYTES, backend.weight_bytes // 8)
    allowance = -(-prefix_bytes // backend.block_bytes)
    windows = cache_windows(backend)
    if config.kv_cache_bytes is None:
        most_useful = limits.sequences * _blocks_for(limits.seq_len, backend, limits) + allowance
        on_gpu = isinstance(backend, GpuBackend) and backend.device.is_gpu
        share = config.kv_cache_memory_share / (1 if on_gpu else config.data_parallel_size)  # replicas share the host
        affordable = int((backend.free_memory() - set_aside * config.data_parallel_size) * share) // backend.block_bytes
        return BlockPool(max(len(windows), min(most_useful, affordable)), BLOCK_SIZE, allowance, windows)
    if config.kv_cache_bytes < (least := len(windows) * backend.block_bytes):
        raise ValueError(f"kv_cache_bytes must be at least {least}, the size of one block of every layer")
    if config.kv_cache_bytes > (free := backend.free_memory()):
        raise ValueError(f"kv_cache_bytes is {config.kv_cache_bytes}, but only {free} bytes are free")
    return BlockPool(config.kv_cache_bytes // backend.block_bytes, BLOCK_SIZE, allowance, windows)
