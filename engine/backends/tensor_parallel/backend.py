"""Several ranks as one backend. Its sizes in bytes are those of all ranks together."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from engine import host
from engine.backends.protocol import BLOCK_SIZE, Batch
from engine.backends.tensor_parallel.group import LOAD_TIMEOUT, Group
from engine.backends.tensor_parallel.sharding import RankShard, check_size
from engine.config import EngineConfig
from engine.models.lora import Lora
from engine.models.weights import DecoderWeights
from engine.sampling.rows import Sampled, SamplingRows


class Devices(NamedTuple):
    """What sizing the KV cache needs of a `Device`."""

    is_gpu: bool
    free_at_start: int


class TensorParallelBackend(Group):
    def __init__(self, weights: DecoderWeights, device: torch.device, dtype: str, config: EngineConfig) -> None:
        size, is_gpu = config.tensor_parallel_size, device.type == "cuda"
        shape, torch_dtype = weights.architecture, getattr(torch, dtype)
        check_size(shape, size)
        configs = _rank_configs(device, dtype, config)
        self.weight_bytes = shape.parameters * torch_dtype.itemsize
        self.block_bytes = size * RankShard(shape, 0, size).narrow(shape).kv_bytes(BLOCK_SIZE, torch_dtype)
        self.cache_windows = shape.cache_layout.windows
        self._memories = size if is_gpu else 1
        super().__init__(size)
        try:
            with tempfile.NamedTemporaryFile(prefix="tideloop-ranks-") as rendezvous:
                ranks = self.call("start", weights, configs, rendezvous.name, timeout=LOAD_TIMEOUT)
        except BaseException:
            self.close()
            raise
        self.name: str = ranks[0].name
        self.description = f"{size} tensor-parallel ranks on {'NCCL' if is_gpu else 'Gloo'}: {ranks[0].description}"
        self.device = Devices(is_gpu, self._memories * min(rank.free_memory for rank in ranks))

    def load_weights(self, weights: DecoderWeights) -> None:
        self.kept_share: float = min(self.call("load_weights", weights, timeout=LOAD_TIMEOUT))

    def stage_weights(self, weights: DecoderWeights) -> None:
        self.call("stage_weights", weights, timeout=LOAD_TIMEOUT)

    def commit_weights(self, adopt: bool) -> None:
        self.call("commit_weights", adopt)

    def use_adapters(self, adapters: Mapping[int, Lora]) -> None:
        self.call("use_adapters", adapters, timeout=LOAD_TIMEOUT)

    def release_weights(self) -> None:
        self.call("release_weights")

    def free_memory(self) -> int:
        """Every rank holds part of every block, so the fullest GPU decides."""
        return self._memories * min(self.call("free_memory"))

    def allocate_cache(self, num_blocks: int) -> None:
        self.call("allocate_cache", num_blocks)

    def release_cache(self) -> None:
        self.call("release_cache")

    def step(self, batch: Batch, rows: SamplingRows) -> Sampled:
        return self.call("step", batch, rows)[0]


def _rank_configs(device: torch.device, dtype: str, config: EngineConfig) -> list[EngineConfig]:
    size, first = config.tensor_parallel_size, device.index or 0
    if config.backend == "cpu" or config.quantization:
        setting = "quantization" if config.quantization else "backend 'cpu'"
        raise ValueError(f"{setting} does not work with tensor_parallel_size; on CPUs, data_parallel_size is faster")
    if device.type == "cuda" and first + size > (count := torch.cuda.device_count()):
        raise ValueError(f"tensor_parallel_size={size} needs {size} GPUs from cuda:{first} on, but torch sees {count}")
    common = replace(
        config,
        dtype=dtype,
        backend="torch" if device.type == "cpu" and config.backend == "auto" else config.backend,
        num_threads=max(1, (config.num_threads or host.usable_cores()) // size),
        tensor_parallel_size=1,
        tokenizer=None,
        adapter=None,  # the weights bring it along
    )
    return [replace(common, device="cpu" if device.type == "cpu" else f"cuda:{first + rank}") for rank in range(size)]
