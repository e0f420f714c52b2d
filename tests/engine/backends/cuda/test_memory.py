"""Sizing the pool, on a device whose memory is simulated."""

import pytest
import torch

from engine import DynamicInferenceEngine
from engine.backends.torch.backend import TorchBackend
from engine.errors import ModelLoadError
from engine.execution import loading
from tests.engine.backends.cuda.support import INTERPRETED

MB = 2**20


class SimulatedGpu(TorchBackend):
    """100 MB are free at first. The weights take 30, and a step 1 per 8 rows until the cache is released."""

    def __init__(self, weights, config):
        super().__init__(weights.architecture, torch.device("cpu"), "float32")
        self.device.is_gpu, self.device.free_at_start = True, 100 * MB
        self._cache_bytes = self._step_bytes = 0

    def load_weights(self, weights):
        pass

    def release_weights(self):
        pass

    def allocate_cache(self, num_blocks):
        self._cache_bytes = num_blocks * self.block_bytes

    def release_cache(self):
        self._cache_bytes = self._step_bytes = 0

    def step(self, batch, rows):
        self._step_bytes = len(rows.target) * MB // 8

    def free_memory(self):
        return 70 * MB - self._cache_bytes - self._step_bytes


@pytest.mark.parametrize("max_seq_len", [None, 50])
def test_the_pool_is_what_the_largest_step_leaves_of_the_share(small_model, monkeypatch, max_seq_len):
    monkeypatch.setattr(loading, "select_backend", SimulatedGpu)
    options = {"max_step_tokens": 160, "max_seq_len": max_seq_len}
    with DynamicInferenceEngine.from_pretrained(small_model, gpu_memory_utilization=0.75, **options) as engine:
        stats = engine.stats()
        assert stats.total_kv_blocks * stats.kv_block_bytes == (75 - 30 - 20) * MB
        assert engine._core.executor.scheduler.pool.cache_allowance == stats.total_kv_blocks
    with pytest.raises(ModelLoadError, match="25 MiB are missing at gpu_memory_utilization"):
        DynamicInferenceEngine.from_pretrained(small_model, gpu_memory_utilization=0.25, **options)


@pytest.mark.parametrize("value", [0, 1.5, float("nan"), "most"])
def test_a_bad_share_is_refused_by_name(small_model, value):
    with pytest.raises(ValueError, match="gpu_memory_utilization"):
        DynamicInferenceEngine.from_pretrained(small_model, gpu_memory_utilization=value)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter stands in for a GPU")
def test_the_cuda_backend_needs_a_gpu(small_model):
    with pytest.raises(ModelLoadError, match="needs a GPU"):
        DynamicInferenceEngine.from_pretrained(small_model, backend="cuda", device="cpu")
