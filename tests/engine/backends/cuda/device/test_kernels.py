"""Each kernel against plain PyTorch."""

import mmap

import numpy as np
import pytest
import torch
from torch.nn import functional

from engine.backends.cuda import sampler as sampler_module
from engine.backends.cuda.kernels import sampling
from engine.backends.cuda.kernels.attention import PagedAttention
from engine.backends.cuda.kernels.rope import rotate_and_cache
from engine.backends.cuda.kernels.rowwise import add_and_norm, embed, gated_silu
from engine.backends.cuda.layout import Layout, lay_out
from engine.backends.cuda.sampler import Sampler
from engine.backends.cuda.transfer import Mirror
from engine.backends.protocol import BLOCK_SIZE
from engine.backends.torch.device import Device
from engine.backends.trial import trial_batch, trial_rows
from engine.sampling import reference
from engine.sampling.rows import FAILED, SAMPLE, Sampled
from tests.engine.backends.cuda.support import DEVICE, DTYPES, INTERPRETED, assert_close

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
NAN, INF = float("nan"), float("inf")
MAP_NORESERVE = 0x4000


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(DEVICE, dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def rms_norm(x, weight):
    return functional.rms_norm(x.float(), weight.shape, weight.float(), 0.01)


@each_dtype
def test_add_and_norm(dtype):
    residual, update, weight = random(3, 200, dtype=dtype), random(3, 200, dtype=dtype), random(200, dtype=dtype)
    assert_close(add_and_norm(residual, None, weight, 0.01), rms_norm(residual, weight))
    total = residual + update
    assert_close(add_and_norm(residual, update, weight, 0.01), rms_norm(total, weight))
    assert torch.equal(residual, total)


def test_a_strided_tensor_is_refused():
    with pytest.raises(ValueError, match="contiguous"):
        gated_silu(random(4, 16)[:, :8])


@each_dtype
def test_gated_silu(dtype):
    x = random(3, 2 * 1100, dtype=dtype)
    assert_close(gated_silu(x), functional.silu(x[:, :1100].float()) * x[:, 1100:])


def test_embed_takes_tokens_from_the_host_or_the_last_step():
    table = random(9, 1100)
    assert torch.equal(embed(table, ints([4, 5, 6]), ints([-1, 1, 0]), ints([FAILED, 8])), table[[4, 8, 0]])


@each_dtype
@pytest.mark.parametrize(("head", "normed", "rotate"), [(64, False, True), (80, True, True), (256, True, False)])
def test_rotate_and_cache(dtype, head, normed, rotate):
    qkv, cos_sin = random(4, 10 * head, dtype=dtype), random(70, head).clamp(-1, 1)
    cache = torch.zeros(2, 5, 2, BLOCK_SIZE, head, dtype=dtype, device=DEVICE)
    norms = [random(head, dtype=dtype) if normed else None for _ in range(2)]
    positions, blocks = [31, 32, 69, 7], [3, 1, 4, -1]
    options = {"query_norm": norms[0], "key_norm": norms[1], "epsilon": 0.01, "rotate": rotate}
    queries = rotate_and_cache(qkv, *cache, ints(positions), ints(blocks), cos_sin, **options)

    query, key, value = qkv.float().view(4, 10, head).split([6, 2, 2], 1)
    if normed:
        query, key = rms_norm(query, norms[0]), rms_norm(key, norms[1])
    if rotate:
        turn = torch.complex(*cos_sin[positions, None].chunk(2, -1))
        turned = (torch.complex(*x.chunk(2, -1)) * turn for x in (query, key))
        query, key = (torch.cat([x.real, x.imag], -1) for x in turned)
    expected = torch.zeros_like(cache)
    for token in range(3):  # the last one is padding
        expected[:, blocks[token], :, positions[token] % BLOCK_SIZE] = torch.stack([key[token], value[token]]).to(dtype)
    assert_close(queries[:3], query[:3])
    assert_close(cache, expected)


def attend(attention, queries, keys, values, spans, tables, window=0):
    batch = trial_batch(spans, tables, 2)
    layout = Layout(*map(ints, lay_out(batch, batch.tokens, attention.tile_tokens)))
    return attention(queries, keys, values, layout, window)


def plain_attention(queries, history, window=0):
    keys, values = history.float().repeat_interleave(queries.shape[1] // history.shape[2], 2)
    seen = torch.arange(len(keys), device=DEVICE)
    distance = seen[-len(queries) :, None] - seen
    scores = torch.einsum("qhd,khd->hqk", queries.float(), keys) / keys.shape[-1] ** 0.5
    scores.masked_fill_((distance < 0) | (distance >= (window or len(keys))), -INF)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1)


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head", "window"),
    [(6, 2, 64, 0), (4, 1, 128, 40), (1, 1, 256, 0), (7, 1, 80, 3), (20, 1, 8, 70)],
)
def test_attention_on_a_ragged_batch_among_stale_nans(dtype, heads, kv_heads, head, window):
    spans = [range(150, 151), range(23), range(1), range(60, 67), range(63, 64)]
    free = torch.randperm(16).tolist()
    tables = [[free.pop() for _ in range(-(-span.stop // BLOCK_SIZE))] for span in spans]
    cache = torch.full((2, 16, kv_heads, BLOCK_SIZE, head), NAN, dtype=dtype, device=DEVICE)
    queries = [random(len(span), heads, head, dtype=dtype) for span in spans]
    histories = [random(2, span.stop, kv_heads, head, dtype=dtype) for span in spans]
    for table, history in zip(tables, histories, strict=True):
        for position in range(history.shape[1]):
            cache[:, table[position // BLOCK_SIZE], :, position % BLOCK_SIZE] = history[:, position]
    attention = PagedAttention(heads, kv_heads, head, dtype, processors=2 if INTERPRETED else 132)
    expected = [plain_attention(*pair, window) for pair in zip(queries, histories, strict=True)]
    assert_close(attend(attention, torch.cat(queries), *cache, spans, tables, window), torch.cat(expected))


def test_offsets_into_the_pool_pass_32_bits():
    head, size = 64, 2**31 + 2**20
    if INTERPRETED:  # address space only: pages that are never touched take no memory
        memory = mmap.mmap(-1, 2 * size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
        pool = torch.frombuffer(memory, dtype=torch.float16)
    else:
        pool = torch.empty(size, dtype=torch.float16, device=DEVICE)
    pool = pool.view(-1, 1, BLOCK_SIZE, head)
    keys, values, block = pool[:-1], pool[1:], len(pool) - 2
    qkv = random(3, 3 * head, dtype=torch.float16)
    options = {"query_norm": None, "key_norm": None, "epsilon": 0.0, "rotate": False}
    queries = rotate_and_cache(qkv, keys, values, ints([0, 1, 2]), ints([block] * 3), random(3, head), **options)
    history = qkv.view(3, 3, 1, head).transpose(0, 1)[1:]
    assert torch.equal(keys[block, 0, :3], history[0, :, 0])
    attention = PagedAttention(1, 1, head, torch.float16, processors=1)
    actual = attend(attention, queries, keys, values, [range(2), range(2, 3)], [[block]] * 2)
    assert_close(actual, plain_attention(queries, history))


def assert_samples_as_the_reference(logits, rows, upload_bytes=2**16):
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
        assert actual.top_log_probs[row] == pytest.approx(expected.top_log_probs[row], abs=1e-4)
        assert torch.equal(logits[row, actual.top_tokens[row]], logits[row, expected.top_tokens[row]])
    return actual.tokens.tolist()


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
    )
    assert_samples_as_the_reference((3 * torch.randn(count, 2 * sampling.MAX_TILE + 77)).to(dtype), rows)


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
        target=np.full(7, SAMPLE, np.int32),
        temperature=np.zeros(7, np.float32),
        masked_rows=np.array([1, 2, 4, 6], np.int32),
        masks=np.packbits(allowed, axis=1, bitorder="little"),
        exported_rows=np.array([0, 4, 5], np.int32),
    )
    assert assert_samples_as_the_reference(logits, rows) == [39, 5, FAILED, 39, 33, 39, 39]
