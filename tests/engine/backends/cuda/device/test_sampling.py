"""The sampler against its PyTorch twin. A GPU gets larger cases than the interpreter."""

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from engine.backends.cuda import sampler as sampler_module
from engine.backends.cuda.sampler import Sampler
from engine.backends.cuda.transfer import Mirror
from engine.backends.torch.device import Device
from engine.backends.trial import trial_rows
from engine.params import MAX_TOP_N
from engine.sampling import reference
from engine.sampling.rows import FAILED, SAMPLE, Sampled
from tests.engine.backends.cuda.support import DEVICE, INTERPRETED

NAN, INF = float("nan"), float("inf")
# In a larger vocabulary of flat logits, rounding would often move a cut-off by one token.
FLAT_VOCAB = 16461
VOCAB = FLAT_VOCAB if INTERPRETED else 151669


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_samples_as_the_reference(logits, rows, upload_bytes=2**17):
    count, vocab_size = logits.shape
    device = Device(torch.device(DEVICE))
    sampler, inputs = Sampler(device, vocab_size, count), Mirror(device, upload_bytes)
    sampler.launch(rows, inputs.upload(sampler.arrays(rows)), logits.to(DEVICE).__getitem__)
    actual, expected = sampler.collect(), Sampled.empty(rows, vocab_size)
    reference.sample(logits, rows, 0, expected)
    assert actual.tokens.tolist() == expected.tokens.tolist()
    assert np.array_equal(actual.logits, expected.logits)
    for row in np.flatnonzero((expected.tokens != FAILED) & rows.wants_log_prob):
        assert actual.log_probs[row] == pytest.approx(expected.log_probs[row], abs=1e-4)
        tops = slice(rows.top_n[row])
        assert actual.top_log_probs[row, tops] == pytest.approx(expected.top_log_probs[row, tops], abs=1e-4)
        assert actual.top_tokens[row, tops].tolist() == logits[row].argsort(stable=True, descending=True)[tops].tolist()
    return actual.tokens.tolist()


def plain_rows(count, **settings):
    """Greedy and without log-probs, but for `settings`."""
    rows = trial_rows(count, edited=False)
    plain = dict.fromkeys(("temperature", "top_k", "top_p", "min_p", "wants_log_prob", "top_n"), 0) | {"target": SAMPLE}
    for name, values in (plain | settings).items():
        getattr(rows, name)[:] = values
    return rows


def with_edits(rows, edits):
    tokens, scales, biases = zip(*(edit for row in edits for edit in row), strict=True)
    return rows._replace(
        edit_starts=np.cumsum([0, *map(len, edits)]).astype(np.int32),
        edit_tokens=np.array(tokens, np.int32),
        edit_scales=np.array(scales, np.float32),
        edit_biases=np.array(biases, np.float32),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sampling_with_every_mix_of_settings(dtype):
    count, generator = (16 if INTERPRETED else 300), np.random.default_rng(1)
    rows = trial_rows(count, edited=False)._replace(
        temperature=generator.choice([0, 1e-30, 0.5, 1, 1, 4, 4], count).astype(np.float32),
        top_k=generator.choice([0, 0, 1, 2, 50, 2**31 - 1], count).astype(np.int32),
        top_p=generator.choice([0, 1e-30, 0.5, 0.95, 1], count).astype(np.float32),
        min_p=generator.choice([0, 0, 0.05, 1], count).astype(np.float32),
        wants_log_prob=generator.random(count) < 0.7,
        top_n=generator.choice([0, 1, 6 if INTERPRETED else MAX_TOP_N], count).astype(np.int32),
    )
    spreads = torch.tensor(generator.choice([0.3, 3, 8], (count, 1)))
    assert_samples_as_the_reference((spreads * torch.randn(count, FLAT_VOCAB)).to(dtype), rows)


def test_cut_offs_hold_when_the_best_tokens_share_a_group_or_few_are_allowed():
    logits = torch.randn(VOCAB).repeat(6, 1)
    logits[:, 130:230] += 9
    allowed = np.isin(np.arange(-(-VOCAB // 32) * 32), [3, 140, 141, VOCAB - 1])
    rows = plain_rows(6, temperature=1, top_k=[60, 0, 150, 50, 3, 0], top_p=[0, 0.9, 0.9999, 0, 0.5, 0.9], draw=0.999)
    masks = np.packbits([allowed] * 3, axis=1, bitorder="little")
    assert_samples_as_the_reference(logits, rows._replace(masked_rows=np.array([3, 4, 5], np.int32), masks=masks))


def test_long_lists_of_edits_reach_every_part_of_the_vocabulary():
    logits = torch.randn(2, VOCAB)
    ranked = logits[1].argsort(descending=True).tolist()
    edits = [[], [(token, 9, -0.5) for token in ranked[:1500]] + [(ranked[1500], 1, -INF)]]
    assert assert_samples_as_the_reference(logits, with_edits(plain_rows(2), edits))[1] == ranked[1501]


@pytest.mark.skipif(not INTERPRETED, reason="the interpreter's loads can be counted")
@pytest.mark.parametrize(
    ("settings", "passes"),
    [
        ({}, 1.02),
        ({"temperature": 1, "wants_log_prob": True, "top_n": 2}, 1.04),
        ({"temperature": 1, "top_k": 3}, 1.2),
        ({"temperature": 0.7, "top_p": 0.9}, 1.5),
        ({"temperature": 1, "min_p": 0.05}, 1.1),
    ],
    ids=["greedy", "temperature and log-probs", "top-k", "top-p", "min-p"],
)
def test_a_peaked_row_is_read_little_more_than_once(monkeypatch, settings, passes):
    logits, reads, load = torch.randn(1, VOCAB), [], InterpreterBuilder.create_masked_load
    logits[0, [5, 700, 9000]] = torch.tensor([15, 14.5, 14])

    def counted(self, pointers, mask, *rest, **options):
        offsets = pointers.data.astype(np.int64) - logits.data_ptr()
        reads.append((mask.data & (offsets >= 0) & (offsets < logits.nbytes)).sum())
        return load(self, pointers, mask, *rest, **options)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted)
    assert_samples_as_the_reference(logits, plain_rows(1, **settings))
    assert 1 <= sum(reads) / VOCAB < passes


def test_sampling_keeps_ties_and_takes_extreme_draws():
    logits = torch.tensor([0.0, 2, 1, 2, 1, -1]).repeat(7, 1)
    rows = trial_rows(7, edited=False)._replace(
        target=np.full(7, SAMPLE, np.int32),
        temperature=np.array([0, 1, 1, 1, 1, 1, 1], np.float32),
        top_k=np.array([0, 3, 3, 0, 0, 0, 4], np.int32),
        top_p=np.array([0, 0, 0, 0.1, 0.75, 0, 0.7], np.float32),
        draw=np.array([0.9, 0, *[1 - 2**-53] * 5]),
    )
    assert assert_samples_as_the_reference(logits, rows) == [1, 1, 4, 3, 4, 5, 3]


@pytest.mark.parametrize("upload_bytes", [2**16, 256], ids=["fits", "overflows"])
def test_edits_and_failures_stay_in_their_own_row(monkeypatch, upload_bytes):
    monkeypatch.setattr(sampler_module, "LOGIT_SLICE", 3)
    logits = torch.tensor([1.0, 4, 3, -2]).repeat(8, 1)
    logits[1, 0], logits[2, 3], logits[3, 2] = NAN, -INF, INF
    rows = trial_rows(8, edited=False)._replace(
        target=np.array([SAMPLE, SAMPLE, 1, *[SAMPLE] * 5], np.int32), temperature=np.zeros(8, np.float32)
    )
    bans = [(token, 1, -INF) for token in range(4)]
    edits = [[(1, 2, 0)], [], [], [], bans, [(3, 1, 3), (3, 0.5, 3)], [(1, 1, -INF), (1, 2, 9)], []]
    tokens = assert_samples_as_the_reference(logits, with_edits(rows, edits), upload_bytes)
    assert tokens == [2, FAILED, FAILED, FAILED, FAILED, 3, 2, 1]


def test_masks_and_exported_logits_stay_in_their_own_row(monkeypatch):
    monkeypatch.setattr(sampler_module, "LOGIT_SLICE", 3)
    logits = torch.arange(40.0).repeat(7, 1) + torch.arange(7)[:, None]
    allowed = np.arange(64) <= np.array([[5], [-1], [33], [63]])
    rows = trial_rows(7, edited=True)._replace(
        top_n=np.full(7, 2, np.int32),
        target=np.full(7, SAMPLE, np.int32),
        temperature=np.zeros(7, np.float32),
        masked_rows=np.array([1, 2, 4, 6], np.int32),
        masks=np.packbits(allowed, axis=1, bitorder="little"),
        exported_rows=np.array([0, 4, 5], np.int32),
    )
    assert assert_samples_as_the_reference(logits, rows) == [39, 5, FAILED, 39, 33, 39, 39]
