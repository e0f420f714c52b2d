"""Queues each step's work on the GPU, and waits only when its tokens are collected."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from engine.backends.cuda.graphs import DecodeGraphs, bucket_sizes
from engine.backends.cuda.layout import Layout, is_decode, lay_out, pad, padding
from engine.backends.cuda.operations import CudaOperations, KernelSetup
from engine.backends.cuda.sampler import Sampler
from engine.backends.cuda.transfer import Mirror
from engine.backends.protocol import BLOCK_SIZE, FROM_HOST, Batch, Forward, StepLimits
from engine.backends.torch.backend import DecoderBackend
from engine.models.architecture import Architecture
from engine.models.weights import DecoderWeights
from engine.sampling.rows import Sampled, SamplingRows

_UPLOAD_BYTES_PER_TOKEN = 96  # its layout and its sampling row
_UPLOAD_BYTES_FOR_EDITS = 4 * 2**20


class CudaBackend(DecoderBackend):
    name = "cuda"

    def __init__(self, shape: Architecture, where: torch.device, dtype: str, limits: StepLimits) -> None:
        super().__init__(shape, where, dtype)
        device, self._limits, self.use_graphs = self.device, limits, True
        self.description = f"cuda ({device.where}, {dtype}{'' if device.is_gpu else ', interpreted'})"
        self._setup: KernelSetup | None = None
        table_bytes = 4 * limits.sequences * -(-limits.seq_len // BLOCK_SIZE)
        with device.in_use():
            self._inputs = Mirror(
                device, _UPLOAD_BYTES_PER_TOKEN * limits.tokens + table_bytes + _UPLOAD_BYTES_FOR_EDITS
            )
            self._sampler = Sampler(device, shape.vocab_size, limits.tokens)
            self._graphs = DecodeGraphs(device)
        self._cache: list[torch.Tensor] = []
        self._graph_logits: torch.Tensor | None = None
        self._hidden: torch.Tensor | None = None  # of the last forward pass, unless that was a graph

    def load_weights(self, weights: DecoderWeights) -> None:
        if self.decoder is None:  # or the first-start check has loaded them
            with self.device.in_use():
                self._setup = KernelSetup(self._shape, self.device.where, self._dtype, self._limits.seq_len)
            super().load_weights(weights)

    def release_weights(self) -> None:
        self._setup = None
        super().release_weights()

    def allocate_cache(self, num_blocks: int) -> None:
        """Also captures the graphs, which hold the addresses of the cache and of the weights."""
        shape, sizes = self._shape, bucket_sizes(self._limits.sequences)
        block = (shape.num_kv_heads, BLOCK_SIZE, shape.head_size)
        empty = partial(torch.empty, dtype=self._dtype, device=self.device.where)
        try:
            with self.device.in_use():
                self._cache = list(empty(2 * len(shape.layers), num_blocks, *block))
                self._graph_logits = empty(sizes[-1], shape.vocab_size)
                self._graphs.capture(sizes, self._prepare_capture)
        except BaseException:
            self.release_cache()
            raise

    def release_cache(self) -> None:
        self.device.return_memory()  # a step that nobody collected may still be running
        self._graphs.clear()
        self._cache, self._graph_logits, self._hidden = [], None, None
        self.device.return_memory()

    def step(self, batch: Batch, rows: SamplingRows) -> Sampled:
        self.launch(None, Forward(batch, np.full_like(batch.tokens, FROM_HOST)))
        self.launch(rows, None)
        return self.collect()

    def launch(self, rows: SamplingRows | None, forward: Forward | None) -> None:
        assert self.decoder is not None and self._setup is not None
        arrays: list[np.ndarray] = []
        bucket = None
        if forward is not None:
            layout = lay_out(*forward, self._setup.attention.tile_tokens)
            if self.use_graphs and is_decode(layout):
                bucket = self._graphs.bucket_for(len(layout.tokens))
            arrays += layout if bucket is None else pad(layout, bucket)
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
            elif forward is not None:
                self._hidden = self.decoder.forward(self._operations(uploaded[:layout_end]))

    def collect(self) -> Sampled:
        with self.device.in_use():
            return self._sampler.collect()

    def logits(self, rows: slice) -> torch.Tensor:
        """Some rows of the forward pass that was launched last."""
        assert self.decoder is not None and self._graph_logits is not None
        return self._graph_logits[rows] if self._hidden is None else self.decoder.logits(self._hidden[rows])

    def _operations(self, layout: Sequence[torch.Tensor]) -> CudaOperations:
        assert self._setup is not None
        return CudaOperations(self._setup, Layout(*layout), self._cache, self._sampler.tokens)

    def _prepare_capture(self, size: int) -> Callable[[], object]:
        assert self.decoder is not None and self._graph_logits is not None
        decoder, logits = self.decoder, self._graph_logits[:size]
        operations = self._operations(self._inputs.upload(padding(size)))
        return lambda: decoder.logits(decoder.forward(operations), out=logits)
