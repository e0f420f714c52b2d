"""Queues each step's work on the GPU, and waits only when its tokens are collected."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from engine.backends.cuda.buckets import Bucket, Buckets
from engine.backends.cuda.draft_shard import DraftShard
from engine.backends.cuda.graphs import Graphs
from engine.backends.cuda.layout import Layout, lay_out
from engine.backends.cuda.matrices import CudaMatrices
from engine.backends.cuda.operations import CudaOperations, KernelSetup
from engine.backends.cuda.sampler import LOGIT_SLICE, Sampler
from engine.backends.cuda.transfer import Mirror, packed_size
from engine.backends.protocol import (
    BLOCK_SIZE,
    DRAFT_PROMPT_TOKENS,
    DRAFTING_STEP_TOKENS,
    FROM_HOST,
    Batch,
    Forward,
    StepLimits,
)
from engine.backends.torch.backend import DecoderBackend
from engine.models.architecture import Architecture, CacheLayout
from engine.models.lora import Lora
from engine.models.weights import DecoderWeights
from engine.sampling.rows import Sampled, SamplingRows

# Holds the tables of 67 million tokens. A step with more is launched kernel by kernel.
UPLOAD_BYTES = 8 * 2**20
# The engine's thread gets its own cuBLAS handle and workspaces, after the loading thread has sized the cache.
ENGINE_THREAD_BYTES = 128 * 2**20
_NOTHING = torch.empty(0)


class CudaBackend(DecoderBackend):
    name = "cuda"
    copy_bytes = 0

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
        self._dtype_name, self._quantization, self._cache_layout = dtype, quantization, shape.cache_layout
        self._draft: CudaBackend | None = None
        self._cache: list[torch.Tensor] = []
        self._graph_logits = self._graph_hidden = _NOTHING  # where every graph leaves its result
        self._hidden: torch.Tensor | None = None  # of the last forward pass, unless that made its logits too

    def load_weights(self, weights: DecoderWeights) -> None:
        if self.decoder is None:  # or the first-start check has loaded them
            with self.device.in_use():
                self._setup = KernelSetup(self._shape, self.device.where, self._dtype, self._limits.seq_len)
            layer_parameters = self._shape.active_parameters // len(self._shape.layers)
            self._buckets = self._buckets or Buckets(self._limits, self._setup.attention.tile_tokens, layer_parameters)
            self._graphs.expect_new_kernels()
            super().load_weights(weights)

    def stage_weights(self, weights: DecoderWeights) -> None:
        self._graphs.expect_new_kernels()  # they may be stored in another format
        super().stage_weights(weights)

    def use_adapters(self, adapters: Mapping[int, Lora]) -> None:
        """The graphs hold the adapters' addresses too."""
        assert self._buckets is not None
        self.device.return_memory()  # a step that nobody collected may still be running
        self._graphs.clear()
        self._graphs.expect_new_kernels()
        super().use_adapters(adapters)
        if self._cache:
            with self.device.in_use():
                self._graphs.capture(self._buckets.all, self._prepare_capture)

    def release_weights(self) -> None:
        if self._draft is not None:
            self._draft.release_weights()
        self._setup = None
        super().release_weights()

    def free_memory(self) -> int:
        return super().free_memory() - ENGINE_THREAD_BYTES

    def use_draft_model(self, weights: DecoderWeights) -> None:
        """It gets a backend of its own. The two share one block table, in which no window frees its blocks."""
        weights.shard = DraftShard(weights.architecture.vocab_size, self._shape.vocab_size)
        if self._draft is None:
            sequences = min(self._limits.sequences, DRAFTING_STEP_TOKENS)
            tokens = min(self._limits.tokens, sequences + DRAFT_PROMPT_TOKENS)
            shape, limits = (
                weights.shard.narrow(weights.architecture),
                StepLimits(tokens, sequences, self._limits.seq_len),
            )
            self._draft = CudaBackend(shape, self.device.where, self._dtype_name, limits, self._quantization)
            self.block_bytes = self._use_one_group() + self._draft._use_one_group()
        self._draft.load_weights(weights)

    def prepare_draft(self) -> bool:
        return self._draft is not None

    def draft_step(self, batch: Batch, rows: SamplingRows) -> Sampled:
        assert self._draft is not None
        return self._draft.step(batch, rows)

    def allocate_cache(self, num_blocks: int) -> None:
        """Also captures the graphs, which hold the addresses of the cache and of the weights."""
        assert self._setup is not None and self._buckets is not None
        self._setup.cache_layout = self._cache_layout
        shape, buckets = self._shape, self._buckets.all
        block = (shape.num_kv_heads, BLOCK_SIZE, shape.head_size)
        empty = partial(torch.empty, dtype=self._dtype, device=self.device.where)
        try:
            with self.device.in_use():
                self._cache = list(empty(2 * self._cache_layout.layers_per_block, num_blocks, *block))
                self._graph_logits = empty(min(LOGIT_SLICE, self._limits.tokens), shape.vocab_size)
                self._graph_hidden = empty(buckets[0].tokens, shape.hidden_size)
                self._graphs.capture(buckets, self._prepare_capture)
            if self._draft is not None:
                self._draft.allocate_cache(num_blocks)
        except BaseException:
            self.release_cache()
            raise

    def release_cache(self) -> None:
        if self._draft is not None:
            self._draft.release_cache()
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
        skipped, layout_end = (0, len(arrays)) if bucket is None else (len(arrays), 0)
        if rows is not None:
            arrays += self._sampler.arrays(rows)

        with self.device.in_use():
            uploaded = self._inputs.upload(arrays, skipped)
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
        """Up to `LOGIT_SLICE` rows of the forward pass that was launched last. The next call may overwrite them."""
        assert self.decoder is not None
        if self._hidden is None:
            return self._graph_logits[rows]
        hidden = self._hidden[rows]
        return self.decoder.logits(hidden, out=self._graph_logits[: hidden.shape[0]])

    def _use_one_group(self) -> int:
        """Returns the bytes that its layers then take of a block."""
        shape = self._shape
        self._cache_layout = CacheLayout.of([0] * len(shape.layers))
        self.cache_windows = self._cache_layout.windows
        return shape.kv_bytes(BLOCK_SIZE, self._dtype) // shape.cache_layout.layers_per_block * len(shape.layers)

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
    return not bucket.is_mixed and bucket.tokens <= LOGIT_SLICE
