import numpy as np
import pytest
import torch

from engine.backends.cpu import _native
from engine.sampling import reference
from engine.sampling.rows import FAILED, SAMPLE, Sampled, SamplingRows


def make_rows(count, **columns):
    defaults = {
        "target": (SAMPLE, np.int32),
        "temperature": (1, np.float32),
        "top_k": (0, np.int32),
        "top_p": (0, np.float32),
        "min_p": (0, np.float32),
        "draw": (0.5, np.float64),
        "wants_log_prob": (True, np.bool_),
        "top_n": (0, np.int32),
    }
    per_row = {name: np.full(count, columns.get(name, value), dtype) for name, (value, dtype) in defaults.items()}
    tokens, scales, biases = columns.get("edits", ([], [], []))  # the same for every row
    return SamplingRows(
        **per_row,
        edit_starts=np.arange(count + 1, dtype=np.int32) * len(tokens),
        edit_tokens=np.array(tokens * count, np.int32),
        edit_scales=np.array(scales * count, np.float32),
        edit_biases=np.array(biases * count, np.float32),
    )


def native(instruction_set, logits, rows):
    out = Sampled.empty(rows, logits.shape[1])
    _native.sample(_native.Machine(instruction_set, 2), logits, rows, out)
    return out


def twin(logits, rows):
    out = Sampled.empty(rows, logits.shape[1])
    reference.sample(torch.from_numpy(logits), rows, 0, out)
    return out


@pytest.mark.parametrize("vocab_size", [1, 7, 33, 1001, 3001])
@pytest.mark.parametrize("ties", [False, True])
def test_every_option_agrees_with_the_twin(instruction_set, vocab_size, ties):
    random, count = np.random.default_rng(vocab_size), 300
    logits = (3 * random.standard_normal((count, vocab_size))).astype(np.float32)
    logits = logits.round() if ties else logits
    rows = make_rows(
        count,
        target=np.where(random.random(count) < 0.1, random.integers(vocab_size, size=count), SAMPLE),
        temperature=random.choice([0, 1e-30, 0.3, 1, 2.5, 1e30], count),
        top_k=random.choice([0, 0, 1, 2, 40, 2**31 - 1], count),
        top_p=random.choice([0, 1e-30, 0.317, 0.951, 1], count),
        min_p=random.choice([0, 0, 0.07, 1e-9], count),
        draw=random.random(count),
        top_n=random.choice([0, 1, 5, 128], count),
        edits=([0, 3, 5, 3], [1.3, 0.5, 1, 1], [0, 2, -np.inf, -0.5]) if vocab_size > 5 else ([], [], []),
    )
    # At such a temperature every weight rounds to 1, so only the order of the logits is left.
    rows.top_p[rows.temperature > 1e20] = 0
    actual, expected = native(instruction_set, logits, rows), twin(logits, rows)
    np.testing.assert_array_equal(actual.tokens, expected.tokens)
    np.testing.assert_allclose(actual.log_probs, expected.log_probs, atol=1e-5)
    np.testing.assert_allclose(actual.top_log_probs, expected.top_log_probs, atol=1e-5)
    if not ties:
        np.testing.assert_array_equal(actual.top_tokens, expected.top_tokens)


@pytest.mark.parametrize("limit", [{}, {"top_k": 20_000}, {"top_p": 0.95}])
def test_a_flat_and_large_vocabulary_parts_from_the_twin_only_by_rounding(instruction_set, limit):
    random, count = np.random.default_rng(0), 20
    logits = random.standard_normal((count, 151_936), np.float32)
    rows = make_rows(count, draw=np.append(random.random(count - 1), np.nextafter(1.0, 0)), **limit)
    np.testing.assert_allclose(native(instruction_set, logits, rows).tokens, twin(logits, rows).tokens, rtol=0, atol=8)


@pytest.mark.parametrize("draw", [0.0, np.nextafter(1.0, 0)])
def test_the_extreme_draws_pick_the_first_and_last_kept_token(instruction_set, draw):
    logits = np.array([[-9, 1, 2, 0, 1.5, -9]], np.float32)
    for limit in ({"top_k": 3}, {"top_p": 0.9}, {"min_p": 0.3}):
        assert native(instruction_set, logits, make_rows(1, draw=draw, **limit)).tokens == [4 if draw else 1]


def test_bad_logits_fail_their_own_row(instruction_set):
    logits = np.zeros((4, 50), np.float32)
    logits[0, 49], logits[1, 0], logits[3, 7] = np.nan, np.inf, -np.inf
    assert native(instruction_set, logits, make_rows(4, top_k=1)).tokens.tolist() == [FAILED, FAILED, 0, FAILED]
    all_banned = make_rows(1, edits=([0, 1], [1, 1], [-np.inf, -np.inf]))
    assert native(instruction_set, np.zeros((1, 2), np.float32), all_banned).tokens == [FAILED]


@pytest.mark.parametrize("columns", [{"target": 9}, {"edits": ([9], [1], [0])}, {"edits": ([-1], [1], [0])}])
def test_an_index_outside_the_vocabulary_is_refused(columns):
    with pytest.raises(ValueError, match="inconsistent"):
        native("portable", np.zeros((1, 9), np.float32), make_rows(1, **columns))


@pytest.mark.parametrize("vocab_size", [7, 64, 1001])
def test_masks_and_exported_logits_agree_with_the_twin(instruction_set, vocab_size):
    random = np.random.default_rng(0)
    logits = random.standard_normal((40, vocab_size)).astype(np.float32)
    masks = random.integers(256, size=(20, -(-vocab_size // 32) * 4), dtype=np.uint8)
    masks[0] = 0
    rows = make_rows(40, draw=random.random(40), edits=([1], [2], [1]))._replace(
        masked_rows=np.arange(1, 40, 2, dtype=np.int32), masks=masks, exported_rows=np.array([0, 3, 39], np.int32)
    )
    actual, expected = native(instruction_set, logits, rows), twin(logits, rows)
    assert actual.tokens.tolist() == expected.tokens.tolist()
    assert actual.tokens[1] == FAILED
    assert np.unpackbits(masks, axis=1, bitorder="little")[range(1, 20), actual.tokens[3::2]].all()
    assert np.array_equal(actual.logits, logits[[0, 3, 39]]) and np.array_equal(expected.logits, actual.logits)
    with pytest.raises(ValueError, match="inconsistent"):
        native(instruction_set, logits, rows._replace(masks=masks[1:]))
