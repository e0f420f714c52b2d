"""The decoder's operations as Triton kernels. None reads a tensor's values on the host, so a call never waits."""

import torch
from torch import Tensor

from engine.backends.cuda.kernels.attention import PagedAttention, Scoring
from engine.backends.cuda.kernels.decode_plan import DecodePlan
from engine.backends.cuda.kernels.gpu import Gpu
from engine.backends.cuda.kernels.packed_matrix import PackedMatrix
from engine.backends.cuda.kernels.paging import LayerCache
from engine.backends.cuda.kernels.products import multiply
from engine.backends.cuda.kernels.rope import QkNorms, Rotation, mean_squares, rotate_and_cache
from engine.backends.cuda.kernels.routing import route, sum_parts
from engine.backends.cuda.kernels.rowwise import activate, add_and_norm, embed
from engine.backends.cuda.layout import Layout
from engine.models.architecture import Architecture, Experts, LengthScaling, Rope
from engine.models.matrices import Matrix


class KernelSetup:
    """What the kernels need for one model, whatever the step."""

    def __init__(self, shape: Architecture, device: torch.device, dtype: torch.dtype, max_seq_len: int) -> None:
        self.shape, self.gpu, self.cache_layout = shape, Gpu.of(device), shape.cache_layout
        self.attention = PagedAttention(shape.num_heads, shape.num_kv_heads, shape.head_size, dtype, self.gpu)
        positions, kinds = torch.arange(max_seq_len), [layer.attention for layer in shape.layers]
        tables: dict[Rope | LengthScaling | None, Tensor] = {}
        for rope in filter(None, {kind.rope for kind in kinds}):
            angles = positions[:, None] * torch.tensor(rope.frequencies)
            tables[rope] = (torch.cat([angles.cos(), angles.sin()], 1) * rope.scale).to(device)
        for scaling in filter(None, {kind.length_scaling for kind in kinds}):
            tables[scaling] = (1 + scaling.rate * torch.log1p(positions // scaling.period)).to(device)
        self.rotations = [Rotation(tables.get(kind.rope), tables.get(kind.length_scaling)) for kind in kinds]


class CudaOperations:
    def __init__(self, setup: KernelSetup, layout: Layout[Tensor], cache: list[Tensor], sampled: Tensor) -> None:
        """`cache` has the keys and then the values of each layer of a block. `sampled` has the last step's tokens."""
        self._setup, self._shape, self._layout, self._cache, self._sampled = setup, setup.shape, layout, cache, sampled
        self.tokens, self.logit_rows, self.adapters = layout.tokens, layout.logit_rows, layout.adapters
        self._plans: dict[int, DecodePlan | None] = {}  # by window

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor:
        return embed(table, tokens, self._layout.sources, self._sampled)

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        return multiply(x, matrix, self._setup.gpu) if isinstance(matrix, PackedMatrix) else matrix.product(x)

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, update_norm: Tensor | None, norm: Tensor | None
    ) -> Tensor:
        return add_and_norm(residual, update, update_norm, norm, self._shape.residual_scale, self._shape.norm_epsilon)

    def mean_squares(self, qkv: Tensor) -> Tensor:
        shape = self._shape
        return mean_squares(qkv, shape.num_heads * shape.head_size, shape.num_kv_heads * shape.head_size)

    def attend(self, index: int, qkv: Tensor, vectors: dict[str, Tensor], mean_squares: Tensor | None) -> Tensor:
        setup, layout, kind = self._setup, self._layout, self._shape.layers[index].attention
        if index == 0:
            self._plans.clear()
        if kind.window not in self._plans:
            self._plans[kind.window] = setup.attention.plan(layout, kind.window)
        places, slot = setup.cache_layout, setup.cache_layout.slots[index]
        cache = LayerCache(self._cache[2 * slot], self._cache[2 * slot + 1], places.groups[index], len(places.windows))
        norms = QkNorms(vectors.get("query_norm"), vectors.get("key_norm"), mean_squares, self._shape.norm_epsilon)
        queries = rotate_and_cache(qkv, cache, layout, setup.rotations[index], norms)
        scoring = Scoring(kind.scale, kind.window, kind.soft_cap, vectors.get("sinks"))
        return setup.attention(queries, cache, layout, self._plans[kind.window], scoring)

    def activate(self, gate_and_up: Tensor) -> Tensor:
        return activate(gate_and_up, self._shape.activation)

    def mix_experts(
        self, experts: Experts, x: Tensor, rows: slice, logits: Tensor, gate_up: Matrix, down: Matrix
    ) -> Tensor:
        assert isinstance(gate_up, PackedMatrix) and isinstance(down, PackedMatrix)
        routes = route(logits, self._layout.token_tables[rows], experts.count, experts.per_token, experts.normalized)
        gated = self.activate(multiply(x, gate_up, self._setup.gpu, routes))
        results = multiply(gated, down, self._setup.gpu, routes)
        return sum_parts(results.view(len(x), experts.per_token, -1), routes.weights, x.dtype)
