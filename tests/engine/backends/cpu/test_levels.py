from dataclasses import replace

import numpy as np
import pytest
import torch

from engine.backends.cpu import _native
from engine.backends.cpu.levels import as_stored
from engine.models.linear import FLOAT4, GroupedLinear, Linear

KINDS = {
    "symmetric-4": {"bits": 4, "group_size": 32, "zeros": 8},
    "zeros-4": {"bits": 4, "group_size": 128, "zeros": "random"},
    "scattered-3": {"bits": 3, "group_size": 64, "zeros": "random", "scattered": True},
    "offsets-6": {"bits": 6, "group_size": 16, "offsets": True},
    "zeros-8": {"bits": 8, "group_size": 96, "zeros": "random"},
    "table": {"bits": 4, "group_size": 32, "table": tuple(range(-128, 128, 17))},
    "float4": {"bits": 4, "group_size": 32, "table": FLOAT4},
    "float8": {"bits": 8, "group_size": 10_001, "dtype": torch.float8_e4m3fn},
    "scattered-float8": {"bits": 8, "group_size": 16, "dtype": torch.float8_e4m3fn, "scattered": True},
}


def grouped(outputs, inputs, bits, group_size, zeros=None, offsets=False, table=None, scattered=False, dtype=None):
    torch.manual_seed(outputs)
    levels, grid = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8), (outputs, -(-inputs // group_size))
    return GroupedLinear(
        levels if dtype is None else levels.masked_fill(levels % 128 == 127, 0).view(dtype),
        torch.randn(outputs),
        bits=bits,
        group_size=group_size,
        scales=torch.randn(grid).half().float(),
        zeros=zeros and (torch.randint(2**bits, grid).float() if zeros == "random" else torch.full(grid, zeros)),
        offsets=torch.randn(grid) if offsets else None,
        table=table,
        groups=torch.randperm(inputs) // group_size if scattered else None,
    )


def multiply(instruction_set, linear, inputs, threads=2, beside=()):
    out, stored = np.zeros((len(inputs), len(linear.weight)), np.float32), as_stored([linear, *beside])[0]
    _native.multiply(_native.Machine(instruction_set, threads), _native.Format.float16, stored, inputs.numpy(), out)
    return torch.from_numpy(out)


def assert_multiplies(instruction_set, linear, rows, beside=()):
    weight = linear.widened().weight
    inputs = torch.randn(rows, weight.shape[1])
    tolerance = 2e-4 * weight.norm(dim=1).max()  # of int16 inputs
    actual = multiply(instruction_set, linear, inputs, beside=beside)
    torch.testing.assert_close(actual, inputs @ weight.T + linear.bias, atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_stored_levels_are_not_rounded_again(instruction_set, kind):
    linear = replace(grouped(37, 203, **KINDS[kind]), bias=None)
    weight = linear.widened().weight
    ours = multiply(instruction_set, linear, torch.eye(203)).T
    torch.testing.assert_close(ours, weight, rtol=1e-6, atol=1e-6 * weight.abs().max())


@pytest.mark.parametrize("kind", KINDS)
def test_products_equal_those_of_the_widened_weights(instruction_set, kind):
    for rows, outputs, inputs in [(1, 1, 16), (3, 33, 127), (5, 64, 129), (25, 40, 1101), (1, 203, 257), (201, 33, 35)]:
        assert_multiplies(instruction_set, grouped(outputs, inputs, **KINDS[kind]), rows)


@pytest.mark.parametrize("kind", ["zeros-4", "offsets-6", "float4", "scattered-float8"])
def test_a_row_has_the_same_bits_in_any_batch_and_a_bad_row_spoils_no_other(instruction_set, kind):
    linear, inputs = grouped(230, 301, **KINDS[kind]), torch.randn(100, 301)
    inputs[0, 150] = torch.nan
    whole = multiply(instruction_set, linear, inputs, threads=1)
    assert whole[0].isnan().all()
    for rows in [*range(1, 15), 97]:
        assert torch.equal(multiply(instruction_set, linear, inputs[-rows:], threads=1 + rows % 4), whole[-rows:])


def test_the_parts_of_a_matrix_meet_in_the_wider_format_and_the_smaller_group():
    parts = [grouped(40, 256, **KINDS[kind]) for kind in ("zeros-4", "symmetric-4", "offsets-6", "table")]
    for part in parts:
        assert_multiplies("portable", part, 3, beside=parts)


def test_what_no_kernel_holds_exactly_is_left_to_be_widened():
    plain, scattered, float8 = (grouped(8, 128, **KINDS[kind]) for kind in ("symmetric-4", "scattered-3", "float8"))
    for parts in (
        [grouped(8, 128, bits=4, group_size=24)],
        [grouped(8, 128, bits=4, group_size=32, table=(0.3,) * 16)],
        [grouped(8, 128, bits=8, group_size=32, dtype=torch.float8_e5m2)],
        [replace(float8, weight=torch.full((8, 128), torch.nan).to(torch.float8_e4m3fn))],
        [scattered.part(slice(None), slice(100))],
        [scattered, grouped(9, 128, **KINDS["scattered-3"])],
        [plain, float8],
        [plain, Linear(torch.ones(8, 128))],
    ):
        assert as_stored(parts) is None
