"""Compiles, with no GPU, what the decoder and the sampler launch, specialized as Triton would at run time."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from engine.backends.cuda.kernels import attention, rope, rowwise, sampling
from engine.backends.cuda.layout import Layout, lay_out
from engine.backends.cuda.operations import CudaOperations, KernelSetup
from engine.backends.cuda.sampler import Sampler
from engine.backends.cuda.transfer import Mirror
from engine.backends.protocol import BLOCK_SIZE
from engine.backends.torch.device import Device
from engine.backends.trial import trial_batch, trial_rows
from engine.models.checkpoint import Checkpoint
from engine.models.decoder import Decoder
from engine.models.weights import DecoderWeights
from tests.checkpoints import save_tiny
from tests.engine.backends.cuda.support import INTERPRETED

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")

SHARED_MEMORY = 99 * 1024  # per program on sm_86 and sm_89; sm_80 has 163 KB and sm_90 227 KB
CPU = torch.device("cpu")
MODELS = {
    64: {"family": "llama", "num_attention_heads": 6},
    128: {"family": "qwen3", "num_attention_heads": 8},  # with norms on queries and keys
    256: {"family": "smollm3", "num_attention_heads": 2, "no_rope_layers": [1, 0]},
}


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled(request, monkeypatch):
    """Makes each launch compile its kernel instead, and collects the variants by kernel name."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    variants, run = defaultdict(set), triton.JITFunction.run

    def compile_only(self, *arguments, **options):
        kernel = run(self, *arguments, **options | {"warmup": True})
        assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_MEMORY
        variants[kernel.name].add(kernel.hash)

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return variants


def launched_kernels(*modules):
    """Each module's entry points: the kernels that none of its others calls."""
    kernels = [each for module in modules for each in vars(module).values() if isinstance(each, triton.JITFunction)]
    return {k.__name__ for k in kernels if not any(f" {k.__name__}(" in o.src for o in kernels if o is not k)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("head_size", MODELS)
def test_decoder_compiles_once_for_all_batches(compiled, tmp_path, head_size, dtype):
    folder = save_tiny(tmp_path, head_dim=head_size, hidden_size=96, **MODELS[head_size])
    weights = DecoderWeights(Checkpoint(folder))
    decoder, setup = Decoder(weights, CPU, dtype), KernelSetup(weights.architecture, CPU, dtype, 64)
    cache = list(torch.empty(4, 3, 2, BLOCK_SIZE, head_size, dtype=dtype))
    inputs, counts = Mirror(Device(CPU), 4096), []
    for spans in ([range(5), range(1)], [range(1)], [range(16)], [range(1)] * 16):
        batch = trial_batch(spans, [[0]] * len(spans), 10)
        layout = Layout(*inputs.upload(lay_out(batch, batch.tokens, setup.attention.tile_tokens)))
        decoder.forward(CudaOperations(setup, layout, cache, torch.zeros(16, dtype=torch.int32)))
        counts.append(sum(map(len, compiled.values())))
    assert set(compiled) == launched_kernels(attention, rope, rowwise)
    assert len(compiled["_attend"]) == 2
    assert len(set(counts)) == 1, "a request would wait for the compiler"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_sampler_compiles_once_with_edits_and_once_without(compiled, dtype):
    vocab_size, device = 128256, Device(CPU)
    sampler, inputs = Sampler(device, vocab_size, 16), Mirror(device, 4096)
    for count, edited in ((1, False), (3, False), (16, False), (1, True), (3, True)):
        rows = trial_rows(count, edited=edited)
        logits = torch.zeros(count, vocab_size, dtype=dtype)
        sampler.launch(rows, inputs.upload(sampler.arrays(rows)), logits.__getitem__)
    assert set(compiled) == launched_kernels(sampling)
    assert len(compiled["_sample"]) == 2
