"""Runs a transformers model behind the backend protocol."""

import gc
from dataclasses import replace

import torch

from engine import host
from engine.backends.protocol import Batch
from engine.backends.torch.device import Device
from engine.backends.transformers.check import choose_batching
from engine.backends.transformers.loading import load_module
from engine.backends.transformers.model import Model
from engine.backends.transformers.packed import Packed
from engine.backends.transformers.spans import Batching, passes, spans_of
from engine.config import EngineConfig
from engine.models.checkpoint import Checkpoint
from engine.models.files import reading
from engine.sampling.reference import sample
from engine.sampling.rows import Sampled, SamplingRows

MAX_LOGITS_PER_PASS = 2**26


class TransformersBackend:
    """Its description and sizes are known once the weights are loaded."""

    name = "transformers"
    description: str
    block_bytes: int
    weight_bytes: int
    is_paged: bool

    def __init__(self, device: torch.device, config: EngineConfig, reason: str | None) -> None:
        self._config, self._reason = config, reason
        self._threads = config.num_threads or min(torch.get_num_threads(), host.usable_cores())
        self._batching: Batching | None = None
        self._staged: Batching | None = None
        self.device = Device(device)

    def load_weights(self, checkpoint: Checkpoint, /) -> None:
        self._vocab_size = checkpoint.vocab_size
        with reading(checkpoint.name), self.device.in_use():
            model = Model(load_module(checkpoint, self.device.where, self._config))
            self.weight_bytes = model.module.get_memory_footprint()
            with torch.inference_mode():
                self._batching = choose_batching(model, checkpoint.vocab_size)
        self.is_paged = isinstance(self._batching, Packed)
        self.block_bytes = self._batching.block_bytes
        dtype = str(model.dtype).removeprefix("torch.")
        self._config = replace(self._config, dtype=dtype)  # later weights must fit the same cache
        self.description = f"transformers ({self.device.where}, {dtype}, {self._batching.description})"
        if self._reason:
            self.description += f", because our own decoder lacks {self._reason}"

    def stage_weights(self, checkpoint: Checkpoint, /) -> None:
        serving = self._batching
        try:
            self.load_weights(checkpoint)
            self._staged = self._batching
        finally:
            self._batching = serving

    def commit_weights(self, adopt: bool, /) -> None:
        self._batching, self._staged = self._staged if adopt else self._batching, None
        self._return_memory()

    def release_weights(self) -> None:
        self._batching = None
        self._return_memory()

    def _return_memory(self) -> None:
        gc.collect()  # a model's modules can refer to each other
        self.device.return_memory()

    def free_memory(self) -> int:
        return self.device.free_memory()

    def allocate_cache(self, num_blocks: int) -> None:
        assert self._batching is not None
        with self.device.in_use():
            self._batching.allocate(num_blocks)

    def release_cache(self) -> None:
        if self._batching is not None:
            self._batching.allocate(0)
        self.device.return_memory()

    @torch.inference_mode()
    def step(self, batch: Batch, rows: SamplingRows) -> Sampled:
        assert self._batching is not None
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        vocab_size, spans = self._vocab_size, spans_of(batch)
        out, first_row = Sampled.empty(rows, vocab_size), 0
        self._batching.begin_step(spans)
        with self.device.in_use():
            for part in passes(spans, MAX_LOGITS_PER_PASS // vocab_size):
                logits = self._batching.forward(part)
                sample(logits, rows, first_row, out)
                first_row += len(logits)
        return out
