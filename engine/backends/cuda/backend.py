"""Queues each step's work on the GPU, and waits only when its tokens are collected."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from engine.backends.cuda.buckets import Bucket, Buckets
from engine.backends.cuda.graphs import Graphs
from engine.backends.cuda.layout import Layout, lay_out
from engine.backends.cuda.matrices import CudaMatrices
from engine.backends.cuda.operations import CudaOperations, KernelSetup
from engine.backends.cuda.sampler import Sampler
from engine.backends.cuda.transfer import Mirror, packed_size
from engine.backends.protocol import BLOCK_SIZE, FROM_HOST, Batch, Forward, StepLimits
from engine.backends.torch.backend import DecoderBackend
from engine.models.architecture import Architecture
from engine.models.weights import DecoderWeights
from engine.sampling.rows import Sampled, SamplingRows

# Holds the tables of 67 million tokens. A step with more is launched kernel by kernel.
UPLOAD_BYTES = 8 * 2**20
HEAD_IN_GRAPH = 256  # decode buckets up to this size; for the others, logits would take too much memory
_NOTHING = torch.empty(0)


class CudaBackend(DecoderBackend):
    name = "cuda"

    def __init__(
        self, shape: Architecture, where: torch.device, dtype: str, limits: StepLimits, quantization: str | None = None
    ) -> None:
        super().__init__(shape, where, dtype)
        device, self._limits, self.use_graphs = self.device, limits, True
        self.description = f"cuda ({device.where}, {quantization or dtype}{'' if device.is_gpu else ', interpreted'})"
        self.matrices = CudaMatrices(device.where, self._dtype, quantization)
        self._setup: KernelSetup | None = None
        self._buckets: Buckets | None = None
        with device.in_use():
            self._inputs = Mirror(device, UPLOAD_BYTES)
            self._sampler = Sampler(device, shape.vocab_size, limits.tokens)
            self._graphs = Graphs(device)
        self._cache: list[torch.Tensor] = []
        self._graph_logits = self._graph_hidden = _NOTHING  # where every graph leaves its result
        self._hidden: torch.Tensor | None = None  # of the last forward pass, unless that made its logits too

    def load_weights(self, weights: DecoderWeights) -> None:
        if self.decoder is None:  # or the first-start check has loaded them
            with self.device.in_use():
                self._setup = KernelSetup(self._shape, self.device.where, self._dtype, self._limits.seq_len)
            self._buckets = self._buckets or Buckets(self._limits, self._setup.attention.tile_tokens)
            super().load_weights(weights)

    def release_weights(self) -> None:
        self._setup = None
        super().release_weights()

    def allocate_cache(self, num_blocks: int) -> None:
        """Also captures the graphs, which hold the addresses of the cache and of the weights."""
        assert self._buckets is not None
        shape, buckets = self._shape, self._buckets.all
        block = (shape.num_kv_heads, BLOCK_SIZE, shape.head_size)
        empty = partial(torch.empty, dtype=self._dtype, device=self.device.where)
        try:
            with self.device.in_use():
                self._cache = list(empty(2 * shape.cache_layout.layers_per_block, num_blocks, *block))
                self._graph_logits = empty(next(filter(_has_head, buckets)).tokens, shape.vocab_size)
                self._graph_hidden = empty(buckets[0].tokens, shape.hidden_size)
                self._graphs.capture(buckets, self._prepare_capture)
        except BaseException:
            self.release_cache()
            raise

    def release_cache(self) -> None:
        self.device.return_memory()  # a step that nobody collected may still be running
        self._graphs.clear()
        self._cache, self._graph_logits, self._graph_hidden, self._hidden = [], _NOTHING, _NOTHING, None
        self.device.return_memory()

    def step(self, batch: Batch, rows: SamplingRows) -> Sampled:
        self.launch(None, Forward(batch, np.full_like(batch.tokens, FROM_HOST)))
        self.launch(rows, None)
        return self.collect()

    def launch(self, rows: SamplingRows | None, forward: Forward | None) -> None:
        assert self.decoder is not None and self._setup is not None and self._buckets is not None
        arrays: list[np.ndarray] = []
        bucket = None
        if forward is not None:
            layout = lay_out(*forward, self._setup.attention.tile_tokens)
            if self.use_graphs and (bucket := self._buckets.find(layout)) is not None:
                arrays = [bucket.pack(layout), layout.blocks]
            if bucket is None or packed_size(arrays) > self._inputs.capacity:
                arrays, bucket = list(layout), None
        layout_end = len(arrays)
        if rows is not None:
            arrays += self._sampler.arrays(rows)

        with self.device.in_use():
            uploaded = self._inputs.upload(arrays)
            if rows is not None:
                self._sampler.launch(rows, uploaded[layout_end:], self.logits)
            self._hidden = None
            if bucket is not None:
                self._graphs.replay(bucket)
                self._hidden = None if _has_head(bucket) else self._graph_hidden
            elif forward is not None:
                self._hidden = self.decoder.forward(self._operations(Layout(*uploaded[:layout_end])))

    def collect(self) -> Sampled:
        with self.device.in_use():
            return self._sampler.collect()

    def logits(self, rows: slice) -> torch.Tensor:
        """Some rows of the forward pass that was launched last."""
        assert self.decoder is not None
        return self._graph_logits[rows] if self._hidden is None else self.decoder.logits(self._hidden[rows])

    def _operations(self, layout: Layout[torch.Tensor]) -> CudaOperations:
        assert self._setup is not None
        return CudaOperations(self._setup, layout, self._cache, self._sampler.tokens)

    def _prepare_capture(self, bucket: Bucket) -> Callable[[], object]:
        assert self.decoder is not None
        decoder, logits, hidden = self.decoder, self._graph_logits[: bucket.tokens], self._graph_hidden[: bucket.tokens]
        layout = bucket.unpack(*self._inputs.upload([bucket.padding, np.zeros(1, np.int32)]))
        if _has_head(bucket):
            return lambda: decoder.logits(decoder.forward(self._operations(layout)), out=logits)
        return lambda: hidden.copy_(decoder.forward(self._operations(layout)))


def _has_head(bucket: Bucket) -> bool:
    """Few of a mixed step's tokens need logits, so its head is launched apart, for just those."""
    return not bucket.is_mixed and bucket.tokens <= HEAD_IN_GRAPH
