"""Compiles what a model launches, with no GPU, and reports each kernel's registers, spills and shared memory.

python -m tests.engine.backends.cuda.compilation [--cards 80 90] [--dtypes bfloat16] [--models llama-1b]
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch.nn import functional
from triton.backends.compiler import GPUTarget

from engine.backends.cuda.kernels.gpu import Gpu
from engine.backends.cuda.operations import CudaOperations, KernelSetup
from engine.backends.cuda.packing import in_runs, pack
from engine.backends.cuda.sampler import Sampler
from engine.backends.cuda.transfer import Mirror
from engine.backends.protocol import BLOCK_SIZE
from engine.backends.torch.device import Device
from engine.backends.trial import trial_batch, trial_rows
from engine.models import architecture as parts
from engine.models.architecture import Activation, DenseMlp, Experts, QkNorm
from engine.models.matrices import PlainMatrix
from tests.engine.backends.cuda.kernel_support import layout_on, stored

CPU = torch.device("cpu")
# An A100, an A10, an L40S and an H100.
CARDS = {80: Gpu(80, 108, 163 * 1024), 86: Gpu(86, 72, 99 * 1024), 89: Gpu(89, 142, 99 * 1024)}
CARDS[90] = Gpu(90, 132, 227 * 1024)
_SAMPLE_OUTPUTS = 8


class Model(NamedTuple):
    """One layer in a real model's sizes."""

    vocabulary: int
    hidden: int
    heads: tuple[int, int, int]  # query heads, KV heads and their size
    mlp: DenseMlp | Experts
    weights: str = "plain"
    turned: float = 1  # the share of a head that RoPE turns
    attention: tuple = ()
    options: tuple = ()

    def shape(self):
        size = self.heads[2]
        rope = parts.Rope((1.0,) * int(size * self.turned / 2), 1.0)
        attention = {"window": 0, "rope": rope, "qk_norm": QkNorm.NONE, "scale": size**-0.5} | dict(self.attention)
        layer = parts.Layer(parts.Attention(**attention), self.mlp)
        return parts.Architecture(self.vocabulary, self.hidden, *self.heads, 1e-6, True, (layer,), **dict(self.options))


HEAD_NORMS, GEMMA = (("qk_norm", QkNorm.HEAD),), (("post_norm", True), ("activation", parts.TANH_GELU))
LONG, CLAMPED = (("length_scaling", parts.LengthScaling(0.1, 8)),), (("activation", Activation(1.702, 0, 7, 1)),)
OLMO = (("qk_norm", QkNorm.PROJECTION),), (("pre_norm", False), ("post_norm", True))
MODELS = {
    "llama-1b": Model(128256, 2048, (32, 8, 64), DenseMlp(8192)),
    "llama-8b-fp8": Model(128256, 4096, (32, 8, 128), DenseMlp(14336), "fp8 by channel"),
    "qwen2-7b-awq": Model(152064, 3584, (28, 4, 128), DenseMlp(18944), "awq"),
    "ministral3-8b-q4_k": Model(131072, 4096, (32, 8, 128), DenseMlp(14336), "q4_k", attention=LONG),
    "phi3-mini-int8": Model(32064, 3072, (32, 32, 96), DenseMlp(8192), "int8"),
    "phi4-mini": Model(200064, 3072, (24, 8, 128), DenseMlp(8192), turned=0.75),
    "gemma2-9b": Model(256000, 3584, (16, 8, 256), DenseMlp(14336), attention=(("soft_cap", 50.0),), options=GEMMA),
    "gemma3-1b": Model(262144, 1152, (4, 1, 256), DenseMlp(6912), attention=HEAD_NORMS, options=GEMMA),
    "olmo2-7b": Model(100352, 4096, (32, 32, 128), DenseMlp(11008), "plain", 1, *OLMO),
    "mixtral": Model(32000, 4096, (32, 8, 128), Experts(14336, 8, 2)),
    "mixtral-gptq": Model(32000, 4096, (32, 8, 128), Experts(14336, 8, 2), "gptq reordered"),
    "qwen3-30b-fp8": Model(151936, 2048, (32, 4, 128), Experts(768, 128, 8), "fp8 by block", attention=HEAD_NORMS),
    "gpt-oss-20b": Model(201088, 2880, (64, 8, 64), Experts(2880, 32, 4), "mxfp4", 1, (("sinks", True),), CLAMPED),
}


@contextlib.contextmanager
def compiling(card):
    """Makes each launch compile its kernel instead. Gives the variants by their hashes."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{card}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", card, 32),
    )
    variants, run = {}, triton.JITFunction.run

    def compile_only(self, *arguments, **options):
        kernel = run(self, *arguments, **options | {"warmup": True})
        variants[kernel.hash] = kernel

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(functional, "linear", lambda x, weight, bias: x.new_empty(len(x), len(weight))),
        mock.patch.object(Gpu, "of", lambda device: CARDS[card]),
    ):
        yield variants


def _matrix(model, dtype, outputs, inputs, experts=0):
    """Packs a few outputs, and takes address space for the rest."""
    if not experts and model.weights == "plain":
        return PlainMatrix(torch.empty(1, outputs, inputs, dtype=dtype), None)
    order, sample = in_runs([[stored(model.weights, _SAMPLE_OUTPUTS, inputs)]])
    small = pack(sample, CPU, dtype)
    _, steps, _, width = small.levels.shape
    levels, bias = small.levels.new_empty(experts or 1, steps, outputs, width), torch.empty(1, outputs, dtype=dtype)
    return small._replace(levels=levels, bias=bias, order=order)


def launch_layer(model, dtype, spans):
    shape, hidden, (heads, kv_heads, head) = model.shape(), model.hidden, model.heads
    setup, kind, mlp = KernelSetup(shape, CPU, dtype, 8), shape.layers[0].attention, model.mlp
    layout = layout_on(CPU, trial_batch(spans, [[0] * 999] * len(spans), 2), setup.attention.tile_tokens)
    cache = list(torch.empty(2, 1, kv_heads, BLOCK_SIZE, head, dtype=dtype))
    run, norm = CudaOperations(setup, layout, cache, layout.tokens), torch.empty(hidden)
    names = ["sinks"] * kind.sinks + ["query_norm", "key_norm"] * (kind.qk_norm is not QkNorm.NONE)

    x = run.embed(torch.empty(2, hidden, dtype=dtype), run.tokens)
    run.add_and_norm(x, x, norm if shape.post_norm else None, norm if shape.pre_norm else None)
    qkv = run.multiply(x, _matrix(model, dtype, (heads + 2 * kv_heads) * head, hidden))
    squares = run.mean_squares(qkv) if kind.qk_norm is QkNorm.PROJECTION else None
    run.attend(0, qkv, dict.fromkeys(names, norm), squares)
    count = mlp.count if isinstance(mlp, Experts) else 0
    gate_up, down = _matrix(model, dtype, 2 * mlp.size, hidden, count), _matrix(model, dtype, hidden, mlp.size, count)
    if count:
        run.mix_experts(mlp, x, slice(None), x.new_empty(len(x), count), gate_up, down)
    else:
        run.multiply(run.activate(run.multiply(x, gate_up)), down)


def launch_sampler(vocabulary, dtype, count, edited):
    sampler, inputs = Sampler(Device(CPU), vocabulary, count), Mirror(Device(CPU), 2**16)
    rows, logits = trial_rows(count, edited=edited), torch.empty(count, vocabulary, dtype=dtype)
    sampler.launch(rows, inputs.upload(sampler.arrays(rows)), logits.__getitem__)


class Usage(NamedTuple):
    registers: int
    spilled: int  # bytes of each thread's stack
    shared: int
    in_flight: int  # groups of asynchronous copies that the loop leaves running while it computes

    @classmethod
    def of(cls, kernel):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", listing).groups())
        waits = map(int, re.findall(r"cp\.async\.wait_group\s+(\d+)", kernel.asm["ptx"]))
        return cls(registers, spilled, kernel.metadata.shared, max(waits, default=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", type=int, choices=CARDS, default=[80, 89, 90])
    parser.add_argument("--dtypes", nargs="+", choices=["bfloat16", "float16", "float32"], default=["bfloat16"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options, too_large = parser.parse_args(), 0
    print("card  dtype     model               kernel            registers  spilled  shared  in flight")
    for card, dtype, name in ((c, d, m) for c in options.cards for d in options.dtypes for m in options.models):
        with compiling(card) as variants:
            for tokens in (1, 63, 200, 4096):
                launch_layer(MODELS[name], getattr(torch, dtype), [range(tokens), range(1)])
            launch_sampler(MODELS[name].vocabulary, getattr(torch, dtype), 1, edited=True)
        for kernel in variants.values():
            use = Usage.of(kernel)
            too_large += use.shared > CARDS[card].shared_memory
            figures = f"{use.registers:9} {use.spilled:8} {use.shared:7} {use.in_flight:10}"
            print(f"sm_{card} {dtype:9} {name:19} {kernel.name:17} {figures}", flush=True)
    sys.exit(f"{too_large} kernels need more shared memory than their card has" if too_large else 0)


if __name__ == "__main__":
    main()
