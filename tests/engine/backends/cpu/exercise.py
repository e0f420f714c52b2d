"""Runs a build of the extension over odd shapes, with NumPy alone: `python exercise.py FOLDER`."""

import sys
from functools import partial
from itertools import product
from types import SimpleNamespace

import numpy as np

sys.path.insert(0, sys.argv[1])
import _native

random = np.random.default_rng(0)
VOCAB, HIDDEN, MLP, HEADS, KV_HEADS, HEAD = 131, 135, 77, 6, 2, 38
DRAFT, STORED = _native.Format.int5, ("float8", "float4", "w4a16")


def linear(outputs, inputs):
    weight = 0.1 * random.standard_normal((outputs, inputs), np.float32)
    return _native.Linear(_native.Format.float32, weight.view(np.uint8), random.standard_normal(outputs, np.float32))


def levels(weight_format, outputs, inputs):
    """With every group size, with and without offsets, and with the inputs in any order."""
    group = 16 << outputs % 4
    scales = 0.01 * random.standard_normal((outputs, -(-inputs // group)), np.float32)
    offsets = scales if weight_format.name != "float8" and inputs % 2 else None
    values, order = random.integers(256, size=(outputs, inputs), dtype=np.uint8), np.int32(random.permutation(inputs))
    return _native.Linear(weight_format, values, None, group, scales, offsets, order)


def build(name, machine, weight_format):
    is_stored = weight_format.name in STORED
    matrix = partial(levels, weight_format) if is_stored else linear
    weight_format = _native.Format.float16 if is_stored else weight_format
    queries, keys, rope = HEADS * HEAD, KV_HEADS * HEAD, _native.Rope([0.1] * (HEAD // 2 - 3), 1.1)
    windowed = _native.Attention(45, rope, _native.QkNorm.HEAD, 0.2, 0, False, None)
    full = _native.Attention(0, rope, _native.QkNorm.PROJECTION, 0.2, 5, True, _native.LengthScaling(0.1, 9))
    layers = [_native.Layer(full, _native.Experts(MLP, 5, 2, False, 19)), _native.Layer(windowed, _native.DenseMlp(90))]
    sizes, activation = (VOCAB, HIDDEN, HEADS, KV_HEADS, HEAD), _native.Activation(1.7, 0.1, 7, 1)
    shape = _native.Architecture(*sizes, 1e-5, False, layers, activation, True, True, 2, 0.5, 30)
    weights, copy = (_native.Weights(machine, shape, _native.Formats(*[each] * 5)) for each in (weight_format, DRAFT))
    weights.add_embedding([matrix(VOCAB, HIDDEN)])
    weights.add_head([matrix(VOCAB, HIDDEN)], [1.0] * HIDDEN)
    for own_sizes, mlps in [((queries, keys, HEADS), [MLP] * 5 + [19]), ((HEAD, HEAD, 0), [90])]:
        vectors = _native.LayerVectors(*([1.0] * size for size in (*[HIDDEN] * 4, *own_sizes)))
        qkv, router = [linear(size, HIDDEN) for size in (queries, keys, keys)], [linear(6, HIDDEN)] * (len(mlps) > 1)
        weights.add_layer(vectors, qkv, [matrix(HIDDEN, queries)], router)
        for mlp in mlps:
            weights.add_mlp([matrix(mlp, HIDDEN)] * 2, [matrix(HIDDEN, mlp)])
    while not copy.is_complete():
        copy.copy_part(weights)
    own = ("float32", "bfloat16") if _native.multiplies_bfloat16(name) else ("float32",)
    cache_format = weight_format if weight_format.name in own else _native.Format.float16
    layout = _native.CacheLayout([0, 45], 1, [0, 1], [0, 0])
    return _native.Decoder(machine, weights, layout, cache_format, 40), weights, copy, shape


def adapter(machine, shape, number_format, rank):
    matrices = [
        (0, _native.Role.qkv, HIDDEN, [HEADS * HEAD, KV_HEADS * HEAD, KV_HEADS * HEAD]),
        (0, _native.Role.output, HEADS * HEAD, [HIDDEN]),
        (1, _native.Role.gate_up, HIDDEN, [90, 90]),
        (1, _native.Role.down, 90, [HIDDEN]),
    ]
    sources = [
        _native.LoraSource(layer, role, linear(rank, inputs), [linear(size, rank) for size in outputs])
        for layer, role, inputs, outputs in matrices
    ]
    return _native.Lora(machine, shape, number_format, sources)


def step(decoder, weights, start, counts, adapters=()):
    """Two sequences, with every other block each, and logits for every token."""
    total = sum(counts)
    batch = SimpleNamespace(
        tokens=random.integers(VOCAB, size=total, dtype=np.int32),
        positions=np.concatenate([np.arange(s, s + n, dtype=np.int32) for s, n in zip(start, counts, strict=True)]),
        token_starts=np.int32([0, counts[0], total]),
        blocks=np.int32([*range(39, 0, -2), *range(0, 40, 2)]),
        block_starts=np.int32([0, 20, 40]),
        logit_rows=np.arange(total, dtype=np.int32),
    )
    rows = SimpleNamespace(
        target=np.int32(random.choice([-1, -1, VOCAB - 1], total)),
        temperature=np.float32(random.choice([0, 0.8], total)),
        top_k=np.int32(random.choice([0, 5], total)),
        top_p=np.float32(random.choice([0, 0.9], total)),
        min_p=np.float32(random.choice([0, 0.1], total)),
        draw=random.random(total),
        wants_log_prob=np.ones(total, bool),
        top_n=np.int32(random.choice([0, 3, VOCAB], total)),
        edit_starts=np.arange(total + 1, dtype=np.int32),
        edit_tokens=np.full(total, VOCAB - 1, np.int32),
        edit_scales=np.full(total, 1.2, np.float32),
        edit_biases=np.ones(total, np.float32),
        masked_rows=np.int32([total - 1]),
        masks=np.full((1, -(-VOCAB // 32) * 4), 0x55, np.uint8),
        exported_rows=np.int32([0]),
    )
    out = SimpleNamespace(
        tokens=np.zeros(total, np.int32),
        log_probs=np.zeros(total, np.float32),
        top_tokens=np.zeros((total, VOCAB), np.int32),
        top_log_probs=np.zeros((total, VOCAB), np.float32),
        logits=np.zeros((1, VOCAB), np.float32),
    )
    decoder.step(weights, batch, rows, out, list(adapters))
    assert (out.tokens >= 0).all() and (out.log_probs < 0).all()


def encode(machine, weight_format):
    norm, lengths = _native.LayerNorm([1.0] * HIDDEN, [0.1] * HIDDEN), [1, 33, 2, 70]
    encoder = _native.Encoder(machine, weight_format, HIDDEN, 3, MLP, 1e-5, norm, [0.1] * 3 * (2 * max(lengths) - 1))
    square = linear(HIDDEN, HIDDEN)
    encoder.add_layer([square] * 3, [square], norm, [linear(MLP, HIDDEN)], [linear(HIDDEN, MLP)], norm)
    states = random.standard_normal((sum(lengths), HIDDEN), np.float32)
    encoder.run(states, np.cumsum([0, *lengths], dtype=np.int32))
    assert np.isfinite(states).all()


for name, weight_format in product(_native.instruction_sets(), _native.Format):
    machine = _native.Machine(name, 3)
    for rows, outputs, size in [(1, 1, 1), (1, 300, 131), (3, 33, 127), (7, 65, 257), (13, 31, 2101), (201, 33, 35)]:
        inputs, out = np.ones((rows, size), np.float32), np.zeros((rows, outputs), np.float32)
        source = levels(weight_format, outputs, size) if weight_format.name in STORED else linear(outputs, size)
        _native.multiply(machine, weight_format, source, inputs, out)
        assert np.isfinite(out).all()
    if weight_format.name in ("float32", "bfloat16", "w8a8"):
        encode(machine, weight_format)
    (decoder, weights, copy, shape), start = build(name, machine, weight_format), np.zeros(2, int)
    for counts in [(1, 2), (70, 13), (1, 1), (1, 1)]:
        step(decoder, weights, start, counts)
        start += counts
    for counts in [(1, 1), (9, 3), (55, 1)]:  # across the end of a segment
        step(decoder, copy, (250, 270), counts)
    if weight_format.name in ("float32", "float16"):
        small, large = (adapter(machine, shape, weight_format, rank) for rank in (3, 37))
        for counts, adapters in [((1, 1), (None, small)), ((29, 5), (large, small))]:
            step(decoder, weights, (0, 0), counts, adapters)
print("exercised")
