"""The decoder's matrices on a GPU: plain ones go to cuBLAS, and quantized ones and experts to our own kernel."""

from collections.abc import Iterable, Sequence

import torch

from engine.backends.cuda.kernels.packed_matrix import PackedMatrix
from engine.backends.cuda.packing import common_encoding, pack, sort_inputs, with_even_groups
from engine.backends.cuda.quantization import bits_for, quantize
from engine.models.linear import GroupedLinear, Linear
from engine.models.matrices import Matrices, Matrix
from engine.models.weights import Mlp


class CudaMatrices(Matrices):
    def __init__(self, device: torch.device, dtype: torch.dtype, quantization: str | None = None) -> None:
        super().__init__(device, dtype)
        self._quantization = quantization
        self.kept: set[str] = set()  # the formats that stay quantized
        self.widened: set[str] = set()  # and those that do not

    @property
    def kept_share(self) -> float:
        return len(self.kept) / max(1, len(self.kept) + len(self.widened))

    def dense(self, role: str, parts: Sequence[Linear]) -> Matrix:
        order, ordered = sort_inputs(self._prepared(role, parts))
        if not self._keeps([ordered]):
            return super().dense(role, parts)
        return pack([ordered], self.device, self.dtype)._replace(order=None if order is None else order.to(self.device))

    def experts(self, mlps: Iterable[Mlp], count: int) -> list[PackedMatrix]:
        prepared = ([self._prepared(role, parts) for role, parts in mlp._asdict().items()] for mlp in mlps)
        stacks = list(zip(*prepared, strict=True))
        for stack in stacks:
            self._keeps(stack)
        return [pack(stack, self.device, self.dtype) for stack in stacks]

    def _prepared(self, role: str, parts: Sequence[Linear]) -> Sequence[Linear]:
        if self._quantization is None or role == "router":  # it is small, and a changed choice of expert costs much
            return [with_even_groups(part) for part in parts]
        return [quantize(with_even_groups(part), bits_for(self._quantization, role), self.device) for part in parts]

    def _keeps(self, stack: Sequence[Sequence[Linear]]) -> bool:
        keeps = common_encoding(stack) != "plain"
        formats = (part.format for parts in stack for part in parts if isinstance(part, GroupedLinear))
        (self.kept if keeps else self.widened).update(formats)
        return keeps
