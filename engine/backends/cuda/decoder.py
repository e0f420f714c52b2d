"""Our decoder as a sequence of launches: cuBLAS for the matrix products, and Triton kernels between them."""

import torch
from torch.nn.functional import linear

from engine.backends.cuda.kernels.activation import gated_silu
from engine.backends.cuda.kernels.attention import PagedAttention
from engine.backends.cuda.kernels.embedding import embed
from engine.backends.cuda.kernels.norm import add_and_norm
from engine.backends.cuda.kernels.rope import rotate_and_cache
from engine.backends.cuda.layout import Layout
from engine.backends.cuda.weights import FusedWeights

_INTERPRETED_PROCESSORS = 2  # few programs, but enough that small batches split their contexts


class FusedDecoder:
    """Nothing here reads a tensor's values on the host, so a call never waits, and a CUDA graph can record it."""

    def __init__(self, weights: FusedWeights, max_seq_len: int) -> None:
        self.weights = weights
        shape, embedding = weights.architecture, weights.embedding()
        self._head = embedding if (head := weights.head()) is None else head
        processors = _INTERPRETED_PROCESSORS
        if embedding.is_cuda:
            processors = torch.cuda.get_device_properties(embedding.device).multi_processor_count
        self.attention = PagedAttention(
            shape.num_heads, shape.num_kv_heads, shape.head_size, embedding.dtype, processors
        )
        angles = torch.arange(max_seq_len)[:, None] * torch.tensor(shape.rope_frequencies)
        self._cos_sin = (torch.cat([angles.cos(), angles.sin()], 1) * shape.rope_scale).to(embedding.device)

    def forward(self, layout: Layout[torch.Tensor], cache: list[torch.Tensor], sampled: torch.Tensor) -> torch.Tensor:
        """The final hidden state of `layout.logit_rows`. `cache` has each layer's keys, then its values."""
        shape, shard, table = self.weights.architecture, self.weights.shard, self.weights.embedding()
        epsilon = shape.norm_epsilon
        residual = shard.embed(lambda tokens: embed(table, tokens, layout.sources, sampled), layout.tokens)
        update = None
        for index, layer in enumerate(self.weights.layers):
            keys, values = cache[2 * index], cache[2 * index + 1]
            x = add_and_norm(residual, update, layer.attention_norm, epsilon)
            queries = rotate_and_cache(
                linear(x, layer.qkv.weight, layer.qkv.bias),
                keys,
                values,
                layout.positions,
                layout.token_blocks,
                self._cos_sin,
                query_norm=layer.query_norm,
                key_norm=layer.key_norm,
                epsilon=epsilon,
                rotate=shape.rotated[index],
            )
            x = self.attention(
                queries,
                keys,
                values,
                positions=layout.positions,
                blocks=layout.blocks,
                decode_tiles=layout.decode_tiles,
                prefill_tiles=layout.prefill_tiles,
                window=shape.windows[index],
            )
            update = shard.sum(linear(x, layer.output.weight, layer.output.bias))
            x = add_and_norm(residual, update, layer.mlp_norm, epsilon)
            x = gated_silu(linear(x, layer.gate_and_up.weight, layer.gate_and_up.bias))
            update = shard.sum(linear(x, layer.down.weight, layer.down.bias))
        return add_and_norm(residual, update, self.weights.final_norm(), epsilon).index_select(0, layout.logit_rows)

    def logits(self, hidden: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return self.weights.shard.logits(hidden, self._head, out)
