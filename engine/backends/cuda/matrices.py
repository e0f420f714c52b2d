"""The decoder's matrices on a GPU: plain ones go to cuBLAS, and quantized ones and experts to our own kernel."""

from collections.abc import Iterable, Sequence

import torch

from engine.backends.cuda.kernels.packed_matrix import PackedMatrix
from engine.backends.cuda.packing import Stack, common_encoding, in_runs, pack
from engine.backends.cuda.quantization import bits_for, quantize
from engine.models.linear import GroupedLinear, Linear
from engine.models.matrices import Matrices, Matrix
from engine.models.weights import Mlp


class CudaMatrices(Matrices):
    def __init__(self, device: torch.device, dtype: torch.dtype, quantization: str | None = None) -> None:
        super().__init__(device, dtype)
        self._quantization = quantization
        self._kept = self._stored = 0  # of the checkpoint's quantized matrices

    @property
    def kept_share(self) -> float:
        return 0 if self._quantization else self._kept / max(1, self._stored)

    def table(self, stored: Linear) -> torch.Tensor:
        self._stored += isinstance(stored, GroupedLinear)
        return super().table(stored)

    def dense(self, role: str, parts: Sequence[Linear]) -> Matrix:
        return self._packed([self._quantized(role, parts)]) or super().dense(role, parts)

    def experts(self, mlps: Iterable[Mlp], count: int) -> list[PackedMatrix]:
        by_expert = (map(self._quantized, Mlp._fields, mlp) for mlp in mlps)
        return [self._packed(stack) or pack(stack, self.device, self.dtype) for stack in zip(*by_expert, strict=True)]

    def _quantized(self, role: str, parts: Sequence[Linear]) -> Sequence[Linear]:
        if self._quantization is None or role == "router":  # it is small, and a changed choice of expert costs much
            return parts
        return [quantize(part, bits_for(self._quantization, role), self.device) for part in parts]

    def _packed(self, stack: Stack) -> PackedMatrix | None:
        """None if the kernel cannot read these levels."""
        quantized = sum(isinstance(part, GroupedLinear) for parts in stack for part in parts)
        self._stored += quantized
        order, ordered = in_runs(stack)
        if common_encoding(ordered) == "plain":
            return None
        self._kept += quantized
        return pack(ordered, self.device, self.dtype)._replace(order=None if order is None else order.to(self.device))
