"""Lays weights out for the product kernel. The work is done on the GPU, one stored matrix at a time."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.cuda.kernels.packed_matrix import PackedMatrix
from engine.models.linear import FLOAT4, GroupedLinear, Linear
from engine.models.matrices import joined_bias

_LONGEST_RUN, _SHORTEST_RUN = 64, 16
_PLAIN_RUN = 32

Stack = Sequence[Sequence[Linear]]  # for each expert, the parts that share an input


def _encoding_of(part: Linear) -> str:
    """The kernel's name for a stored format: "plain" if it has to be widened."""
    if not isinstance(part, GroupedLinear) or part.groups is not None or _run(part) < _SHORTEST_RUN:
        return "plain"
    if part.table is not None:
        return "float4" if part.table == FLOAT4 and part.zeros is None else "plain"
    if part.weight.is_floating_point():
        return "float8" if part.weight.dtype == torch.float8_e4m3fn else "plain"
    return "int4" if part.bits <= 4 else "int8"


def common_encoding(stack: Stack) -> str:
    """Integers of different widths share the wider encoding."""
    encodings = {_encoding_of(part) for parts in stack for part in parts}
    return encodings.pop() if len(encodings) == 1 else "int8" if encodings == {"int4", "int8"} else "plain"


def in_runs(stack: Stack) -> tuple[Tensor | None, Stack]:
    """Makes each group a run of inputs. For GPTQ's `desc_act` that takes a new order of them: [experts, inputs]."""
    stack = [[_with_even_groups(part) for part in parts] for parts in stack]
    scattered = [[p for p in parts if isinstance(p, GroupedLinear) and p.groups is not None] for parts in stack]
    if sum(map(len, scattered)) < sum(map(len, stack)):
        return None, stack
    orders = [parts[0].input_groups().argsort(stable=True) for parts in scattered]
    return torch.stack(orders).int(), [
        [_with_even_groups(replace(p, weight=p.weight[:, order], groups=p.input_groups()[order])) for p in parts]
        for parts, order in zip(scattered, orders, strict=True)
    ]


def _with_even_groups(part: Linear) -> Linear:
    """Where tensor parallelism has cut a group, shorter groups may still fit."""
    if not isinstance(part, GroupedLinear) or (groups := part.groups) is None:
        return part
    size = math.gcd(part.group_size, *(groups.diff().nonzero()[:, 0] + 1).tolist())
    if size % _SHORTEST_RUN:
        return part
    scales, zeros, offsets = (
        None if factors is None else factors[:, groups[::size]] for factors in (part.scales, part.zeros, part.offsets)
    )
    assert scales is not None
    return replace(part, group_size=size, scales=scales, zeros=zeros, offsets=offsets, groups=None)


def pack(stack: Stack, device: torch.device, dtype: torch.dtype) -> PackedMatrix:
    encoding, every = common_encoding(stack), [part for parts in stack for part in parts]
    inputs, outputs = every[0].weight.shape[1], sum(len(part.weight) for part in stack[0])
    bias = None
    if any(part.bias is not None for part in every):
        bias = joined_bias(every).view(len(stack), outputs).to(device, dtype)
    if encoding == "plain":
        weights = (part.widened().weight.to(device, dtype) for part in every)
        levels = _join((_steps(weight, _PLAIN_RUN) for weight in weights), len(stack), outputs)
        return PackedMatrix(levels, None, None, bias, encoding, 0, inputs, _PLAIN_RUN, inputs)

    grouped = [part for part in every if isinstance(part, GroupedLinear)]
    run = min(map(_run, grouped))
    group_size = math.gcd(*(part.group_size for part in grouped if part.group_size < inputs)) or inputs
    zeros = {_constant_zero(part) for part in grouped}
    zero = zeros.pop() if len(zeros) == 1 else None

    def by_group(part: GroupedLinear, factors: Tensor) -> Tensor:
        return factors.to(device).T[torch.arange(0, inputs, group_size, device=device) // part.group_size]

    levels = _join((_levels(part, encoding, run, device) for part in grouped), len(stack), outputs)
    if group_size == run and all(torch.equal(part.scales.bfloat16().float(), part.scales) for part in grouped):
        pairs = (_steps(by_group(part, part.scales).T.bfloat16(), 1).contiguous() for part in grouped)
        scales = _join((pair.view(torch.int32)[:, :, 0] for pair in pairs), len(stack), outputs)
    else:
        scales = _join((by_group(part, part.scales) for part in grouped), len(stack), outputs)
    shifts = None
    if zero is None:
        shifts = _join((by_group(part, _shifts(part)) for part in grouped), len(stack), outputs)
    return PackedMatrix(levels, scales, shifts, bias, encoding, zero or 0, inputs, run, group_size)


def _run(part: GroupedLinear) -> int:
    return _LONGEST_RUN if part.group_size >= part.weight.shape[1] else math.gcd(part.group_size, _LONGEST_RUN)


def _raised_by(part: GroupedLinear) -> int:
    """What makes the levels count from 0."""
    return 2 ** (part.bits - 1) if part.weight.dtype == torch.int8 else 0


def _constant_zero(part: GroupedLinear) -> int | None:
    """The one level that stands for 0 in all groups, which then need no shifts."""
    zero = 0 if part.zeros is None else int(part.zeros[0, 0])
    is_constant = part.zeros is None or (not part.weight.is_floating_point() and bool((part.zeros == zero).all()))
    return zero + _raised_by(part) if is_constant and part.offsets is None else None


def _shifts(part: GroupedLinear) -> Tensor:
    shifts = -part.scales * (_raised_by(part) + (0 if part.zeros is None else part.zeros))
    return shifts if part.offsets is None else shifts + part.offsets


def _levels(part: GroupedLinear, encoding: str, run: int, device: torch.device) -> Tensor:
    levels = _steps(part.weight.to(device).view(torch.uint8) + _raised_by(part), run)
    return levels[..., :run] | levels[..., run:] << 4 if encoding in ("int4", "float4") else levels


def _steps(matrix: Tensor, run: int) -> Tensor:
    """[outputs, inputs] as [steps, outputs, two runs], so that what a program reads in a step is contiguous."""
    return functional.pad(matrix, (0, -matrix.shape[1] % (2 * run))).unflatten(1, (-1, 2 * run)).transpose(0, 1)


def _join(pieces: Iterable[Tensor], experts: int, outputs: int) -> Tensor:
    """Pieces of [any, some outputs, ...], in order, as [experts, any, outputs, ...]."""
    joined, done = None, 0
    for piece in pieces:
        if joined is None:
            joined = piece.new_empty(experts, len(piece), outputs, *piece.shape[2:])
        expert, first = divmod(done, outputs)
        joined[expert, :, first : first + piece.shape[1]] = piece
        done += piece.shape[1]
    assert joined is not None
    return joined
