"""Compiles, with no GPU, what the decoder and the sampler launch, specialized as Triton would at run time."""

import importlib
import pkgutil
import re

import pytest
import torch
import triton

from engine.backends.cuda import kernels
from engine.models.architecture import DenseMlp
from tests.engine.backends.cuda.compilation import CARDS, MODELS, Usage, compiling, launch_layer, launch_sampler
from tests.engine.backends.cuda.support import INTERPRETED

pytestmark = [
    pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing"),
    pytest.mark.timeout(600),  # with an empty cache, on a busy machine
]


def launched_kernels():
    """Those that some launcher gives a grid."""
    modules = [importlib.import_module(f"{kernels.__name__}.{m.name}") for m in pkgutil.iter_modules(kernels.__path__)]
    jitted = {name for m in modules for name, each in vars(m).items() if isinstance(each, triton.JITFunction)}
    return {name for m in modules for name in re.findall(r"(\w+)\[", m.__loader__.get_source(m.__name__))} & jitted


def assert_fits_and_is_pipelined(variants, card):
    for kernel in variants.values():
        use = Usage.of(kernel)
        assert use.shared <= CARDS[card].shared_memory, kernel.name
        assert use.spilled <= 64, kernel.name
        if kernel.name.startswith(("_attend", "_multiply")):
            assert use.in_flight >= 2, f"{kernel.name} waits for each load"
        if kernel.name in ("_multiply", "_widen_matrix"):
            assert ".ftz" not in kernel.asm["ptx"], "the smallest narrow floats pass through subnormal numbers"
        if kernel.name.startswith("_attend"):  # two passes or more of the block table, the keys and the values
            assert len(re.findall(r"local_alloc : \(\) -> !ttg.memdesc<[23]x", kernel.asm["ttgir"])) == 3


@pytest.mark.parametrize("card", [80, 90], ids="sm_{}".format)
def test_every_kernel_compiles_once_for_steps_of_similar_size(card):
    def launch(spans, rows):
        for name in ("gpt-oss-20b", "olmo2-7b"):
            launch_layer(MODELS[name], torch.bfloat16, spans)
        launch_sampler(MODELS["gpt-oss-20b"].vocabulary, torch.bfloat16, rows, edited=rows < 16)

    with compiling(card) as variants:
        launch([range(5), range(1)], 1)
        first = set(variants)
        for spans, rows in (([range(1)], 3), ([range(16)], 16), ([range(1)] * 16, 17)):
            launch(spans, rows)
        assert set(variants) == first, "a request would wait for the compiler"
        launch_layer(
            MODELS["gpt-oss-20b"]._replace(weights="gptq reordered", mlp=DenseMlp(64)), torch.bfloat16, [range(300)]
        )
    assert {kernel.name for kernel in variants.values()} == launched_kernels()
    assert_fits_and_is_pipelined(variants, card)


@pytest.mark.parametrize(
    ("card", "name", "dtype"),
    [(89, "gemma2-9b", torch.float16), (90, "gemma3-1b", torch.bfloat16), (89, "qwen3-30b-fp8", torch.bfloat16)],
    ids=str,
)
def test_wide_heads_and_large_tiles_fit(card, name, dtype):
    with compiling(card) as variants:
        launch_layer(MODELS[name], dtype, [range(4000), range(1)])
    assert_fits_and_is_pipelined(variants, card)
    products = [kernel.asm["ptx"] for kernel in variants.values() if kernel.name == "_multiply"]
    assert any("cvt.rn.f16x2.e4m3x2" in ptx for ptx in products) == ("fp8" in name)
