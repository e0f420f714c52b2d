"""Weights as the product kernel reads them, and that kernel's twin in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.models.linear import FLOAT4

_OUTPUTS_AT_ONCE = 4096  # so that the twin needs little memory


class PackedMatrix(NamedTuple):
    """One matrix, or one for each expert. A weight is `(level - zero) * scale + shift`.

    The inputs are cut into steps of two runs, each within one group. At 4 bits, a byte's low half belongs to the first
    run and its high half to the second.
    """

    levels: Tensor  # [experts, steps, outputs, levels or bytes of a step]
    scales: Tensor | None  # float32 [experts, groups, outputs], or int32 with the bfloat16 scales of a step's two runs
    shifts: Tensor | None  # float32 [experts, groups, outputs]
    bias: Tensor | None  # [experts, outputs]
    encoding: str  # plain, int8, float8, int4 or float4. Integer levels count from 0
    zero: int
    inputs: int
    run: int
    group_size: int
    order: Tensor | None = None  # [experts, inputs]: the input that each weight belongs to, if they are not in order

    def product(self, x: Tensor, expert: int = 0) -> Tensor:
        x = x if self.order is None else x[:, self.order[expert]]
        results = []
        for first in range(0, self.levels.shape[2], _OUTPUTS_AT_ONCE):
            outputs = slice(first, first + _OUTPUTS_AT_ONCE)
            bias = None if self.bias is None else self.bias[expert, outputs]
            results.append(functional.linear(x, self._widened(expert, outputs).to(x.dtype), bias))
        return torch.cat(results, 1)

    def _widened(self, expert: int, outputs: slice) -> Tensor:
        levels = self.levels[expert, :, outputs]
        if self.encoding in ("int4", "float4"):
            levels = torch.cat([levels & 15, levels >> 4], 2)
        levels = levels.transpose(0, 1).flatten(1)[:, : self.inputs]
        if self.scales is None:
            return levels
        if self.encoding == "float4":
            levels = self.scales.new_tensor(FLOAT4, dtype=torch.float32)[levels.int()]
        elif self.encoding == "float8":
            levels = levels.view(torch.float8_e4m3fn)
        scales = self.scales[expert, :, outputs].T
        if scales.dtype == torch.int32:
            scales = scales.flatten().contiguous().view(torch.bfloat16).view(len(scales), -1)
        groups = torch.arange(self.inputs, device=levels.device) // self.group_size
        weights = (levels.float() - self.zero) * scales[:, groups]
        return weights if self.shifts is None else weights + self.shifts[expert, groups, outputs].T
