import numpy as np
import pytest
import torch

from engine.backends.cpu import _native
from engine.backends.cpu import instruction_set as selection

FORMATS = [each.name for each in _native.Format if each.name not in selection.STORED_FORMATS]
BYTE_FORMATS = {"w8a8": (64, 0.006), "int5": (32, 0.043), "int4": (32, 0.087)}  # group size, error of normal weights
# (rows, outputs, inputs): odd everywhere, and past each tile, panel, group, chunk and row block.
SIZES = [(1, 1, 1), (2, 31, 3), (3, 33, 127), (5, 64, 129), (7, 65, 257), (13, 97, 64), (25, 40, 2101), (401, 33, 35)]
SIZES += [(1, 203, 257), (1, 500, 2101)]  # a lone row reads several panels at once


def multiply(instruction_set, weight_format, weights, inputs, bias=None, threads=2):
    out = np.zeros((len(inputs), len(weights)), np.float32)
    machine = _native.Machine(instruction_set, threads)
    linear = _native.Linear(_native.Format.float32, weights.view(np.uint8), bias)
    _native.multiply(machine, _native.Format[weight_format], linear, np.ascontiguousarray(inputs), out)
    return out


def random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def rounded(values, dtype):
    return torch.from_numpy(values).to(getattr(torch, dtype)).float().numpy()


def quantized(weights):
    groups = np.split(weights, range(128, weights.shape[1], 128), axis=1)
    limits = [np.abs(group).max(1, keepdims=True) for group in groups]
    return np.hstack([np.rint(g * (np.float32(127) / m)) * (m / 127) for g, m in zip(groups, limits, strict=True)])


def as_int8(inputs, group_size):
    """The scale keeps the sum of two neighbours within the range too."""
    groups = np.pad(inputs, ((0, 0), (0, -inputs.shape[1] % group_size))).reshape(len(inputs), -1, group_size)
    limits = np.abs(np.concatenate([groups, groups[..., ::2] + groups[..., 1::2]], 2)).max(2, keepdims=True)
    return (np.rint(groups * (np.float32(127) / limits)) * (limits / 127)).reshape(len(inputs), -1)[
        :, : inputs.shape[1]
    ]


@pytest.mark.parametrize("weight_format", BYTE_FORMATS)
def test_byte_products_equal_numpy_on_the_stored_weights_and_rounded_inputs(instruction_set, weight_format):
    group_size, most_error = BYTE_FORMATS[weight_format]
    for rows, outputs, size in [(rows, outputs, min(size, 301)) for rows, outputs, size in SIZES]:
        weights, inputs, bias = random(1, outputs, size), random(2, rows, size), random(3, outputs)
        stored = multiply("portable", weight_format, weights, np.eye(size, dtype=np.float32)).T
        assert np.linalg.norm(stored - weights) < most_error * np.linalg.norm(weights)
        expected = as_int8(inputs, group_size).astype(np.float64) @ stored.T + bias
        actual = multiply(instruction_set, weight_format, weights, inputs, bias)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * size**0.5)


@pytest.mark.parametrize("weight_format", [name for name in FORMATS if name not in BYTE_FORMATS])
def test_products_equal_numpy_on_the_stored_weights(instruction_set, weight_format):
    for rows, outputs, size in SIZES:
        weights, inputs, bias = random(1, outputs, size), random(2, rows, size), random(3, outputs)
        stored = quantized(weights) if weight_format == "int8" else rounded(weights, weight_format)
        rounds_inputs = weight_format == "bfloat16" and instruction_set in ("avx512", "avx512_emulated")
        expected = (rounded(inputs, "bfloat16") if rounds_inputs else inputs).astype(np.float64) @ stored.T + bias
        tolerance = (3e-4 if weight_format == "int8" else 1e-5) * size**0.5
        actual = multiply(instruction_set, weight_format, weights, inputs, bias)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("weight_format", FORMATS)
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(instruction_set, weight_format):
    weights, inputs = random(1, 230, 2101), random(2, 200, 2101)
    whole = multiply(instruction_set, weight_format, weights, inputs, threads=1)
    for rows in [*range(1, 15), 31, 97]:
        part = multiply(instruction_set, weight_format, weights, inputs[-rows:], threads=1 + rows % 4)
        assert part.tobytes() == whole[-rows:].tobytes()


@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_input_spoils_its_own_row_only(instruction_set, weight_format, poison):
    inputs = random(2, 4, 200)
    inputs[2, 150] = poison
    finite = np.isfinite(multiply(instruction_set, weight_format, random(1, 40, 200), inputs))
    assert finite.any(1).tolist() == finite.all(1).tolist() == [True, True, False, True]


@pytest.mark.parametrize("weight_format", ["int8", *BYTE_FORMATS])
def test_integer_sums_cannot_overflow(instruction_set, weight_format):
    """A group's extreme weight takes the lowest level, and the rest take the highest."""
    weights, inputs = np.float32([[-1.01] + [1] * 31] * 128).reshape(1, -1), np.ones((3, 4096), np.float32)
    inputs[1], inputs[2, ::2] = -1, 0
    np.testing.assert_allclose(multiply(instruction_set, weight_format, weights, inputs), inputs @ weights.T, rtol=0.02)


@pytest.mark.parametrize("weight_format", FORMATS)
def test_a_bad_weight_spoils_its_own_output_only_and_zeros_stay_zero(instruction_set, weight_format):
    weights = random(1, 4, 200)
    weights[0], weights[1, 150], weights[2, 7] = 0, np.nan, np.inf
    (out,) = multiply(instruction_set, weight_format, weights, random(2, 1, 200))
    assert out[0] == 0 and np.isfinite(out).tolist() == [True, False, False, True]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_weights_round_as_torch_rounds_them(instruction_set, dtype):
    exact = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    exact = exact[np.isfinite(exact)]
    values = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, exact * 1.0003, [7e4, -np.inf, np.nan]])
    values = values.astype(np.float32)
    stored = multiply(instruction_set, dtype, values[:, None].copy(), np.ones((1, 1), np.float32))[0]
    np.testing.assert_array_equal(stored, rounded(values, dtype))


def test_the_fastest_correct_path_is_the_default(monkeypatch, caplog):
    monkeypatch.delenv(selection.SETTING, raising=False)
    assert selection.choose_instruction_set() == _native.instruction_sets()[0]

    def faulty(machine, weight_format, linear, inputs, out):
        out += next(calls)

    calls = iter(range(1000))
    monkeypatch.setattr(_native, "multiply", faulty)
    assert selection.choose_instruction_set() == "portable"
    assert ("WRONG RESULTS" in caplog.text) == (_native.instruction_sets()[0] != "portable")


def test_a_path_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv(selection.SETTING, "sve")
    with pytest.raises(ValueError, match=r"TIDELOOP_CPU_ISA is 'sve'.*portable"):
        selection.choose_instruction_set()
