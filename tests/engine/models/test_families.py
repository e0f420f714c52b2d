"""A tiny random checkpoint of each family and feature, against transformers in float32."""

import pytest

from engine import DynamicInferenceEngine, SamplingParams
from tests.checkpoints import assert_matches, load_reference, random_prompts, reference_greedy, save_tiny


def rope(kind, **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **options}}


SHORT = {"original_max_position_embeddings": 64}
CHECKPOINTS = {
    "llama2-sharded": ("llama", {"num_key_value_heads": 4, "shard_size": "50KB"}),
    "llama3": ("llama", rope("llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "llama-tied-linear-rope": ("llama", {"tie_word_embeddings": True, **rope("linear", factor=4.0)}),
    "llama-biases-dynamic-rope": ("llama", {"attention_bias": True, "mlp_bias": True, **rope("dynamic", factor=2.0)}),
    "mistral-window": ("mistral", {"sliding_window": 20, "num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 128}),
    "ministral": (
        "ministral",
        {"sliding_window": 20, "head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen2-yarn": ("qwen2", rope("yarn", factor=32.0, **SHORT)),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 48}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_tokens_and_log_probs_equal_transformers(name, tmp_path):
    family, options = CHECKPOINTS[name]
    folder = save_tiny(tmp_path, family, **options)
    assert ("shard_size" in options) == (tmp_path / "model.safetensors.index.json").exists()
    reference, prompts = load_reference(folder), random_prompts(1, 17, 90)
    expected = [reference_greedy(reference, prompt, 24) for prompt in prompts]
    params = SamplingParams(top_k=1, num_tokens_to_generate=24, return_log_probs=True)
    for backend in ("cpu", "torch"):
        with DynamicInferenceEngine.from_pretrained(folder, backend=backend, max_step_tokens=64) as engine:
            results = engine.generate(prompts, params)
        assert [result.generated_tokens for result in results] == expected
        assert_matches(results, reference)
