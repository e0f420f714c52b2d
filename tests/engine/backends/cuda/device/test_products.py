"""Quantized products and experts against PyTorch on the widened weights. A GPU gets larger cases."""

import pytest
import torch
from torch.nn import functional

from engine.backends.cuda.kernels import routing
from engine.backends.cuda.kernels.packed_matrix import PackedMatrix
from engine.backends.cuda.kernels.products import multiply
from engine.backends.cuda.kernels.routing import route, sum_parts
from engine.backends.cuda.matrices import CudaMatrices
from engine.backends.cuda.packing import pack
from engine.backends.cuda.quantization import quantize
from engine.models.linear import GroupedLinear, Linear
from engine.models.weights import Mlp
from tests.engine.backends.cuda.kernel_support import FORMATS, ints, random, stored, this_gpu
from tests.engine.backends.cuda.support import DEVICE, DTYPES, INTERPRETED, assert_close

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
WHERE = torch.device(DEVICE)
WIDENED = ("e5m2", "iq4", "short groups")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def expected_product(x, parts):
    def widened(tensor):
        return None if tensor is None else tensor.to(DEVICE, x.dtype).float()

    return torch.cat([functional.linear(x.float(), widened(p.widened().weight), widened(p.bias)) for p in parts], 1)


def assert_product(x, matrix, parts):
    assert_close(matrix.product(x), expected_product(x, parts))
    if isinstance(matrix, PackedMatrix):
        assert_close(multiply(x, matrix, this_gpu()), expected_product(x, parts))


@each_dtype
@pytest.mark.parametrize("kind", FORMATS)
def test_each_stored_format(dtype, kind):
    inputs, outputs, counts = (160, 21, [3, 257]) if INTERPRETED else (2080, 1000, [1, 16, 17, 100, 200, 700])
    parts, matrices = [stored(kind, outputs, inputs, bias=True), stored(kind, 9, inputs)], CudaMatrices(WHERE, dtype)
    matrix = matrices.dense("qkv", parts)
    for count in counts[: 1 if INTERPRETED and dtype == torch.float32 else None]:
        x = random(count, inputs, dtype=dtype)
        assert_product(x, matrix, parts)
    assert matrices.kept_share == (kind not in WIDENED) == isinstance(matrix, PackedMatrix)


@pytest.mark.parametrize(
    ("kinds", "is_kept"),
    [(("q4_k", "q6_k"), True), (("awq", "gptq"), True), (("awq", "plain"), False), (("gptq reordered", "awq"), False)],
    ids=str,
)
def test_parts_in_different_formats(kinds, is_kept):
    parts, matrices, x = [stored(kind, 8, 256) for kind in kinds], CudaMatrices(WHERE, torch.float32), random(2, 256)
    assert_product(x, matrices.dense("qkv", parts), parts)
    assert matrices.kept_share == is_kept


@pytest.mark.parametrize(("first", "is_kept"), [(128, True), (176, True), (100, False)])
def test_a_rank_whose_inputs_start_inside_a_group(first, is_kept):
    parts, matrices = [stored("awq", 8, 512).part(slice(8), slice(first, 512))], CudaMatrices(WHERE, torch.float32)
    assert_product(random(2, 512 - first), matrices.dense("down", parts), parts)
    assert matrices.kept_share == is_kept


@pytest.mark.parametrize("rows", [2, 20, 130])
def test_each_tile_and_a_split_of_the_inputs(rows):
    parts, x = [stored("awq", 70, 1152, bias=True)], random(rows, 1152, dtype=torch.float16)
    assert_product(x, pack([parts], WHERE, x.dtype), parts)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_fp8_number_is_read_exactly(capability):
    gpu = this_gpu()._replace(capability=min(capability, this_gpu().capability))
    levels = torch.tensor([code for code in range(256) if code % 128 < 127], dtype=torch.uint8)[:, None]
    matrix = GroupedLinear(levels.view(torch.float8_e4m3fn), bits=8, group_size=1, scales=torch.ones(len(levels), 1))
    read = multiply(torch.ones(1, 1, device=DEVICE), pack([[matrix]], WHERE, torch.float32), gpu)
    assert torch.equal(read.cpu(), matrix.weight.float().T)


@pytest.mark.parametrize(("kind", "bits"), [("mxfp4", 4.5), ("awq", 4.5), ("gptq", 4.5), ("fp8 by block", 8.25)])
def test_packed_weights_stay_small(kind, bits):
    packed = pack([[stored(kind, 8, 512)]], WHERE, torch.float16)
    assert 8 * sum(tensor.nbytes for tensor in packed[:4] if tensor is not None) == bits * 8 * 512


def test_quantizing_at_load_beats_rounding_to_nearest_and_keeps_zeros():
    weight = torch.randn(64, 250)
    weight[0] = 0
    groups = functional.pad(weight[1:], (0, 6)).view(-1, 32)
    scales = groups.abs().amax(1, keepdim=True) / 7
    rounded = ((groups / scales).round() * scales - groups).norm()
    errors = {bits: quantize(Linear(weight), bits, WHERE).widened().weight - weight for bits in (4, 8)}
    assert errors[4].norm() < 0.9 * rounded and errors[8].norm() < 0.1 * rounded
    assert not errors[4][0].any() and not errors[8][0].any()
    assert pack([[quantize(Linear(weight), 4, WHERE)]], WHERE, torch.float16).scales.dtype == torch.int32


@pytest.mark.parametrize("normalized", [True, False])
def test_routing_breaks_ties_by_index_and_survives_nans_and_padding(monkeypatch, normalized):
    monkeypatch.setattr(routing, "_CHOICES_AT_ONCE", 4)
    nan, inf = float("nan"), float("inf")
    # The last column is a shared expert's.
    logits = torch.tensor([[1, 3, 3, 3, 0, 9], [nan] * 6, [2, 0, 0, 0, 4, 9], [9] * 6, [-inf] * 4 + [0, 9]])
    routes = route(logits.to(DEVICE), ints([0, 0, 5, -1, 7]), 5, 2, normalized)
    members = [row[:count] for row, count in zip(routes.members.tolist(), routes.counts.tolist(), strict=True)]
    assert members == [[2, 5, 9], [0, 3], [1], [], [4, 8]]
    best = logits[::2, :5].topk(2).values
    assert_close(routes.weights[::2], best.softmax(1) if normalized else logits[::2, :5].softmax(1).topk(2).values)
    assert routes.weights[1].isnan().all()


@each_dtype
@pytest.mark.parametrize("kind", ["plain", "mxfp4", "gptq reordered"])
def test_experts_with_uneven_loads(dtype, kind):
    experts, per_token, width, counts = (5, 2, 64, [21]) if INTERPRETED else (20, 4, 352, [1, 21, 300, 1500])
    stack = [[stored(kind, width, width, bias=True, order=expert)] for expert in range(experts)]
    (matrix, _), gpu = CudaMatrices(WHERE, dtype).experts([Mlp(parts, parts) for parts in stack], experts), this_gpu()
    assert (matrix.encoding == "plain") == (kind == "plain")
    for tokens in counts:
        x, logits = random(tokens, width, dtype=dtype), random(tokens, experts)
        logits[:, 1] += 9  # more than a tile for this one
        logits[:, 3] -= 9  # and none for this
        routes = route(logits, ints([0] * tokens), experts, per_token, True)
        best, picked = logits.topk(per_token)
        by_token = multiply(x, matrix, gpu, routes)
        by_choice = multiply(by_token, matrix, gpu, routes)
        for inputs, actual in ((x.repeat_interleave(per_token, 0), by_token), (by_token, by_choice)):
            every = torch.stack([expected_product(inputs, parts) for parts in stack], 1)
            assert_close(matrix.product(inputs, 2), every[:, 2])
            assert_close(actual, every[range(len(inputs)), picked.flatten()])
        results = by_choice.view(tokens, per_token, width)
        assert_close(sum_parts(results, routes.weights, dtype), (results * best.softmax(1)[..., None]).sum(1))
