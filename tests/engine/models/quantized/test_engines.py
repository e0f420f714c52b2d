"""Whole checkpoints with random levels, against transformers on the same weights as plain floats."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import DynamicInferenceEngine, ModelLoadError, SamplingParams
from engine.models.linear import FLOAT4
from tests.checkpoints import load_reference, random_prompts, reference_log_probs, save_adapter, save_tiny
from tests.families import GPT_OSS, experts, rope

PARAMS = SamplingParams(num_tokens_to_generate=8, top_k=1, return_log_probs=True, termination_id=-1)
PROMPTS = random_prompts(40, 3, 17)
SIZES = {"hidden_size": 128, "intermediate_size": 160, "initializer_range": 0.06}


def words(nibbles):
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).to(torch.uint8).contiguous().view(torch.int32)


def four_bits(outputs, inputs, groups):
    levels, zeros = torch.randint(16, (outputs, inputs)), torch.randint(6, 10, (outputs, inputs // 32))
    scales = (0.01 + 0.01 * torch.rand(zeros.shape)).half()
    return levels, zeros, scales, (levels - zeros[:, groups]) * scales[:, groups].float()


def awq(name, outputs, inputs):
    levels, zeros, scales, weight = four_bits(outputs, inputs, torch.arange(inputs) // 32)
    order = torch.arange(outputs).view(-1, 4, 2).transpose(1, 2).flatten()
    return {"qweight": words(levels[order].T), "qzeros": words(zeros[order].T), "scales": scales.T}, weight


def gptq(name, outputs, inputs):
    """Matrices with the same input have the same order, which differs from expert to expert."""
    seed = sum(name.rpartition(".")[0].encode()) + inputs
    groups = torch.randperm(inputs, generator=torch.Generator().manual_seed(seed), dtype=torch.int32) // 32
    levels, zeros, scales, weight = four_bits(outputs, inputs, groups)
    return {"qweight": words(levels).T, "qzeros": words(zeros.T - 1), "scales": scales.T, "g_idx": groups}, weight


def fp8(name, outputs, inputs):
    levels = (60 * torch.randn(outputs, inputs)).to(torch.float8_e4m3fn)
    scales = 0.0005 + 0.001 * torch.rand(-(-outputs // 48), -(-inputs // 64))
    weight = levels.float() * scales.kron(torch.ones(48, 64))[:outputs, :inputs]
    return {"weight": levels, "weight_scale_inv": scales}, weight


def compressed(name, outputs, inputs):
    """Attention has 8 bits, with the embedding and the head. The MLP has 4, but for one matrix that is ignored."""
    if name == "model.layers.1.mlp.up_proj":
        return {"weight": (weight := (0.06 * torch.randn(outputs, inputs)).half())}, weight.float()
    if "mlp" in name:
        levels, _, scales, _ = four_bits(outputs, inputs, [0])
        weight = (levels - 8) * scales.float().repeat_interleave(32, 1)
        return {"weight_packed": words(levels), "weight_scale": scales}, weight
    levels, scales = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8), 0.001 * torch.rand(outputs, 1)
    return {"weight": levels, "weight_scale": scales}, levels * scales


def mxfp4(count, inputs, outputs):
    codes = torch.randint(16, (count, outputs, inputs // 32, 32), dtype=torch.uint8)
    exponents = torch.randint(120, 123, codes.shape[:3], dtype=torch.uint8)
    weight = torch.tensor(FLOAT4)[codes.int()] * 2.0 ** (exponents[..., None].int() - 127)
    return {"blocks": codes[..., ::2] | codes[..., 1::2] << 4, "scales": exponents}, weight.flatten(2).transpose(1, 2)


GROUPS = {
    "attention": {"format": "int-quantized", "weights": {"strategy": "channel"}, "input_activations": {"num_bits": 8}},
    "mlp": {"format": "pack-quantized", "weights": {"num_bits": 4, "strategy": "group", "group_size": 32}},
}
SETTINGS = {
    awq: {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True},
    gptq: {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False},
    fp8: {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [48, 64]},
    compressed: {"quant_method": "compressed-tensors", "config_groups": GROUPS, "kv_cache_scheme": {"num_bits": 8}},
    mxfp4: {"quant_method": "mxfp4"},
}
CASES = {
    "awq": (awq, "qwen2", {}, "AWQ weights kept as stored"),
    "gptq-experts": (gptq, "mixtral", experts(4, 2), "GPTQ weights kept as stored"),
    "fp8-fused": (fp8, "phi3", {}, "FP8 weights kept as stored, without quantizing the activations"),
    "compressed": (compressed, "llama", {}, "partly widened, without quantizing the activations and KV cache"),
    "mxfp4": (mxfp4, "gpt_oss", GPT_OSS | rope("default"), "MXFP4 weights kept as stored"),
}


def save_quantized(folder, write, family, options):
    """Returns the folders of the quantized checkpoint and of its dequantized twin."""
    plain = Path(save_tiny(folder / "plain", family, **SIZES | options))
    quantized = shutil.copytree(plain, folder / "quantized")
    floats, stored = load_file(plain / "model.safetensors"), {}
    matrices = ("_proj", "w1", "w2", "w3", *(("embed_tokens", "lm_head") if write is compressed else ()))
    for name, tensor in floats.items():
        module, parts = name.removesuffix(".weight"), None
        if write is mxfp4 and tensor.ndim == 3:
            parts, floats[name] = mxfp4(*tensor.shape)
        elif write is not mxfp4 and module.endswith(matrices):
            parts, floats[name] = write(module, *tensor.shape)
        dot = "_" if write is mxfp4 else "."
        stored |= {module + dot + part: value for part, value in parts.items()} if parts else {name: tensor}
        floats[name] = floats[name] if parts else tensor.copy_(tensor.half())
    for tensors, path in ((floats, plain), (stored, quantized)):
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path / "model.safetensors")
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": SETTINGS[write]}
    (quantized / "config.json").write_text(json.dumps(config))
    return quantized, plain


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {name: save_quantized(tmp_path_factory.mktemp(name), *case[:3]) for name, case in CASES.items()}


def log_probs(results):
    return [result.prompt_log_probs + result.generated_log_probs for result in results]


def run(model, **options):
    with DynamicInferenceEngine.from_pretrained(model, **options) as engine:
        return engine.description, engine.generate(PROMPTS, PARAMS)


def assert_close(results, reference, tolerance):
    for result, ours in zip(results, log_probs(results), strict=True):
        ids = result.prompt_tokens + result.generated_tokens
        truth = reference_log_probs(reference, ids[:-1])[range(len(ours)), ids[1:]]
        torch.testing.assert_close(torch.tensor(ours), truth, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_gives_the_log_probs_of_its_dequantized_twin(saved, name):
    quantized, reference = saved[name][0], load_reference(saved[name][1])
    for backend in ("cpu", "torch"):
        description, results = run(quantized, backend=backend, dtype="float32")
        assert "weights widened" in description
        assert_close(results, reference, 3e-4)
    description, results = run(quantized, dtype="float16")
    assert description.endswith(CASES[name][3])
    assert_close(results, reference, 0.01)  # the KV cache is rounded


@pytest.mark.parametrize("name", ["gptq-experts", "fp8-fused", "mxfp4"])
def test_kept_levels_give_the_same_bits_alone_on_one_thread_and_with_drafts(saved, name):
    _, together = run(saved[name][0], dtype="bfloat16", speculation="off")
    _, alone = run(saved[name][0], dtype="bfloat16", speculation="self", max_batch_size=1, num_threads=1)
    assert log_probs(alone) == log_probs(together)


def test_quantization_starts_from_the_dequantized_weights(saved):
    (description, ours), (_, twins) = (run(folder, quantization="int8") for folder in saved["awq"])
    assert description.endswith("AWQ weights requantized") and log_probs(ours) == log_probs(twins)


def test_an_adapter_is_merged_into_the_dequantized_weights(saved, tmp_path):
    adapted = save_adapter(saved["awq"][1], tmp_path, target_modules=["q_proj", "down_proj"])
    description, results = run(saved["awq"][0], adapter=str(tmp_path), dtype="float16")
    assert description.endswith("AWQ weights partly widened")
    assert_close(results, adapted, 0.01)


def test_tensor_parallel_ranks_may_cut_through_groups(saved):
    quantized, plain = saved["gptq-experts"]
    description, results = run(quantized, tensor_parallel_size=2)
    assert description.endswith("GPTQ weights widened")
    assert_close(results, load_reference(plain), 3e-4)


def test_packed_weights_without_their_settings_are_refused(saved, tmp_path):
    quantized, plain = saved["awq"]
    shutil.copy(quantized / "model.safetensors", tmp_path)
    shutil.copy(plain / "config.json", tmp_path)
    with pytest.raises(ModelLoadError, match=r"AWQ or GPTQ weights, but its config\.json has no quantization_config"):
        run(tmp_path)


def with_settings(quantized, folder, **settings):
    path = shutil.copytree(quantized, folder / "changed") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": None} | settings))
    return path.parent


def test_early_compressed_tensors_have_their_settings_under_another_name(saved, tmp_path):
    quantized = saved["compressed"][0]
    early = with_settings(quantized, tmp_path, compression_config=SETTINGS[compressed])
    assert log_probs(run(early)[1]) == log_probs(run(quantized)[1])


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
def test_levels_are_never_taken_for_weights(saved, backend, tmp_path):
    with pytest.raises(ModelLoadError, match=r"proj\.weight is (quantized|stored as torch.float8)"):
        run(with_settings(saved["fp8-fused"][0], tmp_path), backend=backend)
