"""The kernels of a layer against plain PyTorch. A GPU gets larger cases than the interpreter."""

import mmap

import pytest
import torch
from torch.nn import functional

from engine.backends.cuda.kernels import decode_plan
from engine.backends.cuda.kernels.attention import PagedAttention, Scoring
from engine.backends.cuda.kernels.paging import LayerCache
from engine.backends.cuda.kernels.rope import QkNorms, Rotation, mean_squares, rotate_and_cache
from engine.backends.cuda.kernels.rowwise import activate, add_and_norm, embed
from engine.backends.protocol import BLOCK_SIZE
from engine.models.architecture import SILU, TANH_GELU, Activation
from engine.sampling.rows import FAILED
from tests.engine.backends.cuda.kernel_support import ints, layout_of, random, this_gpu
from tests.engine.backends.cuda.support import DEVICE, DTYPES, INTERPRETED, assert_close

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
NAN, INF = float("nan"), float("inf")
MAP_NORESERVE = 0x4000


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def rms_norm(x, weight):
    return x if weight is None else functional.rms_norm(x.float(), weight.shape, weight, 0.01)


@each_dtype
@pytest.mark.parametrize("width", [5, 200, 5000])
@pytest.mark.parametrize(("before", "after"), [(True, False), (False, True), (True, True)])
def test_add_and_norm(dtype, width, before, after):
    residual, update = random(2, 3, width, dtype=dtype)
    weight, update_norm = random(width) if before else None, random(width) if after else None
    assert_close(add_and_norm(residual, None, None, weight, 0.5, 0.01), rms_norm(residual, weight))
    total = residual + 0.5 * rms_norm(update, update_norm)
    assert_close(add_and_norm(residual, update, update_norm, weight, 0.5, 0.01), rms_norm(total, weight))
    assert_close(residual, total)


def test_a_strided_tensor_is_refused():
    with pytest.raises(ValueError, match="contiguous"):
        activate(random(4, 16)[:, :8], SILU)


@each_dtype
def test_activations(dtype):
    x = 3 * random(3, 2 * 1100, dtype=dtype)
    gate, up = x.float().chunk(2, 1)
    assert_close(activate(x, SILU), functional.silu(gate) * up)
    assert_close(activate(x, TANH_GELU), functional.gelu(gate, approximate="tanh") * up)
    clamped, gate = Activation(slope=1.7, limit=2, up_offset=1), gate.clamp(max=2)
    assert_close(activate(x, clamped), gate * (1.7 * gate).sigmoid() * (up.clamp(-2, 2) + 1))
    assert activate(x.new_tensor([[NAN, 1], [1, NAN]]), clamped).isnan().all()


def test_embed_takes_tokens_from_the_host_or_the_last_step():
    table = random(9, 1100)
    assert torch.equal(embed(table, ints([4, 5, 6]), ints([-1, 1, 0]), ints([FAILED, 8])), table[[4, 8, 0]])


@each_dtype
@pytest.mark.parametrize(
    ("head", "pairs", "norm"), [(64, 32, None), (80, 25, "head"), (256, 0, "head"), (24, 12, "projection")]
)
def test_rotate_and_cache(dtype, head, pairs, norm):
    qkv, cache = random(4, 10 * head, dtype=dtype), torch.zeros(2, 5, 2, BLOCK_SIZE, head, dtype=dtype, device=DEVICE)
    positions, blocks = [31, 32, 69, 7], [3, 1, 4, 2]
    # The second of two cache groups, which has given up its earlier blocks.
    tables = [[0, -1] * (at // BLOCK_SIZE) + [0, block] for at, block in zip(positions, blocks, strict=True)]
    layout = layout_of([range(at, at + 1) for at in positions], tables, 1)
    layout.token_tables[3] = -1
    rotation = Rotation(random(70, 2 * pairs).clamp(-1, 1) if pairs else None, random(70) if norm else None)
    query, key, value = qkv.float().view(4, 10, head).split([6, 2, 2], 1)
    norms = QkNorms()
    if norm == "head":
        norms = QkNorms(random(head), random(head), None, 0.01)
    elif norm == "projection":
        norms = QkNorms(random(6, head), random(2, head), mean_squares(qkv, 6 * head, 2 * head), 0.01)
    queries = rotate_and_cache(qkv, LayerCache(*cache, 1, 2), layout, rotation, norms)

    query, key = rms_norm(query, norms.query), rms_norm(key, norms.key)
    if norm:
        query = query * rotation.query_scales[positions, None, None]
    for x in (query, key) if pairs else ():
        turn = torch.complex(*rotation.cos_sin[positions, None].chunk(2, -1))
        turned = torch.complex(*x[..., : 2 * pairs].chunk(2, -1)) * turn
        x[..., : 2 * pairs] = torch.cat([turned.real, turned.imag], -1)
    expected = torch.zeros_like(cache)
    for token in range(3):  # the last one is padding
        expected[:, blocks[token], :, positions[token] % BLOCK_SIZE] = torch.stack([key[token], value[token]]).to(dtype)
    assert_close(queries[:3], query[:3])
    assert_close(cache, expected)


def plain_attention(queries, history, scoring):
    keys, values = history.float().repeat_interleave(queries.shape[1] // history.shape[2], 2)
    seen = torch.arange(len(keys), device=DEVICE)
    distance = seen[-len(queries) :, None] - seen
    scores = torch.einsum("qhd,khd->qhk", queries.float(), keys) * scoring.scale
    if scoring.soft_cap:
        scores = (scores / scoring.soft_cap).tanh() * scoring.soft_cap
    scores.masked_fill_(((distance < 0) | (distance >= (scoring.window or len(keys))))[:, None], -INF)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks[:, None].expand(len(queries), -1, 1)], 2)
    return torch.einsum("qhk,khd->qhd", scores.softmax(-1)[..., : len(keys)], values).flatten(1)


def paged(spans, histories, window):
    """The second of two cache groups. All else in the pool is NaN, as is the block before it, where -1 would lead."""
    _, _, kv_heads, head = histories[0].shape
    free = torch.randperm(sum(-(-span.stop // BLOCK_SIZE) for span in spans) + 1).tolist()
    pool = histories[0].new_full((2, 1 + len(free), kv_heads, BLOCK_SIZE, head), NAN)[:, 1:]
    unused, tables = free.pop(), []
    for span, history in zip(spans, histories, strict=True):
        positions = torch.arange(max(0, span.start + 1 - window) if window else 0, span.stop)
        table = torch.tensor([free.pop() for _ in range(0, span.stop, BLOCK_SIZE)])
        pool[:, table[positions // BLOCK_SIZE], :, positions % BLOCK_SIZE] = history[:, positions].transpose(0, 1)
        table[: positions[0] // BLOCK_SIZE] = -1
        tables.append([entry for block in table.tolist() for entry in (unused, block)])
    return LayerCache(*pool, 1, 2), tables


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head", "window", "soft_cap", "sinks"),
    [
        (6, 2, 64, 0, 0, False),
        (4, 1, 128, 40, 0, True),
        (1, 1, 256, 0, 1.5, True),
        (7, 1, 80, 3, 50, False),
        (20, 1, 8, 270, 0, False),
    ],
)
def test_attention_on_a_padded_ragged_batch_among_stale_nans(dtype, heads, kv_heads, head, window, soft_cap, sinks):
    spans = [range(300, 301), range(19), range(1), range(90, 97), range(63, 64)]
    if not INTERPRETED:
        spans += [range(30000, 30001), range(3000, 3300), *(range(at, at + 1) for at in range(5, 2000, 7))]
    queries = [random(len(span), heads, head, dtype=dtype) for span in spans]
    histories = [random(2, span.stop, kv_heads, head, dtype=dtype) for span in spans]
    scoring = Scoring(2 * head**-0.5, window, soft_cap, 5 + random(heads) if sinks else None)
    attention = PagedAttention(heads, kv_heads, head, dtype, this_gpu())
    cache, tables = paged(spans, histories, window)
    layout = layout_of(spans, tables, attention.tile_tokens)
    padded = {name: functional.pad(getattr(layout, name), (3, 3)) for name in ("decode_tiles", "prefill_tiles")}
    layout = layout._replace(**padded)
    plan = attention.plan(layout, window)
    expected = [plain_attention(*pair, scoring) for pair in zip(queries, histories, strict=True)]
    assert_close(attention(torch.cat(queries), cache, layout, plan, scoring), torch.cat(expected))
    assert (plan.counts[1] > 0) == (window not in (3, 40)), "long contexts are split, and short ones are not"


def test_a_context_in_more_parts_than_the_merge_takes_at_once(monkeypatch):
    monkeypatch.setattr(decode_plan, "MIN_PART_KEYS", 16)
    spans, query, history = [range(300, 301)], random(1, 1, 8), random(2, 301, 1, 8)
    attention, scoring = PagedAttention(1, 1, 8, torch.float32, this_gpu()._replace(processors=99)), Scoring(1.0)
    cache, tables = paged(spans, [history], 0)
    layout = layout_of(spans, tables, attention.tile_tokens)
    plan = attention.plan(layout, 0)
    assert plan.counts.tolist() == [19, 1]
    assert_close(attention(query, cache, layout, plan, scoring), plain_attention(query, history, scoring))


@pytest.mark.parametrize(
    "lengths",
    [[1], [10**6], [0, 0], [129] * 70, [128 * 66 // 65 + 1] * 65, [40000, *[50, 0, 700] * 200, 90000]],
    ids=["short", "long", "padding", "just over a part", "nearly all split", "mixed"],
)
@pytest.mark.parametrize("window", [2**31 - 1, 5000])
def test_the_plan_covers_each_key_once_in_even_parts(lengths, window):
    shares, tiles = 66, [(token, length > 0, 7 * token) for token, length in enumerate(lengths)]
    plan = decode_plan.plan_decodes(ints(tiles).flatten(), ints(lengths) - 1, window, shares, 64)
    used, merged = plan.counts.tolist()
    assert used <= len(plan.parts) and merged <= len(plan.merges)
    parts, merges = plan.parts[:used].tolist(), {token: rest for token, *rest in plan.merges[:merged].tolist()}
    even = max(decode_plan.MIN_PART_KEYS, sum(min(length, window) for length in lengths) / shares)
    for token, length in enumerate(lengths):
        own = [(index, *part[1:]) for index, part in enumerate(parts) if part[0] == token]
        done = max(0, length - window)
        for rank, (index, table, start, end, *place) in enumerate(own):
            assert (table, start, place) == (7 * token, done, [rank, len(own)])
            assert 0 < end - start < max(even, length / 64) + 65
            assert len(own) == 1 or (merges[token] == [index - rank, len(own)] and index < plan.split_parts)
            done = end
        assert done == length and (token in merges) == (len(own) > 1)


def test_offsets_into_the_pool_pass_32_bits():
    head, size = 64, 2**31 + 2**20
    if INTERPRETED:  # address space only: pages that are never touched take no memory
        memory = mmap.mmap(-1, 2 * size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
        pool = torch.frombuffer(memory, dtype=torch.float16)
    else:
        pool = torch.empty(size, dtype=torch.float16, device=DEVICE)
    pool = pool.view(-1, 1, BLOCK_SIZE, head)
    cache, block = LayerCache(pool[:-1], pool[1:]), len(pool) - 2
    attention, scoring = PagedAttention(1, 1, head, torch.float16, this_gpu()), Scoring(0.1)
    qkv, layout = random(31, 3 * head, dtype=torch.float16), layout_of([range(30), range(30, 31)], [[block]] * 2, 64)
    queries = rotate_and_cache(qkv, cache, layout, Rotation(), QkNorms())
    history = qkv.view(31, 3, 1, head).transpose(0, 1)[1:]
    assert torch.equal(cache.keys[block, 0, :31], history[0, :, 0])
    actual = attention(queries, cache, layout, attention.plan(layout, 0), scoring)
    assert_close(actual, plain_attention(queries, history, scoring))
