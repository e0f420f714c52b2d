"""The decoder's operations as Triton kernels. None reads a tensor's values on the host, so a call never waits."""

import torch
from torch import Tensor

from engine.backends.cuda.kernels.attention import PagedAttention
from engine.backends.cuda.kernels.rope import rotate_and_cache
from engine.backends.cuda.kernels.rowwise import add_and_norm, embed, gated_silu
from engine.backends.cuda.layout import Layout
from engine.models.architecture import Architecture, Experts, Rope
from engine.models.decoder import Stack

_INTERPRETED_PROCESSORS = 2  # few programs, but enough that small batches split their contexts


class KernelSetup:
    """What the kernels need for one model, whatever the step."""

    def __init__(self, shape: Architecture, device: torch.device, dtype: torch.dtype, max_seq_len: int) -> None:
        processors = _INTERPRETED_PROCESSORS
        if device.type == "cuda":
            processors = torch.cuda.get_device_properties(device).multi_processor_count
        self.shape = shape
        self.attention = PagedAttention(shape.num_heads, shape.num_kv_heads, shape.head_size, dtype, processors)
        self.cos_sin: dict[Rope | None, Tensor] = {None: torch.empty(1, shape.head_size, device=device)}  # never read
        for rope in filter(None, {layer.attention.rope for layer in shape.layers}):
            angles = torch.arange(max_seq_len)[:, None] * torch.tensor(rope.frequencies)
            self.cos_sin[rope] = (torch.cat([angles.cos(), angles.sin()], 1) * rope.scale).to(device)


class CudaOperations:
    def __init__(self, setup: KernelSetup, layout: Layout[Tensor], cache: list[Tensor], sampled: Tensor) -> None:
        """`cache` has each layer's keys, then its values. `sampled` has the last step's tokens."""
        self._setup, self._layout, self._cache, self._sampled = setup, layout, cache, sampled
        self.tokens, self.logit_rows = layout.tokens, layout.logit_rows

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor:
        return embed(table, tokens, self._layout.sources, self._sampled)

    def add_and_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        return add_and_norm(residual, update, weight, self._setup.shape.norm_epsilon)

    def attend(
        self, index: int, qkv: Tensor, query_norm: Tensor | None, key_norm: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        setup, layout, attention = self._setup, self._layout, self._setup.shape.layers[index].attention
        keys, values = self._cache[2 * index], self._cache[2 * index + 1]
        places = layout.positions, layout.token_blocks, setup.cos_sin[attention.rope]
        norms = query_norm, key_norm, setup.shape.norm_epsilon
        queries = rotate_and_cache(qkv, keys, values, *places, *norms, rotate=attention.rope is not None)
        return setup.attention(queries, keys, values, layout, attention.window)

    def activate(self, gate_and_up: Tensor) -> Tensor:
        return gated_silu(gate_and_up)

    def mix_experts(self, experts: Experts, x: Tensor, logits: Tensor, gate_up: Stack, down: Stack) -> Tensor:
        raise NotImplementedError("the cuda backend has no kernel for experts")
