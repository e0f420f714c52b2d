"""Loads a checkpoint into a backend and sizes its KV cache."""

import logging
import os
from dataclasses import dataclass

from engine.backends.protocol import BLOCK_SIZE, Backend
from engine.backends.select import select_backend
from engine.config import EngineConfig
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

    pool = _size_pool(backend, config, max_seq_len)
    if (capacity := pool.num_blocks * BLOCK_SIZE) < max_seq_len:
        logger.warning("The KV cache holds %d tokens, so requests are limited to that length", capacity)
        max_seq_len = capacity
    backend.allocate_cache(pool.num_blocks)
    preparer = Preparer(Tokenizer(pretrained), shape.vocab_size, max_seq_len, checkpoint.eos_ids(pretrained))
    return LoadedModel(backend, pool, preparer)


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
