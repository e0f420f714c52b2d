"""Adapters, models in memory, other tokenizers, pickled weights and a model's own code."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from deploy.export import ExportError, export
from engine import DynamicInferenceEngine, ModelLoadError, SamplingParams
from engine.config import EngineConfig
from engine.execution.loading import load_preparer
from engine.models.checkpoint import Checkpoint
from engine.models.tensor_files import FileTensors
from tests.checkpoints import assert_matches, load_reference, random_prompts, save_adapter, save_tiny

SCORED = SamplingParams(top_k=1, num_tokens_to_generate=4, termination_id=-1, return_log_probs=True)


def backend_that_matches(reference, model, **options):
    with DynamicInferenceEngine.from_pretrained(model, device="cpu", num_threads=1, **options) as engine:
        engine.sleep(2)  # so the weights are loaded twice
        engine.wake_up()
        assert_matches(engine.generate(random_prompts(3, 20), SCORED), reference)
        return engine.stats().backend


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("family", "settings", "backend"),
    [
        ("llama", {"target_modules": "all-linear"}, "cpu"),
        ("llama", {"use_rslora": True, "layers_to_transform": [1]}, "cpu"),
        ("llama", {"use_dora": True}, "transformers"),
        ("llama", {"alpha_pattern": {"q_proj": 40}}, "transformers"),
        ("llama", {"target_modules": ["q_proj", "lm_head"]}, "cpu"),
        ("llama", {"modules_to_save": ["lm_head"]}, "cpu"),
        ("llama", {"modules_to_save": ["embed_tokens", "norm"]}, "cpu"),
        ("llama", {"target_modules": ["embed_tokens"]}, "cpu"),
        ("llama", {"trainable_token_indices": {"embed_tokens": [3, 9], "lm_head": [5]}}, "cpu"),
        ("gemma3_text", {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["q_norm"]}, "cpu"),
        ("phi3", {"target_modules": "all-linear"}, "cpu"),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}, "transformers"),
        ("qwen2", {"bias": "all"}, "cpu"),
        ("gpt2", {"fan_in_fan_out": True}, "transformers"),
    ],
)
def test_an_adapter_is_merged(family, settings, backend, tmp_path):
    base = save_tiny(tmp_path / "base", family, tie_word_embeddings=True)
    adapted = save_adapter(base, tmp_path / "adapter", **settings)
    assert backend_that_matches(adapted, base, adapter=tmp_path / "adapter") == backend


ADDED, DORA = [515, 516, 517], {"use_dora": True}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("family", "is_tied", "settings", "backend"),
    [
        ("llama", True, {}, "cpu"),
        ("llama", False, {"modules_to_save": ["embed_tokens", "lm_head"]}, "cpu"),
        ("llama", True, {"modules_to_save": ["embed_tokens"]}, "cpu"),
        ("llama", True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, "cpu"),
        ("llama", True, {"target_modules": ["embed_tokens"]}, "cpu"),
        ("llama", True, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, "cpu"),
        ("llama", False, {"target_modules": ["embed_tokens", "lm_head"]}, "cpu"),
        ("llama", False, {"trainable_token_indices": ADDED}, "cpu"),
        ("llama", True, {"trainable_token_indices": ADDED, "save_embedding_layers": False}, "cpu"),
        ("llama", True, {"trainable_token_indices": ADDED, "save_embedding_layers": False, **DORA}, "transformers"),
        ("llama", False, {"modules_to_save": ["embed_tokens", "lm_head"], **DORA}, "transformers"),
        ("gpt2", True, {"fan_in_fan_out": True}, "transformers"),
    ],
)
def test_an_adapter_can_add_tokens(family, is_tied, settings, backend, tmp_path):
    base = save_tiny(tmp_path / "base", family, tie_word_embeddings=is_tied)
    adapted = save_adapter(base, tmp_path / "adapter", vocab_size=518, **{"save_embedding_layers": True} | settings)
    prompt = [5, *ADDED, 9]
    with DynamicInferenceEngine.from_pretrained(tmp_path / "adapter", num_threads=1) as engine:
        assert engine.stats().backend == backend
        assert_matches(results := engine.generate([prompt], SCORED), adapted)
    assert_matches(results, load_reference(export(tmp_path / "adapter", tmp_path / "merged", progress=False)))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("backend", ["cpu", "transformers"])
def test_added_tokens_without_rows_in_the_head_are_refused(tiny_ids_model, tmp_path, backend):
    save_adapter(tiny_ids_model, tmp_path, vocab_size=518, trainable_token_indices=ADDED)
    with pytest.raises(ModelLoadError, match=r"adds the token 515, but has no row for it in .*head"):
        DynamicInferenceEngine.from_pretrained(tmp_path, backend=backend)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_is_merged_in_the_engines_dtype(tmp_path):
    base = save_tiny(tmp_path / "base", dtype=torch.bfloat16)
    adapted = save_adapter(base, tmp_path / "adapter", target_modules="all-linear", modules_to_save=["embed_tokens"])
    for backend in ("cpu", "torch", "transformers"):
        assert backend_that_matches(adapted, tmp_path / "adapter", dtype="float32", backend=backend) == backend
    with DynamicInferenceEngine.from_pretrained(tmp_path / "adapter") as engine:
        assert "bfloat16" in engine.description


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lora_alpha": "12"}, "lora_alpha .* must be above 0"),
        ({"peft_type": "PREFIX_TUNING"}, "only LoRA"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./gone"}, "base model of the adapter"),
    ],
)
def test_a_bad_adapter_setting_is_named(tiny_ids_model, tmp_path, change, message):
    save_adapter(tiny_ids_model, tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ModelLoadError, match=message):
        DynamicInferenceEngine.from_pretrained(tmp_path)


def test_an_adapter_can_be_the_model(tiny_ids_model, tmp_path):
    adapted = save_adapter(tiny_ids_model, tmp_path)
    assert backend_that_matches(adapted, tmp_path) == backend_that_matches(adapted, adapted) == "cpu"
    assert any("lora_A" in name for name in adapted.state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("change", "message"),
    [({"num_hidden_layers": 1}, "does not fit this model"), ({"hidden_size": 32}, "lora_B.weight has shape")],
)
def test_the_adapter_of_another_model_is_refused(tiny_ids_model, tmp_path, change, message):
    save_adapter(tiny_ids_model, tmp_path / "adapter")
    with pytest.raises(ModelLoadError, match=message):
        DynamicInferenceEngine.from_pretrained(save_tiny(tmp_path / "other", **change), adapter=tmp_path / "adapter")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(("family", "backend"), [("llama", "cpu"), ("gpt2", "transformers")])
def test_a_model_in_memory_is_served_and_left_as_it_was(family, backend, tmp_path):
    folder = save_tiny(tmp_path / "base", family)
    adapted, untouched = save_adapter(folder, tmp_path / "adapter"), load_reference(folder)
    model = load_reference(folder).train()
    shutil.rmtree(folder)
    assert backend_that_matches(untouched, model) == backend
    assert backend_that_matches(adapted, model, adapter=tmp_path / "adapter") == backend
    DynamicInferenceEngine.from_pretrained(model, dtype="bfloat16").close()
    with pytest.raises(ValueError, match="tensor_parallel_size needs a checkpoint on disk"):
        DynamicInferenceEngine.from_pretrained(model, tensor_parallel_size=2)
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    assert model.config._attn_implementation == untouched.config._attn_implementation
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), atol=0, rtol=0)


def test_an_adapter_is_not_exported_into_quantized_weights(tiny_ids_model, tmp_path):
    save_adapter(tiny_ids_model, tmp_path / "adapter")
    path = shutil.copytree(tiny_ids_model, tmp_path / "base") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(ExportError, match="adapter cannot be exported into the quantized weights"):
        export(path.parent, tmp_path / "out", adapter=tmp_path / "adapter")


def test_safetensors_of_any_type_and_shape_are_read_as_saved(tmp_path):
    values = torch.arange(6.0).view(2, 3)
    types = (torch.uint8, torch.bool, torch.float8_e4m3fn, torch.bfloat16, torch.int32, torch.float64, torch.complex64)
    saved = {str(dtype): values.to(dtype) for dtype in types} | {"scalar": torch.tensor(3.0), "empty": values[:0]}
    save_file(saved, tmp_path / "model.safetensors", {"format": "pt"})
    tensors = FileTensors(tmp_path / "model.safetensors")
    torch.testing.assert_close({name: tensors.read(name) for name in tensors.names}, saved, atol=0, rtol=0)


def tokenizer_of(model, **options):
    return load_preparer(Checkpoint(model, config := EngineConfig(**options)), config).tokenizer


def test_the_tokenizer_can_come_from_elsewhere(tiny_ids_model, tiny_model):
    given = transformers.AutoTokenizer.from_pretrained(tiny_model)
    for tokenizer in (given, tiny_model):
        loaded = tokenizer_of(tiny_ids_model, tokenizer=tokenizer)
        assert loaded.encode("Hello there") == given.encode("Hello there")
    with pytest.raises(ModelLoadError, match="has no tokenizer"):
        tokenizer_of(tiny_model, tokenizer=tiny_ids_model)


def test_a_chat_template_is_found_where_a_multimodal_model_keeps_it(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "Q: {{ messages[0].content }}"}))
    tokenizer = tokenizer_of(tmp_path)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Why?"}]) == tokenizer.encode("Q: Why?")


@pytest.mark.parametrize(("family", "backend"), [("llama", "cpu"), ("gpt2", "transformers")])
def test_pickled_weights_load(family, backend, tmp_path):
    reference = load_reference(save_tiny(tmp_path, family))
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert backend_that_matches(reference, tmp_path) == backend


@pytest.mark.parametrize("form", ["zip", "nested", "before torch 1.6"])
def test_pickled_tensors_are_read_as_saved(form, tmp_path, monkeypatch):
    values = torch.arange(24.0).view(4, 6)
    saved = {"part": values[1:3, 2:], "transposed": values.T, "half": values.bfloat16(), "scalar": torch.tensor(3)}
    nested = {"state": {"step": torch.ones(3)}} if form == "nested" else {}
    torch.save(nested | saved, path := tmp_path / "weights.bin", _use_new_zipfile_serialization="1.6" not in form)
    tensors = FileTensors(path)
    if form == "zip":  # which is unpickled only once
        monkeypatch.delattr(torch, "load")
    torch.testing.assert_close({name: tensors.read(name) for name in saved}, saved, atol=0, rtol=0)


def test_pickled_weights_run_no_code(tiny_ids_model, tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    shutil.copy(Path(tiny_ids_model, "config.json"), tmp_path)
    torch.save({"weight": Toucher()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelLoadError, match=r"pytorch_model\.bin"):
        DynamicInferenceEngine.from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


OWN_CODE = """
import pathlib
from transformers import LlamaForCausalLM

pathlib.Path({marker!r}).touch()

class SharpForCausalLM(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, past_key_values=None, use_cache=None, return_dict=None):
        output = super().forward(input_ids, attention_mask, past_key_values=past_key_values, use_cache=use_cache)
        output.logits = output.logits * 2
        return output
"""


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder, marker = Path(save_tiny(tmp_path / "sharp")), tmp_path / "ran"
    reference = load_reference(folder)
    reference.lm_head.weight.data *= 2
    (folder / "sharp.py").write_text(OWN_CODE.format(marker=str(marker)))
    own = {"architectures": ["SharpForCausalLM"], "auto_map": {"AutoModelForCausalLM": "sharp.SharpForCausalLM"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(ModelLoadError, match="trust_remote_code"):
        DynamicInferenceEngine.from_pretrained(folder)
    assert not marker.exists()
    assert backend_that_matches(reference, folder, trust_remote_code=True) == "transformers"
    assert marker.exists()
