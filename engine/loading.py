"""Loads a checkpoint into a backend and sizes its KV cache."""

import logging
import os
from dataclasses import dataclass

from engine.backends.protocol import BLOCK_SIZE, Backend, GpuBackend
from engine.backends.select import select_backend, step_limits
from engine.backends.trial import cache_budget
from engine.config import EngineConfig
from engine.errors import ModelLoadError
from engine.kv_cache import BlockPool
from engine.models.checkpoint import Checkpoint
from engine.models.weights import DecoderWeights
from engine.prepare import Preparer
from engine.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

KV_SHARE_OF_FREE_MEMORY = 0.5
MIN_PREFIX_CACHE_BYTES = 128 * 2**20


@dataclass(frozen=True)
class LoadedModel:
    backend: Backend
    pool: BlockPool
    preparer: Preparer
    max_step_tokens: int


def load_model(model: str | os.PathLike[str], config: EngineConfig) -> LoadedModel:
    checkpoint = Checkpoint(model)
    weights = DecoderWeights(checkpoint)
    shape = weights.architecture
    max_seq_len = config.max_seq_len or shape.max_positions
    if max_seq_len > shape.max_positions:
        raise ValueError(f"max_seq_len is {max_seq_len}, but this model's limit is {shape.max_positions}")
    backend = select_backend(weights, config)
    pretrained = checkpoint.load_tokenizer()
    backend.load_weights()

    if isinstance(backend, GpuBackend) and backend.device.is_gpu and config.kv_cache_bytes is None:
        pool = _size_gpu_pool(backend, config, weights)
    else:
        pool = _size_pool(backend, config, max_seq_len)
    if (capacity := pool.num_blocks * BLOCK_SIZE) < max_seq_len:
        logger.warning("The KV cache holds %d tokens, so requests are limited to that length", capacity)
        max_seq_len = capacity
    backend.allocate_cache(pool.num_blocks)
    preparer = Preparer(Tokenizer(pretrained), shape.vocab_size, max_seq_len, checkpoint.eos_ids(pretrained))
    return LoadedModel(backend, pool, preparer, step_limits(weights, config).tokens)


def load_preparer(model: str | os.PathLike[str], config: EngineConfig) -> Preparer:
    checkpoint = Checkpoint(model)
    shape, pretrained = DecoderWeights(checkpoint).architecture, checkpoint.load_tokenizer()
    max_seq_len = config.max_seq_len or shape.max_positions
    return Preparer(Tokenizer(pretrained), shape.vocab_size, max_seq_len, checkpoint.eos_ids(pretrained))


def _size_gpu_pool(backend: GpuBackend, config: EngineConfig, weights: DecoderWeights) -> BlockPool:
    """GPU memory is taken all at once, so idle blocks cost nothing, and any of them may cache a prefix."""
    utilization = config.gpu_memory_utilization
    budget = cache_budget(backend, step_limits(weights, config), weights.architecture.vocab_size, utilization)
    if budget < backend.block_bytes:
        raise ModelLoadError(
            f"no GPU memory is left for the KV cache: {(backend.block_bytes - budget) / 2**20:.0f} MiB are missing "
            f"at gpu_memory_utilization={utilization}; raise that, or lower max_step_tokens or max_batch_size"
        )
    prefix_bytes = budget if config.prefix_cache_bytes is None else config.prefix_cache_bytes
    return BlockPool(budget // backend.block_bytes, BLOCK_SIZE, -(-prefix_bytes // backend.block_bytes))


def _size_pool(backend: Backend, config: EngineConfig, max_seq_len: int) -> BlockPool:
    prefix_bytes = config.prefix_cache_bytes
    if prefix_bytes is None:
        prefix_bytes = config.kv_cache_bytes or max(MIN_PREFIX_CACHE_BYTES, backend.weight_bytes // 8)
    allowance = -(-prefix_bytes // backend.block_bytes)
    if config.kv_cache_bytes is None:
        most_useful = config.max_batch_size * -(-max_seq_len // BLOCK_SIZE) + allowance
        affordable = int(backend.free_memory() * KV_SHARE_OF_FREE_MEMORY) // backend.block_bytes
        return BlockPool(max(1, min(most_useful, affordable)), BLOCK_SIZE, allowance)
    if config.kv_cache_bytes < backend.block_bytes:
        raise ValueError(f"kv_cache_bytes must be at least {backend.block_bytes}, the size of one block")
    if config.kv_cache_bytes > (free := backend.free_memory()):
        raise ValueError(f"kv_cache_bytes is {config.kv_cache_bytes}, but only {free} bytes are free")
    return BlockPool(config.kv_cache_bytes // backend.block_bytes, BLOCK_SIZE, allowance)
