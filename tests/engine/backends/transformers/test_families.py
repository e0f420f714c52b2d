"""Families outside our decoder, against transformers in float32."""

import pytest
import torch

from engine import DynamicInferenceEngine, ModelLoadError, SamplingParams
from engine.backends.transformers import tuning
from tests.checkpoints import (
    TINY,
    assert_matches,
    load_reference,
    random_prompts,
    reference_greedy,
    reference_log_probs,
    save_tiny,
)

SCORED = SamplingParams(top_k=1, num_tokens_to_generate=6, termination_id=-1, return_log_probs=True)
PACKED, PADDED, ALONE = "packed batches", "padded batches", "one sequence at a time"

WINDOW = {"sliding_window": 20, "head_dim": 16}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
DELTA_NET = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "head_dim": 16}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA3 = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"], "initializer_range": 0.15}
CHECKPOINTS = {
    "gpt2": (PACKED, "gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt-neox": (PACKED, "gpt_neox", {"shard_size": "100KB"}),
    "gpt-j": (PACKED, "gptj", {"rotary_dim": 8}),
    "falcon": (PACKED, "falcon", {}),
    "gemma2": (PACKED, "gemma2", {**WINDOW, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0}),
    "gemma3-with-vision": (PACKED, "gemma3", {"text_config": TINY | GEMMA3, "vision_config": VISION}),
    "phi": (PACKED, "phi", {}),
    "mixtral": (PACKED, "mixtral", WINDOW | EXPERTS),
    "gpt-oss": (PACKED, "gpt_oss", WINDOW | EXPERTS),
    "deepseek": (PACKED, "deepseek_v3", {**LATENT, "num_key_value_heads": 4}),
    "llama-with-gelu": (PACKED, "llama", {"hidden_act": "gelu"}),
    "bloom": (PADDED, "bloom", {}),
    "gpt-neo": (PADDED, "gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 20}),
    "mamba": (PADDED, "mamba", {}),
    "qwen3.5": (PADDED, "qwen3_5_text", {**DELTA_NET, "layer_types": ["linear_attention", "full_attention"]}),
    "llama4": (ALONE, "llama4_text", {**EXPERTS, "intermediate_size_mlp": 32, "attention_chunk_size": 20}),
    "rwkv": (ALONE, "rwkv", {}),
    "gpt1": (f"{ALONE} with no cache", "openai-gpt", {}),
}


def load(folder, **options):
    """Our own decoder runs some of these families too."""
    return DynamicInferenceEngine.from_pretrained(folder, backend="transformers", num_threads=1, **options)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_family_equals_transformers_alone_and_in_a_ragged_batch(name, tmp_path):
    batching, family, options = CHECKPOINTS[name]
    folder = save_tiny(tmp_path, family, **options)
    prompts = random_prompts(1, 17, 29, 70)
    with load(folder, max_step_tokens=32, max_batch_size=4) as engine:
        assert f"{batching})" in engine.description
        results = engine.generate(prompts, SCORED) + engine.generate(prompts[2:3], SCORED)
        (unscored,) = engine.generate(prompts[3:], SamplingParams(top_k=1, num_tokens_to_generate=6, termination_id=-1))
    assert_matches(results, load_reference(folder))
    assert unscored.generated_tokens == results[3].generated_tokens


def test_distilgpt2_equals_transformers_alone_in_a_ragged_batch_and_streamed():
    name = "distilbert/distilgpt2"
    prompts = ["Hello", "The capital of France is", "In a hole in the ground there lived a small and friendly animal"]
    with DynamicInferenceEngine.from_pretrained(name, num_threads=1) as engine:
        assert f"{PACKED}), because our own decoder lacks the model type 'gpt2'" in engine.description
        results = engine.generate(prompts, SCORED) + engine.generate(prompts[1:2], SCORED)
        assert "".join(output.text for output in engine.stream(prompts[1], SCORED)) == results[1].generated_text
    reference = load_reference(name)
    assert_matches(results, reference)
    assert results[1].generated_tokens == reference_greedy(reference, results[1].prompt_tokens, 6)


@pytest.mark.parametrize(
    ("family", "batching", "options"), [("mixtral", PACKED, EXPERTS), ("gpt2", PACKED, {}), ("mamba", PADDED, {})]
)
def test_rounding_in_bfloat16_is_not_taken_for_a_wrong_answer(family, batching, options, tmp_path):
    folder = save_tiny(tmp_path, family, **options)
    with load(folder, dtype="bfloat16") as engine:
        assert f"bfloat16, {batching}" in engine.description
        assert engine.generate([[5, 6]], SCORED)[0].generated_length == 6


@pytest.mark.parametrize("name", ["gpt2", "phi", "gemma2"])
def test_bfloat16_is_as_close_to_float32_as_it_is_in_transformers(name, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tuning, "MIN_PREPACKED_WEIGHTS", 0)
    caplog.set_level("DEBUG", tuning.__name__)
    _, family, options = CHECKPOINTS[name]
    folder = save_tiny(tmp_path, family, dtype=torch.bfloat16, **options)
    params = SamplingParams(top_k=1, num_tokens_to_generate=24, termination_id=-1, return_log_probs=True)
    with load(folder, device="cpu", dtype="bfloat16") as engine:
        assert PACKED in engine.description
        results = engine.generate(random_prompts(2, 17, 29, 70), params)
    assert "Keeping the model's own layers" not in caplog.text

    def log_probs(dtype):
        reference, found = load_reference(folder, dtype), []
        for result in results:
            rows = reference_log_probs(reference, result.prompt_tokens + result.generated_tokens[:-1])
            found.append(rows[range(len(result.prompt_tokens) - 1, len(rows)), result.generated_tokens])
        return torch.cat(found)

    ours, truth = torch.tensor([result.generated_log_probs for result in results]).ravel(), log_probs(torch.float32)
    assert (ours - truth).abs().mean() < 1.5 * (log_probs(torch.bfloat16) - truth).abs().mean()


@pytest.mark.parametrize(("family", "is_undone"), [("gpt2", False), ("phi", False), ("mamba", True)])
def test_faster_layers_are_kept_only_if_the_model_works_with_them(family, is_undone, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tuning, "MIN_PREPACKED_WEIGHTS", 0)
    caplog.set_level("DEBUG", tuning.__name__)
    folder = save_tiny(tmp_path, family)
    with load(folder, device="cpu") as engine:
        assert_matches(engine.generate(random_prompts(2, 9), SCORED), load_reference(folder))
    assert ("Keeping the model's own layers" in caplog.text) == is_undone


def test_long_rope_does_not_depend_on_the_other_requests(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 5000.0, "original_max_position_embeddings": 40, **factors}
    folder = save_tiny(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=40)
    reference, (short, long) = load_reference(folder), random_prompts(9, 60)
    with load(folder) as engine:
        assert engine.max_seq_len == 40
        assert_matches(engine.generate([short], SCORED), reference)
    with load(folder, max_seq_len=99, max_step_tokens=16, max_batch_size=2) as engine:
        (alone,), together = engine.generate([short], SCORED), engine.generate([long, short], SCORED)
    assert_matches(together[:1], reference)
    assert together[1].generated_log_probs == pytest.approx(alone.generated_log_probs, abs=1e-4)


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    with pytest.raises(ModelLoadError, match=r"not a causal language model.*logits differ"):
        DynamicInferenceEngine.from_pretrained(save_tiny(tmp_path, "bert"))
