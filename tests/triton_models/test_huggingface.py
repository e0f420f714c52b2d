"""`HuggingFaceLLMDeploy`, against transformers."""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine import SamplingParams
from tests.checkpoints import SMOLLM, load_reference, reference_greedy
from tests.serving import examples, request_tensors
from tests.triton_models.support import PROMPT, run, texts
from triton_models import HuggingFaceLLMDeploy


def deploy(*arguments, **options):
    return contextlib.closing(HuggingFaceLLMDeploy(*arguments, num_threads=1, **options))


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture(scope="module")
def reference(tiny_model):
    return load_reference(tiny_model)


@pytest.fixture(scope="module")
def deployable(reference, tokenizer):
    with deploy(model=reference, tokenizer=tokenizer, torch_dtype=torch.float32, device_map={"": "cpu"}) as loaded:
        yield loaded


def greedy_text(model, tokenizer, count=6, **options):
    return tokenizer.decode(reference_greedy(model, tokenizer.encode(PROMPT), count, **options))


def test_a_model_in_memory_is_served(deployable, reference, tokenizer):
    (reply,) = deployable.triton_infer_fn([request_tensors([PROMPT], max_length=6)])
    assert texts(reply["sentences"]) == [greedy_text(reference, tokenizer)]


def test_the_manuals_example_runs(tiny_model, capsys):
    example, *_ = examples("migrating.md", "python")
    names = {}
    exec(example.replace(SMOLLM, tiny_model), names)
    assert capsys.readouterr().out.startswith("[") and names["model"].engine.failure is not None


def test_rope_scaling_reaches_a_models_own_code(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = Path(shutil.copytree(tiny_model, tmp_path / "own"))
    (folder / "own.py").write_text("from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n")
    settings = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(settings))
    options = {"trust_remote_code": True, "rope_scaling": {"rope_type": "linear", "factor": 8.0, "rope_theta": 50.0}}
    ids = list(range(5, 45))
    logits = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **options)(torch.tensor([ids])).logits[0, -1]
    assert not torch.allclose(logits, load_reference(tiny_model)(torch.tensor([ids])).logits[0, -1], atol=1e-3)
    with deploy(str(folder), torch_dtype=torch.float32, **options) as deployable:
        (result,) = deployable.engine.generate([ids], SamplingParams(num_tokens_to_generate=1, return_logits=True))
    assert torch.allclose(torch.as_tensor(result.generated_logits[0]), logits, atol=1e-4)


def test_an_adapter_and_a_tokenizer_come_from_their_own_paths(tiny_model, reference, tokenizer, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = get_peft_model(load_reference(tiny_model), config)
    adapted.save_pretrained(tmp_path / "adapter")
    reference.save_pretrained(tmp_path / "weights")
    expected = greedy_text(adapted.merge_and_unload(), tokenizer)
    assert expected != greedy_text(reference, tokenizer)
    with deploy(str(tmp_path / "weights"), str(tmp_path / "adapter"), tiny_model) as loaded:
        assert loaded.generate(text_inputs=[PROMPT], max_new_tokens=6) == [expected]


def test_other_arguments_go_to_transformers(tiny_model, reference, tokenizer, caplog):
    with deploy(
        tiny_model, rms_norm_eps=1.0, tokenizer_padding_side="right", device_map="balanced", request_timeout=5
    ) as loaded:
        assert loaded.generate(text_inputs=PROMPT, max_new_tokens=6) != [greedy_text(reference, tokenizer)]
        assert loaded.request_timeout == 5
    assert "tokenizer_padding_side have no effect" in caplog.text
    assert "device_map='balanced' has no effect" in caplog.text


def test_a_folder_takes_a_revision_as_in_transformers(tiny_model, caplog):
    with deploy(tiny_model, revision="main"):
        assert "revision has no effect" in caplog.text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model": None}, "hf_model_id_path or model"),
        ({"task": "summarization"}, "task must be"),
        ({"tp_plan": "auto"}, "tp_plan.*tensor_parallel_size"),
        ({"device_map": "disk"}, "device_map.*tensor_parallel_size"),
        ({"device_map": {"a": 0, "b": 1}}, "device_map.*tensor_parallel_size"),
        ({"torch_dtype": torch.int8}, "dtype must be"),
        ({"revision": "main"}, "revision cannot apply"),
    ],
)
def test_an_argument_that_cannot_apply_is_named(reference, options, expected):
    with pytest.raises(ValueError, match=expected):
        HuggingFaceLLMDeploy(**{"model": reference, **options})


def test_generate_takes_the_options_of_transformers(deployable, reference, tokenizer):
    def generate(**options):
        return deployable.generate(text_inputs=[PROMPT], **options)

    assert generate() == [greedy_text(reference, tokenizer, 20)]
    assert generate(max_length=7, echo=True, num_beams=1) == [PROMPT + greedy_text(reference, tokenizer, 3)]
    third = reference_greedy(reference, tokenizer.encode(PROMPT), 3)[-1]
    assert generate(eos_token_id=third) == [greedy_text(reference, tokenizer, 2)]
    assert len(set(generate(do_sample=True, num_return_sequences=3))) == 3
    with pytest.raises(ValueError, match="does not support num_beams"):
        generate(num_beams=2)
    with pytest.raises(ValueError, match=r"^max_new_tokens must"):
        generate(max_new_tokens=-1)
    with pytest.raises(ValueError, match="prompt must not be empty"):
        deployable.generate(text_inputs=[PROMPT, ""])


def test_generate_returns_logits_and_scores_as_transformers_does(deployable, reference, tokenizer):
    options = {"max_new_tokens": 3, "repetition_penalty": 1.5, "do_sample": False}
    options |= {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}
    ours = deployable.generate(text_inputs=[PROMPT], **options)
    theirs = reference.generate(**tokenizer([PROMPT], return_tensors="pt"), **options)
    assert (ours["input_lengths"], ours["sequences"][0].tolist()) == ([4], theirs.sequences[0].tolist())
    for name in ("logits", "scores"):
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-3, rtol=0)


def test_ray_infer_fn_and_the_chat_template(deployable):
    chat = [{"role": "user", "content": "Hi"}]
    prompt = deployable.apply_chat_template(json.dumps(chat))
    assert prompt.endswith("Hi<|im_end|>\n<|im_start|>assistant\n")
    result = run(deployable.engine, prompt, return_log_probs=True, top_n_logprobs=2)
    inputs = {"max_tokens": 6, "apply_chat_template": True, "compute_logprob": True, "n_top_logprobs": 2}
    assert deployable.ray_infer_fn({"prompts": [chat], "output_logits": False, **inputs}) == {
        "sentences": [result.generated_text],
        "log_probs": [result.generated_log_probs],
        "top_logprobs": [json.dumps(result.generated_top_n_logprobs)],
    }
    logits = deployable.ray_infer_fn({"prompts": [prompt], "max_tokens": 6, "output_logits": True})["logits"]
    assert [step.argmax().item() for step in logits] == result.generated_tokens
    with pytest.raises(ValueError, match="does not support beams"):
        deployable.ray_infer_fn({"prompts": [PROMPT], "beams": 2})
    with pytest.raises(RuntimeError, match="tensor_parallel_size"):
        deployable.generate_other_ranks()
