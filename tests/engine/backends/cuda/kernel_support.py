"""Inputs for the tests of single kernels."""

import numpy as np
import torch

from engine.backends.cuda.kernels.gpu import Gpu
from engine.backends.cuda.layout import Layout, lay_out
from engine.backends.protocol import FROM_HOST
from engine.backends.trial import trial_batch
from engine.models.linear import FLOAT4, GroupedLinear, Linear
from tests.engine.backends.cuda.support import DEVICE


def this_gpu():
    return Gpu.of(torch.device(DEVICE))


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(DEVICE, dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def layout_on(device, batch, tile_tokens):
    """Every chunk has prefill tiles, however short it is."""
    counts, tables = np.diff(batch.token_starts), batch.block_starts[:-1]
    sequences = list(zip(batch.token_starts, counts, tables, strict=False))
    layout = lay_out(batch, np.full_like(batch.tokens, FROM_HOST), tile_tokens)._replace(
        decode_tiles=[sequence for sequence in sequences if sequence[1] == 1],
        prefill_tiles=[
            (first + done, min(tile_tokens, count - done), table)
            for first, count, table in sequences
            for done in range(0, count if count > 1 else 0, tile_tokens)
        ],
    )
    return Layout(*(torch.tensor(array, dtype=torch.int32, device=device).flatten() for array in layout))


def layout_of(spans, tables, tile_tokens):
    return layout_on(DEVICE, trial_batch(spans, tables, 2), tile_tokens)


def stored(kind, outputs, inputs, bias=False, order=0):
    """A random matrix in one of `FORMATS`, whose products with normal inputs are near 1."""
    shape, size, bias = (outputs, inputs), inputs**-0.5, torch.randn(outputs) if bias else None
    if kind == "plain":
        return Linear(size * torch.randn(shape), bias)
    dtype, bits, group_size, extras = FORMATS[kind]
    group_size = min(group_size, inputs)
    groups, lowest = (outputs, -(-inputs // group_size)), -(2 ** (bits - 1)) if dtype == torch.int8 else 0
    levels, scales = torch.randint(lowest, lowest + 2**bits, shape), size * (0.5 + torch.rand(groups)) / 2 ** (bits - 2)
    fields = {
        "zeros": {"zeros": torch.randint(2**bits, groups).float()},
        "middle": {"zeros": torch.full(groups, 2.0 ** (bits - 1))},
        "offsets": {"offsets": -size * (1 + 2 * torch.rand(groups))},
        "float4": {"table": FLOAT4, "scales": scales.log2().round().exp2()},
        "table": {"table": tuple(torch.randn(16).tolist())},
        "scattered": {"groups": torch.randperm(inputs, generator=torch.Generator().manual_seed(order)) // group_size},
    }
    if dtype.is_floating_point:  # every finite number of the type
        levels = levels.to(torch.uint8).view(dtype).float().nan_to_num(0, 0, 0).clamp(-448, 448)
    options = {"scales": scales} | {name: value for extra in extras for name, value in fields[extra].items()}
    return GroupedLinear(levels.to(dtype), bias, bits=bits, group_size=group_size, **options)


# The type of the levels, their bits, the size of a group, and what comes beside the scales.
FORMATS = {
    "fp8 by channel": (torch.float8_e4m3fn, 8, 2**30, []),
    "fp8 by block": (torch.float8_e4m3fn, 8, 128, []),
    "awq": (torch.uint8, 4, 128, ["zeros"]),
    "gptq": (torch.uint8, 4, 64, ["middle"]),
    "gptq reordered": (torch.uint8, 4, 32, ["zeros", "scattered"]),
    "mxfp4": (torch.uint8, 4, 32, ["float4"]),
    "q4_k": (torch.uint8, 4, 32, ["offsets"]),
    "q6_k": (torch.int8, 6, 16, []),
    "int3": (torch.int8, 3, 96, []),
    "int8": (torch.int8, 8, 128, []),
    "e5m2": (torch.float8_e5m2, 8, 128, []),
    "iq4": (torch.uint8, 4, 32, ["table"]),
    "short groups": (torch.uint8, 4, 24, ["zeros"]),
}
