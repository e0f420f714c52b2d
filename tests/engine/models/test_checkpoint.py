import json
import shutil

import pytest
from huggingface_hub import HfApi
from transformers import BloomConfig

from engine import DynamicInferenceEngine, ModelLoadError, SamplingParams
from engine.models import files
from engine.models.configuration import sequence_limit


@pytest.fixture
def folder(tiny_ids_model, tmp_path):
    return shutil.copytree(tiny_ids_model, tmp_path / "a model")


def changed(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    return folder


def refusal(model, error=ModelLoadError, **options):
    with pytest.raises(error) as caught:
        DynamicInferenceEngine.from_pretrained(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "abacus"}, "model type `abacus` but Transformers does not recognize"),
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "t5 is an encoder-decoder model"),
        ({"is_causal": False}, "bidirectional"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"num_hidden_layers": 3, "hidden_act": "gelu"}, "lacks the tensor model.layers.2"),
        ({"quantization_config": {"quant_method": "abacus"}}, "quantization 'abacus'"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 96}, "config.json implies"),
        ({"intermediate_size": 96, "hidden_act": "gelu"}, "config.json implies"),
    ],
)
def test_a_configuration_that_we_would_misread_is_refused(folder, change, message):
    assert message in refusal(changed(folder, change))


@pytest.mark.parametrize(
    ("change", "feature", "options"),
    [
        ({"hidden_act": "gelu"}, "activation 'gelu'", {"backend": "cpu"}),
        ({"partial_rotary_factor": 0.5}, "partial RoPE", {"quantization": "int8"}),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization", {"tensor_parallel_size": 2}),
    ],
)
def test_a_setting_that_needs_our_decoder_says_what_that_lacks(folder, change, feature, options):
    message = refusal(changed(folder, change), ValueError, **options)
    assert next(iter(options)) in message and feature in message


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("rank0.engine", "TensorRT-LLM"),
        ("consolidated.00.pth", "convert_llama_weights_to_hf"),
    ],
)
def test_a_foreign_format_is_told_how_to_convert(tmp_path, name, advice):
    (tmp_path / name).touch()
    assert advice in refusal(tmp_path)
    assert advice in refusal(tmp_path / name)


def test_a_mirror_that_cannot_list_a_commit_still_gives_every_file(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.delattr(HfApi, "list_repo_tree")
    folder = files.find_folder("distilbert/distilgpt2")
    assert tmp_path in folder.parents and {"config.json", "merges.txt"} <= {each.name for each in folder.iterdir()}


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors"])
def test_a_truncated_file_is_named(folder, name):
    path = folder / name
    path.write_bytes(path.read_bytes()[:-40])
    assert name in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    assert name in refusal(folder)


def test_a_model_that_states_no_length_gets_a_default_that_can_be_raised():
    assert [sequence_limit(BloomConfig(), wanted) for wanted in (None, 8193)] == [8192, 8193]


def test_a_missing_folder_is_not_looked_up_on_the_hub(tmp_path):
    assert "is not a folder" in refusal(tmp_path / "nothing")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_saved_by_a_windows_editor_loads(folder, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    with DynamicInferenceEngine.from_pretrained(folder) as engine:
        assert engine.generate([[5]], SamplingParams(top_k=1, num_tokens_to_generate=2))[0].generated_length == 2


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int4"},
        {"backend": "tpu"},
        {"device": "abacus"},
        {"trust_remote_code": "false"},
        {"adapter": 3},
        {"tokenizer": 3},
        {"device": "cuda:99"},
        {"max_batch_size": 0},
        {"max_seq_len": 4096},
        {"kv_cache_bytes": 10},
        {"kv_cache_bytes": 2**47},
        {"quantization": "int8", "backend": "torch"},
    ],
)
def test_a_bad_setting_is_named(tiny_ids_model, options):
    assert next(iter(options)) in refusal(tiny_ids_model, ValueError, **options)
