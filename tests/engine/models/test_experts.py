"""Mixtures of experts, and Gemma's layers, under the options that our decoder brings."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import DynamicInferenceEngine, SamplingParams
from tests.checkpoints import assert_matches, load_reference, random_prompts, save_tiny
from tests.families import CHECKPOINTS

SCORED = SamplingParams(top_k=1, num_tokens_to_generate=40, termination_id=-1, return_log_probs=True)
PROMPTS = random_prompts(2, 33, 90)


def save(name, folder):
    family, options = CHECKPOINTS[name]
    return save_tiny(folder, family, **options)


def answers(results):
    return [(result.generated_tokens, result.generated_log_probs, result.prompt_log_probs) for result in results]


@pytest.mark.parametrize("name", ["gpt-oss-odd", "gemma3-odd"])
def test_drafts_change_no_bit_past_a_window(name, tmp_path):
    model, draft = save(name, tmp_path / "model"), save("mixtral-odd", tmp_path / "draft")
    with DynamicInferenceEngine.from_pretrained(model, backend="cpu", speculation="off") as engine:
        expected = answers(engine.generate(PROMPTS, SCORED))
    for options in ({"speculation": "self"}, {"draft_model": draft}):
        with DynamicInferenceEngine.from_pretrained(model, backend="cpu", **options) as engine:
            assert answers(engine.generate(PROMPTS, SCORED)) == expected
            assert "draft_model" in options or 0 < engine.stats().accepted_tokens < engine.stats().drafted_tokens


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_an_expert_that_no_token_picks_is_not_read(backend, tmp_path):
    tensors = load_file(path := f"{save('gpt-oss', tmp_path)}/model.safetensors")
    tensors["model.layers.0.mlp.router.bias"][3] = -1000
    save_file(tensors, path)
    reference = load_reference(tmp_path)
    for name in ("gate_up_proj", "down_proj"):
        tensors[f"model.layers.0.mlp.experts.{name}"][3] = torch.nan
    save_file(tensors, path := tmp_path / "poisoned")
    path.rename(tmp_path / "model.safetensors")
    with DynamicInferenceEngine.from_pretrained(tmp_path, backend=backend, device="cpu") as engine:
        assert_matches(engine.generate(PROMPTS, SCORED), reference)


@pytest.mark.parametrize("name", ["gpt-oss-odd", "qwen2-moe", "olmo3-odd"])
def test_slow_tensor_parallel_ranks_give_transformers_answers(name, tmp_path):
    """Between them: stacked and shared experts, sinks, fewer blocks behind a window, and norms across the ranks."""
    model = save(name, tmp_path)
    with DynamicInferenceEngine.from_pretrained(model, device="cpu", tensor_parallel_size=2, num_threads=1) as engine:
        assert_matches(engine.generate(PROMPTS[1:], SCORED), load_reference(model))
