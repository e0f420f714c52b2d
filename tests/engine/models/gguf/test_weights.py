"""Each architecture and each type gives the model that the file was written from."""

import gguf
import numpy as np
import pytest
import torch

from deploy.export import export
from engine import DynamicInferenceEngine, SamplingParams
from engine.models.checkpoint import Checkpoint
from engine.models.gguf.blocks import GROUPED_TYPES
from engine.models.linear import GroupedLinear, read_linear
from tests.checkpoints import assert_matches, load_reference, random_prompts, reference_log_probs, save_adapter
from tests.engine.models.gguf.support import MODELS, Type, as_gguf, save_source, write

SCORED = SamplingParams(top_k=1, num_tokens_to_generate=4, termination_id=-1, return_log_probs=True)


def check(path, reference, backend="cpu", **options):
    with DynamicInferenceEngine.from_pretrained(
        path, backend=backend, dtype="float32", num_threads=1, **options
    ) as engine:
        assert_matches(engine.generate(random_prompts(3, 30), SCORED), reference)


@pytest.mark.parametrize("name", MODELS)
def test_an_architecture_gives_its_source_model(name, tmp_path):
    source = save_source(tmp_path / "source", name)
    path = write(tmp_path / "model.gguf", *as_gguf(source, MODELS[name][0]))
    check(path, reference := load_reference(source))
    exported = load_reference(export(path, tmp_path / "exported", progress=False))
    tokens = torch.tensor(random_prompts(30))
    torch.testing.assert_close(exported(tokens).logits, reference(tokens).logits, atol=1e-4, rtol=0)
    assert type(exported) is type(reference)


def test_longrope_takes_its_long_factors_past_the_original_length(tmp_path):
    source = save_source(tmp_path / "source", "phi3", original_max_position_embeddings=16)
    path = write(tmp_path / "model.gguf", *as_gguf(source, "phi3"))
    with DynamicInferenceEngine.from_pretrained(path, max_seq_len=64, num_threads=1) as engine:
        assert_matches(engine.generate(random_prompts(30), SCORED), load_reference(source))


@pytest.mark.parametrize(
    "kind", [Type.F16, Type.BF16, Type.IQ2_XS, Type.TQ2_0, *sorted(GROUPED_TYPES)], ids=lambda t: t.name
)
def test_a_type_has_the_weights_that_the_gguf_package_gives(tiny_ids_model, tmp_path, kind):
    """Random bytes reach every bit of a block. Those that are not finite numbers are drawn again."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    candidates = np.random.default_rng(0).integers(256, size=(4 * 32 * 512 // weights, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        blocks = candidates[np.isfinite(gguf.dequantize(candidates, kind)).all(1)]
    stored = blocks[: 32 * 512 // weights].reshape(32, -1)
    expected = torch.from_numpy(gguf.dequantize(stored, kind))
    metadata, tensors = as_gguf(tiny_ids_model)
    changed = dict.fromkeys(["blk.0.attn_v.weight", "blk.0.attn_k.weight"], (stored, kind))
    ours = Checkpoint(write(tmp_path / "model.gguf", metadata, tensors | changed)).tensors
    in_halves = expected.view(2, 8, 2, 512).transpose(1, 2).reshape(32, 512)
    for name, weight in (("v_proj", expected), ("k_proj", in_halves)):
        linear = read_linear(ours, module := f"model.layers.0.self_attn.{name}", 32, 512)
        assert isinstance(linear, GroupedLinear) == (kind in GROUPED_TYPES)
        assert torch.equal(linear.widened().weight.float(), weight)
        assert torch.equal(ours.read(f"{module}.weight").float(), weight)
    assert (f"{kind.name} weights widened" in getattr(ours, "scheme", "")) == (kind in (Type.IQ2_XS, Type.TQ2_0))


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("llama", Type.Q4_0, {}),
        ("llama", Type.Q5_1, {"tensor_parallel_size": 2, "backend": "auto"}),
        ("gemma3", Type.Q8_0, {"backend": "torch"}),
        ("qwen3moe", Type.Q4_1, {}),
        ("gpt-oss", Type.MXFP4, {}),
        ("gpt-oss", Type.MXFP4, {"backend": "transformers"}),
    ],
)
def test_a_quantized_model_runs_as_its_dequantized_weights_do(name, kind, options, tmp_path):
    metadata, tensors = as_gguf(save_source(tmp_path / "source", name), MODELS[name][0])
    path = write(tmp_path / "model.gguf", metadata, tensors, kind)
    widened = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}
    plain = write(tmp_path / "plain.gguf", metadata, {name: torch.tensor(each) for name, each in widened.items()})
    check(path, load_reference(export(plain, tmp_path / "exported", progress=False)), **options)


@pytest.mark.parametrize(("kind", "ending"), [(Type.F16, "1 thread)"), (Type.Q4_0, "GGUF weights kept as stored")])
def test_a_quantized_model_stays_small_and_says_so(kind, ending, tmp_path):
    path = write(tmp_path / "model.gguf", *as_gguf(save_source(tmp_path / "source", "llama")), kind)
    reference = load_reference(export(path, tmp_path / "exported", progress=False))
    with DynamicInferenceEngine.from_pretrained(path, num_threads=1) as engine:
        assert engine.description.endswith(ending)
        (result,) = engine.generate(prompts := random_prompts(30), SCORED)
    expected = reference_log_probs(reference, prompts[0][:-1])[range(29), prompts[0][1:]]
    torch.testing.assert_close(torch.tensor(result.prompt_log_probs), expected, atol=0.1, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_is_merged_into_a_quantized_model(tmp_path):
    path = write(tmp_path / "model.gguf", *as_gguf(save_source(tmp_path / "source", "other-factors")), Type.Q8_0)
    base = export(path, tmp_path / "base", progress=False)
    adapted = save_adapter(base, tmp_path / "adapter", vocab_size=517, trainable_token_indices=[515, 516])
    check(path, adapted, adapter=tmp_path / "adapter")
