import json
import shutil

import pytest

from engine import DynamicInferenceEngine, ModelLoadError, SamplingParams


@pytest.fixture
def folder(tiny_ids_model, tmp_path):
    return shutil.copytree(tiny_ids_model, tmp_path / "a model")


def refusal(model, error=ModelLoadError, **options):
    with pytest.raises(error) as caught:
        DynamicInferenceEngine.from_pretrained(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model type 'gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ({"partial_rotary_factor": 0.5}, "partial RoPE"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 96}, "config.json implies"),
    ],
)
def test_a_configuration_that_we_would_misread_is_refused(folder, change, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert message in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors"])
def test_a_truncated_file_is_named(folder, name):
    path = folder / name
    path.write_bytes(path.read_bytes()[:-40])
    assert name in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    assert name in refusal(folder)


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
