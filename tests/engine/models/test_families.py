"""Tiny random checkpoints of each family and feature, against transformers in float32."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from engine import DynamicInferenceEngine, ModelLoadError, SamplingParams
from tests.checkpoints import TINY, assert_matches, disturb, load_reference, random_prompts, save_tiny
from tests.families import CHECKPOINTS, GEMMA3, MINISTRAL3, SHORT, long_rope, rope

SCORED = SamplingParams(top_k=1, num_tokens_to_generate=24, termination_id=-1, return_log_probs=True)
PROMPTS = random_prompts(1, 17, 90)


def load(model, backend="cpu", **options):
    return DynamicInferenceEngine.from_pretrained(model, backend=backend, **options)


def answers(results):
    return [(result.generated_tokens, result.generated_log_probs, result.prompt_log_probs) for result in results]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_tokens_and_log_probs_equal_transformers_alone_and_in_a_batch(name, tmp_path):
    family, options = CHECKPOINTS[name]
    folder = save_tiny(tmp_path, family, **options)
    assert ("shard_size" in options) == (tmp_path / "model.safetensors.index.json").exists()
    reference = load_reference(folder)
    with load(folder, "torch", max_step_tokens=64) as engine:
        assert_matches(engine.generate(PROMPTS, SCORED), reference)
    with load(folder, max_step_tokens=64, num_threads=3) as engine:
        assert_matches(together := engine.generate(PROMPTS, SCORED), reference)
    # In memory, experts are stacked in one tensor.
    with load(reference, num_threads=1, speculation="off") as engine:
        assert answers(engine.generate([prompt], SCORED)[0] for prompt in PROMPTS) == answers(together)


def test_past_the_original_length_long_rope_takes_the_long_frequencies(tmp_path):
    folder = save_tiny(tmp_path, "phi3", **long_rope(6, 64, partial_rotary_factor=0.75))
    reference = load_reference(folder)
    for max_seq_len, prompt in [(None, PROMPTS[1]), (200, PROMPTS[2])]:
        with load(folder, max_seq_len=max_seq_len) as engine:
            assert_matches(engine.generate([prompt], SCORED), reference)


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("gemma3", GEMMA3 | {"model_type": "gemma3_text"}),
        ("mistral3", MINISTRAL3 | {"model_type": "ministral3"}),
        ("mistral3", {"model_type": "mistral", "sliding_window": None}),
        ("llava", {"model_type": "llama"}),
    ],
)
def test_a_multimodal_checkpoint_serves_its_text_model(kind, text, is_tied, tmp_path):
    torch.manual_seed(0)
    text, vision = TINY | text | {"initializer_range": 0.15}, VISION | {"image_size": 28, "patch_size": 14}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, tie_word_embeddings=is_tied)
    config.mm_tokens_per_image = 4
    reference = disturb(AutoModelForImageTextToText.from_config(config)).eval()
    reference.save_pretrained(tmp_path)
    for model in (tmp_path, reference):
        with load(model) as engine:
            assert_matches(engine.generate(PROMPTS[1:], SCORED), reference)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("gemma2", {"hidden_activation": "relu"}, "the activation 'relu'"),
        ("gemma2", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3_text", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
        ("granite", {"attention_multiplier": -1.0}, "attention_multiplier"),
        ("olmo2", {"partial_rotary_factor": 0.5}, "partial RoPE"),
        ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}, "the model type 'olmoe'"),
    ],
)
def test_a_setting_that_our_decoder_lacks_is_named(family, options, cause, tmp_path):
    with pytest.raises(ValueError, match=f"our own decoder, which lacks .*{cause}"):
        load(save_tiny(tmp_path, family, head_dim=16, **options))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("mistral", {"num_key_value_heads": 0}, "num_key_value_heads"),
        ("mistral", {"sliding_window": -1}, "sliding_window"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok .* at most 4"),
        ("gemma2", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ("granite-moe", {"logits_scaling": None}, "logits_scaling"),
        ("olmo2", rope("yarn", factor=0.0, **SHORT), "factor"),
        ("olmo2", rope("default", rope_theta=None), "rope_theta"),
    ],
)
def test_a_number_that_no_model_can_have_is_named(name, change, cause, tmp_path):
    family, options = CHECKPOINTS[name]
    path = Path(save_tiny(tmp_path, family, **options), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ModelLoadError, match=f"^{cause}"):
        load(tmp_path)


def test_float64_weights_and_a_window_past_32_bits_are_served(tmp_path):
    folder = save_tiny(tmp_path, "phi3", dtype=torch.float64, sliding_window=10**10)
    with load(folder) as engine:
        assert_matches(engine.generate(PROMPTS, SCORED), load_reference(folder))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_windowed_layers_free_the_blocks_behind_them(backend, tmp_path):
    folder, (prompt,) = save_tiny(tmp_path, "gemma3_text", **GEMMA3), random_prompts(600)
    reference, limits = load_reference(folder), {"max_batch_size": 2, "max_step_tokens": 32}
    with load(folder, backend, **limits) as engine:
        block_bytes = engine.stats().kv_block_bytes
    # Each of the three layers would need 20 blocks.
    with load(folder, backend, kv_cache_bytes=32 * block_bytes, **limits) as engine:
        assert_matches(scored := engine.generate([prompt], SCORED), reference)
        engine.add_request("again", prompt, SamplingParams(top_k=1, num_tokens_to_generate=24, termination_id=-1))
        engine.step_modern()
        assert engine.stats().prefix_hit_tokens == 576 and engine.stats().used_kv_blocks == 19 + 2 * 2
        for _ in range(22):
            engine.step_modern()
        assert engine.get_request("again").generated_tokens == scored[0].generated_tokens[:23]
