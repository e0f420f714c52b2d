"""Every backend honours each field of the decoder's description, layer by layer, and any stored format."""

from dataclasses import dataclass, fields, replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import DynamicInferenceEngine, SamplingParams
from engine.models import weights
from engine.models.architecture import Attention, CacheLayout, DenseMlp, Layer, LengthScaling, QkNorm, Rope
from engine.models.linear import Linear, read_linear
from tests.checkpoints import assert_matches, load_reference, random_prompts, save_tiny

SCORED = SamplingParams(top_k=1, num_tokens_to_generate=3, termination_id=-1, return_log_probs=True)
FREQUENCIES = tuple(0.5**index for index in range(5))
SECOND_LAYERS = {
    "window": lambda attention: replace(attention, window=5),
    "rope": lambda attention: replace(attention, rope=None),
    "frequencies": lambda attention: replace(attention, rope=replace(attention.rope, frequencies=FREQUENCIES)),
    "scale": lambda attention: replace(attention, rope=replace(attention.rope, scale=1.5)),
    "qk_norm": lambda attention: replace(attention, qk_norm=QkNorm.NONE),
    "score_scale": lambda attention: replace(attention, scale=0.6),
    "soft_cap": lambda attention: replace(attention, soft_cap=0.7),
    "sinks": lambda attention: replace(attention, sinks=True),
    "length_scaling": lambda attention: replace(attention, length_scaling=LengthScaling(0.5, 3)),
}


def run(folder, backend):
    with DynamicInferenceEngine.from_pretrained(
        folder, backend=backend, dtype="float32", device="cpu", num_threads=1
    ) as engine:
        return engine.generate(random_prompts(20), SCORED)


def describe_second_layer(monkeypatch, change):
    def describe(*arguments, read=weights.describe):
        shape = read(*arguments)
        return replace(shape, layers=(shape.layers[0], change(shape.layers[1]), *shape.layers[2:]))

    monkeypatch.setattr(weights, "describe", describe)


@pytest.fixture
def folder(tmp_path):
    save_tiny(tmp_path, "qwen3", head_dim=16, num_hidden_layers=3)
    sinks = {"model.layers.1.self_attn.sinks": torch.tensor([3.0, -1, 90, 1])}
    save_file(load_file(tmp_path / "model.safetensors") | sinks, tmp_path / "model.safetensors")
    return tmp_path


def test_the_cases_below_cover_every_field():
    named = {field.name for kind in (Layer, Attention, Rope, DenseMlp) for field in fields(kind)}
    assert named == {*SECOND_LAYERS, "attention", "mlp", "size"} - {"score_scale"}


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


def test_the_cpp_decoder_refuses_a_field_that_it_lacks(folder, monkeypatch):
    def with_alibi(layer):
        vars(layer.attention)["alibi"] = True
        return layer

    describe_second_layer(monkeypatch, with_alibi)
    with pytest.raises(TypeError, match="alibi"):
        run(folder, "cpu")


@pytest.mark.parametrize(
    ("windows", "groups", "layers_per_block"),
    [
        ([0] * 30, (0,), 30),
        ([128, 0] * 12, (0, 128), 12),
        (([512] * 5 + [0]) * 4 + [512] * 2, (0, *[512] * 6), 4),  # Gemma 3 1B
        ([0] * 5 + [9] * 4, (0, 0, 0, 0, 0, 9, 9, 9, 9), 1),
    ],
)
def test_layers_share_a_block_only_with_those_of_their_window(windows, groups, layers_per_block):
    layout = CacheLayout.of(windows)
    assert (layout.windows, layout.layers_per_block) == (groups, layers_per_block)
    assert [layout.windows[group] for group in layout.groups] == windows
    assert len(set(zip(layout.groups, layout.slots, strict=True))) == len(windows)
    assert max(layout.slots) < layers_per_block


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
