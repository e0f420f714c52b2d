"""Runs the PyTorch decoder on any device."""

from collections.abc import Mapping

import torch

from engine.backends.protocol import BLOCK_SIZE, Batch
from engine.backends.torch.device import Device
from engine.backends.torch.operations import TorchOperations, empty_cache
from engine.models.architecture import Architecture
from engine.models.decoder import Decoder
from engine.models.lora import Lora
from engine.models.matrices import Matrices
from engine.models.weights import DecoderWeights
from engine.sampling.reference import sample
from engine.sampling.rows import Sampled, SamplingRows

LOGIT_SLICE = 64


class DecoderBackend:
    """What the backends of the Python decoder share."""

    name: str

    def __init__(self, shape: Architecture, device: torch.device, dtype: str) -> None:
        self.device, self._shape, self._dtype = Device(device), shape, getattr(torch, dtype)
        self.matrices = Matrices(self.device.where, self._dtype)
        self.decoder: Decoder | None = None
        self._staged: Decoder | None = None
        self.description = f"{self.name} ({device}, {dtype})"
        self.weight_bytes = shape.parameters * self._dtype.itemsize
        self.cache_windows = shape.cache_layout.windows
        self.block_bytes = shape.kv_bytes(BLOCK_SIZE, self._dtype)

    def load_weights(self, weights: DecoderWeights) -> None:
        with self.device.in_use():
            self.decoder = Decoder(weights, self.matrices)
        self.kept_share = self.matrices.kept_share

    def stage_weights(self, weights: DecoderWeights) -> None:
        with self.device.in_use():
            self._staged = Decoder(weights, self.matrices)

    def commit_weights(self, adopt: bool) -> None:
        if adopt:
            assert self.decoder is not None and self._staged is not None
            self._staged.adapters, self.decoder = self.decoder.adapters, self._staged
        self._staged = None
        self.device.return_memory()

    def use_adapters(self, adapters: Mapping[int, Lora]) -> None:
        assert self.decoder is not None
        with self.device.in_use():
            self.decoder.use_adapters(adapters)

    def release_weights(self) -> None:
        self.decoder = None
        self.device.return_memory()

    def free_memory(self) -> int:
        return self.device.free_memory()


class TorchBackend(DecoderBackend):
    name = "torch"
    _cache: torch.Tensor | None = None

    def allocate_cache(self, num_blocks: int) -> None:
        with self.device.in_use():
            self._cache = empty_cache(self._shape, num_blocks, self.device.where, self._dtype)

    def release_cache(self) -> None:
        self._cache = None
        self.device.return_memory()

    @torch.inference_mode()
    def step(self, batch: Batch, rows: SamplingRows) -> Sampled:
        assert self.decoder is not None and self._cache is not None
        out = Sampled.empty(rows, self._shape.vocab_size)
        with self.device.in_use():
            hidden = self.decoder.forward(TorchOperations(self._shape, batch, self._cache))
            for start in range(0, len(hidden), LOGIT_SLICE):
                sample(self.decoder.logits(hidden[start : start + LOGIT_SLICE]), rows, start, out)
        return out
