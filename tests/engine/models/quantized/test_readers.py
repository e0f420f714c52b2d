import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engine import ModelLoadError
from engine.models.linear import read_linear
from engine.models.quantized import UnsupportedSchemeError, stored_tensors
from engine.models.quantized.floats import read_mxfp4_experts
from engine.models.quantized.scheme import unpack

SAMPLES = safe_open(Path(__file__).with_name("samples.safetensors"), "pt")
SETTINGS = {name: json.loads(text) for name, text in sorted(SAMPLES.metadata().items())}
GROUP = SETTINGS["compressed-w4a16"]["config_groups"]["group_0"]


def in_memory(tensors):
    return SimpleNamespace(names=frozenset(tensors), read=tensors.__getitem__)


def open_sample(name, settings=None, **changes):
    """A change gets the stored tensor, if any, and returns None to remove it."""
    tensors = {key: SAMPLES.get_tensor(key) for key in SAMPLES.keys() if key.startswith(f"{name}.")}  # noqa: SIM118
    tensors |= {f"{name}.{part}": change(tensors.get(f"{name}.{part}")) for part, change in changes.items()}
    config = SimpleNamespace(quantization_config=SETTINGS[name] | (settings or {}))
    kept = in_memory({key: tensor for key, tensor in tensors.items() if tensor is not None})
    return stored_tensors(
        SimpleNamespace(name=name, model_config=config, text_config=config, tensors=kept, reader=None)
    )


def read(name, settings=None, **changes):
    return read_linear(open_sample(name, settings, **changes), name, *SAMPLES.get_tensor(f"{name}.expected").shape)


def assert_as_its_maker(name, linear):
    expected = SAMPLES.get_tensor(f"{name}.expected")
    assert torch.equal(linear.widened().weight.to(expected.dtype), expected)


def with_weights(**settings):
    return {"config_groups": {"group_0": GROUP | {"weights": GROUP["weights"] | settings}}}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_matrix_widens_to_the_bits_that_its_makers_library_gives(name):
    assert_as_its_maker(name, read(name))


def test_mxfp4_experts_widen_as_in_transformers():
    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 5, 2, 16), dtype=torch.uint8)
    scales, biases = torch.randint(110, 135, (3, 5, 2), dtype=torch.uint8), torch.randn(3, 5)
    experts = read_mxfp4_experts(in_memory({"w_blocks": blocks, "w_scales": scales}), "w", biases, 64)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert torch.equal(torch.stack([expert.widened().weight.T for expert in experts]), expected)


@pytest.mark.parametrize("shape", [(10, 1), (10,)])
def test_fbgemm_has_a_scale_for_each_output(shape):
    name = "compressed-fp8-channel"
    settings = dict.fromkeys(SETTINGS[name]) | {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    assert_as_its_maker(name, read(name, settings, weight_scale=lambda scales: scales.view(shape)))


def test_the_shapes_choose_among_the_configured_layouts():
    names = [name for name in SETTINGS if name.startswith("compressed") and "zeros" not in name]
    groups = {name: SETTINGS[name]["config_groups"]["group_0"] for name in names}
    for name in ("compressed-w4a16", "compressed-w3a16", "compressed-w8a8", "compressed-nvfp4"):
        assert_as_its_maker(name, read(name, {"format": "mixed-precision", "config_groups": groups}))
    overrides = {"bits": 4, "group_size": 128, "dynamic": {"+:mlp": {"bits": 8, "group_size": 16}, "-:head": {}}}
    assert_as_its_maker("gptq-8-bits", read("gptq-8-bits", overrides))


@pytest.mark.parametrize("name", ["awq", "gptq-v2"])
def test_what_other_quantizers_record_about_their_run_changes_nothing(name):
    auto_round = {"data_type": "int", "act_bits": 16, "act_dynamic": True, "to_quant_block_names": "model.layers"}
    assert_as_its_maker(name, read(name, auto_round | {"pack_impl": "cpu"}))


def test_earlier_compressed_tensors_scatter_groups_with_an_index():
    groups = torch.arange(64, dtype=torch.int32) % 2
    ours, plain = read("compressed-w4a16", weight_g_idx=lambda _: groups), read("compressed-w4a16")
    assert torch.equal(ours.widened().weight, plain.weight * plain.scales[:, groups])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(1, 8), st.binary(min_size=1, max_size=24))
def test_unpacking_reads_a_stream_of_bits(bits, data):
    count, stream = len(data) * 8 // bits, int.from_bytes(data, "little")
    numbers = unpack(torch.tensor([list(data)], dtype=torch.uint8), bits)[0, :count]
    assert numbers.tolist() == [stream >> index * bits & 2**bits - 1 for index in range(count)]


@pytest.mark.parametrize(
    ("name", "settings", "wider"),
    [
        ("awq", {}, ()),
        ("fp8-block", {}, ("activations",)),
        ("compressed-w8a8", {}, ("activations",)),
        ("compressed-w4a16", {"kv_cache_scheme": {"num_bits": 8}}, ("KV cache",)),
    ],
)
def test_a_scheme_says_what_we_keep_wider_than_it_would(name, settings, wider):
    assert open_sample(name, settings).wider == wider


@pytest.mark.parametrize(
    ("name", "settings", "lacking"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "the quantization 'bitsandbytes'"),
        ("awq", {"version": "GEMV"}, "AWQ with version='gemv'"),
        ("awq", {"zero_point": False}, "zero_point=False"),
        ("awq", {"backend": "llm-awq"}, "backend='llm-awq'"),
        ("awq", {"bits": 8}, "bits=8"),
        ("gptq-v2", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("gptq-v2", {"is_marlin_format": True}, "the GPTQ setting is_marlin_format"),
        ("gptq-v2", {"rotation": "hadamard"}, "the GPTQ setting rotation"),
        ("gptq-v2", {"pack_dtype": "int16"}, "pack_dtype='int16'"),
        ("gptq-v2", {"data_type": "mx_fp"}, "data_type='mx_fp'"),
        ("gptq-v2", {"act_bits": 8}, "act_bits=8"),
        ("gptq-v2", {"dynamic": {"mlp": {"bits": 5}}}, "bits=5"),
        ("fp8-block", {"expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        ("fp8-block", {"weight_scale_semantics": "inverse"}, "the FP8 setting weight_scale_semantics"),
        ("compressed-w4a16", {"transform_config": {"config_groups": {"R1": {}}}}, "setting transform_config"),
        ("compressed-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("compressed-w4a16", {"config_groups": {"a": GROUP | {"format": "dense"}}}, "format='dense'"),
        ("compressed-w4a16", with_weights(type="codebook"), "type='codebook'"),
        ("compressed-w4a16", with_weights(dynamic=True), "setting dynamic"),
    ],
)
def test_a_scheme_that_we_do_not_implement_is_named(name, settings, lacking):
    with pytest.raises(UnsupportedSchemeError, match=lacking):
        open_sample(name, settings)


@pytest.mark.parametrize(
    ("name", "settings", "changes", "message"),
    [
        ("awq", {"group_size": 0}, {}, "gives 0 as the size of a group"),
        ("awq", {"group_size": 16}, {}, r"scales of shape \(32, 2\).* fits none of the layouts"),
        ("awq", {}, {"qzeros": lambda _: None}, "lacks the tensor awq.qzeros"),
        ("awq", {}, {"qweight": lambda words: words.T}, "awq.qweight has shape"),
        ("awq", {}, {"scales": lambda scales: scales / 0}, "a scale that is not finite"),
        ("gptq-v2", {"bits": 8}, {}, "4 words for each output"),
        ("gptq-v2", {"dynamic": ["mlp"]}, {}, "the quantization_config of gptq-v2"),
        ("gptq-act-order", {}, {"g_idx": lambda _: None}, "lacks the tensor .*g_idx"),
        ("compressed-w4a16", with_weights(actorder="group"), {}, "lacks the tensor .*weight_g_idx"),
        ("gptq-act-order", {}, {"g_idx": lambda groups: groups + 1}, "names a group that has no scale"),
        ("fp8-block", {}, {"weight_scale_inv": lambda _: None}, "with no quantized matrix"),
        ("fp8-block", {}, {"weight": lambda weight: weight.float()}, "stored as torch.float32"),
        ("compressed-w4a16-zeros", {}, {"weight_zero_point": lambda _: None}, "lacks the tensor .*weight_zero_point"),
        ("compressed-nvfp4", {}, {"weight_global_scale": lambda _: None}, "lacks the tensor .*weight_global_scale"),
    ],
)
def test_tensors_that_do_not_fit_their_scheme_are_named(name, settings, changes, message):
    with pytest.raises(ModelLoadError, match=message):
        read(name, settings, **changes)
