"""Quantizes a matrix while it is loaded, for the engine's `quantization` option."""

import torch
from torch.nn import functional

from engine.models.linear import GroupedLinear, Linear

_GROUP_SIZES = {4: 32, 8: 128}
_TRIALS = 12


def bits_for(quantization: str, role: str) -> int:
    """At 4 bits, queries, keys and values would add the most to perplexity."""
    return 4 if quantization == "int4" and role != "qkv" else 8


def quantize(stored: Linear, bits: int, device: torch.device) -> Linear:
    size, half = _GROUP_SIZES[bits], 2 ** (bits - 1)
    weight = stored.widened().weight.to(device).float()
    groups = functional.pad(weight, (0, -weight.shape[1] % size)).unflatten(1, (-1, size))
    scales = groups.abs().amax(2, keepdim=True) / (half - 1) if bits == 8 else _search_scales(groups, half)
    levels = _nearest(groups, scales, half).flatten(1)[:, : weight.shape[1]].to(torch.int8)
    # A mixture's levels wait on the host until all its experts are done.
    return GroupedLinear(levels.cpu(), stored.bias, bits=bits, group_size=size, scales=scales[..., 0].cpu())


def _nearest(groups: torch.Tensor, scales: torch.Tensor, half: int) -> torch.Tensor:
    return (groups / scales).nan_to_num_(0).round_().clamp_(-half, half - 1)


def _search_scales(groups: torch.Tensor, half: int) -> torch.Tensor:
    """The search of the cpu backend: least squared error, with large weights counting for more.

    A scale's sign gives the extreme weight the side that has one more level. Scales are exact in bfloat16.
    """
    peak = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    importance = groups.abs() / peak.abs() + 0.3
    best, best_fit = peak / (1 - half), torch.zeros_like(peak)
    for trial in range(_TRIALS):
        levels = _nearest(groups, peak / (1.25 - half - 0.25 * trial), half)
        products, squares = ((importance * levels * other).sum(2, keepdim=True) for other in (groups, levels))
        is_better = (fit := products * products / squares) > best_fit
        best, best_fit = torch.where(is_better, products / squares, best), torch.where(is_better, fit, best_fit)
    return best.bfloat16().float()
