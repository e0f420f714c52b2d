"""Every backend honours each field of the decoder's description, layer by layer, and any stored format."""

from dataclasses import dataclass, fields, replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from engine import DynamicInferenceEngine, SamplingParams
from engine.models import weights
from engine.models.architecture import Architecture, Attention, DenseMlp, Experts, Layer, Rope
from engine.models.linear import Linear, read_linear
from tests.checkpoints import assert_matches, load_reference, random_prompts, save_tiny

SCORED = SamplingParams(top_k=1, num_tokens_to_generate=3, termination_id=-1, return_log_probs=True)
FREQUENCIES = tuple(0.5**index for index in range(8))
SECOND_LAYERS = {
    "window": lambda attention: replace(attention, window=5),
    "rope": lambda attention: replace(attention, rope=None),
    "frequencies": lambda attention: replace(attention, rope=replace(attention.rope, frequencies=FREQUENCIES)),
    "scale": lambda attention: replace(attention, rope=replace(attention.rope, scale=1.5)),
    "qk_norm": lambda attention: replace(attention, qk_norm=False),
}


def run(folder, backend):
    with DynamicInferenceEngine.from_pretrained(folder, backend=backend, device="cpu", num_threads=1) as engine:
        return engine.generate(random_prompts(20), SCORED)


def describe_second_layer(monkeypatch, change):
    def from_config(config, read=Architecture.from_config):
        shape = read(config)
        return replace(shape, layers=(shape.layers[0], change(shape.layers[1]), *shape.layers[2:]))

    monkeypatch.setattr(Architecture, "from_config", from_config)


@pytest.fixture
def folder(tmp_path):
    save_tiny(tmp_path, "qwen3", head_dim=16, num_hidden_layers=3)
    return tmp_path


def test_the_cases_below_cover_every_field():
    named = {field.name for kind in (Layer, Attention, Rope, DenseMlp) for field in fields(kind)}
    assert named == {*SECOND_LAYERS, "attention", "mlp", "size"}


@pytest.mark.parametrize("name", SECOND_LAYERS)
def test_one_layer_can_attend_in_its_own_way(folder, monkeypatch, name):
    (plain,) = run(folder, "cpu")
    describe_second_layer(monkeypatch, lambda layer: replace(layer, attention=SECOND_LAYERS[name](layer.attention)))
    (native,), (python,) = run(folder, "cpu"), run(folder, "torch")
    assert native.prompt_log_probs != pytest.approx(plain.prompt_log_probs, abs=0.01)
    assert native.prompt_log_probs == pytest.approx(python.prompt_log_probs, abs=3e-4)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_one_layer_can_have_a_wider_mlp(folder, monkeypatch, backend):
    reference, tensors = load_reference(folder), load_file(folder / "model.safetensors")
    # Each neuron twice, at half its weight.
    for name, repeats, scale in [("gate", (2, 1), 1), ("up", (2, 1), 1), ("down", (1, 2), 0.5)]:
        key = f"model.layers.1.mlp.{name}_proj.weight"
        tensors[key] = tensors[key].repeat(repeats) * scale
    save_file(tensors, folder / "model.safetensors")
    describe_second_layer(monkeypatch, lambda layer: replace(layer, mlp=DenseMlp(2 * layer.mlp.size)))
    assert_matches(run(folder, backend), reference)


QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


@pytest.mark.parametrize(
    ("family", "options", "mlps"),
    [
        ("mixtral", {"num_local_experts": 4}, [Experts(104, 4, 2)] * 2),
        ("qwen3_moe", QWEN_EXPERTS | {"decoder_sparse_step": 2}, [DenseMlp(104), Experts(24, 4, 2)]),
        ("qwen3_moe", QWEN_EXPERTS | {"mlp_only_layers": [1]}, [Experts(24, 4, 2), DenseMlp(104)]),
    ],
)
def test_layers_of_experts_are_described_and_left_to_transformers(tmp_path, family, options, mlps):
    save_tiny(tmp_path, family, **options)
    reference = load_reference(tmp_path)
    assert [layer.mlp for layer in Architecture.from_config(AutoConfig.from_pretrained(tmp_path)).layers] == mlps
    assert [hasattr(layer.mlp, "experts") for layer in reference.model.layers] == [type(m) is Experts for m in mlps]
    for backend in ("cpu", "torch", "cuda"):
        with pytest.raises(ValueError, match=r"lacks mixture-of-experts layers \(layer \d picks 2 of 4 experts\)"):
            run(tmp_path, backend)
    assert_matches(run(tmp_path, "auto"), reference)


@pytest.mark.parametrize("window", [{}, {"use_sliding_window": True, "sliding_window": 5}])
def test_our_decoder_runs_such_a_family_if_every_layer_is_dense(tmp_path, window):
    save_tiny(tmp_path, "qwen3_moe", mlp_only_layers=[0, 1], **QWEN_EXPERTS, **window)
    assert_matches(run(tmp_path, "cpu"), load_reference(tmp_path))


def test_the_cpp_decoder_refuses_a_field_that_it_lacks(folder, monkeypatch):
    def with_soft_cap(layer):
        vars(layer.attention)["soft_cap"] = 30.0
        return layer

    describe_second_layer(monkeypatch, with_soft_cap)
    with pytest.raises(TypeError, match="soft_cap"):
        run(folder, "cpu")


@dataclass(frozen=True)
class Negated(Linear):
    format = "negated"

    def widened(self):
        return Linear(-self.weight, self.bias)

    def part(self, outputs, inputs):
        return Negated(**vars(super().part(outputs, inputs)))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_new_stored_format_needs_only_its_linear_class(folder, monkeypatch, backend):
    reference, tensors = load_reference(folder), load_file(folder / "model.safetensors")
    stored = {name: torch.neg(tensor) if tensor.dim() == 2 else tensor for name, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    monkeypatch.setattr(weights, "read_linear", lambda *arguments: Negated(**vars(read_linear(*arguments))))
    assert_matches(run(folder, backend), reference)
