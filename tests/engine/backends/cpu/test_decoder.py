import dataclasses
import random
import sys

import numpy as np
import pytest

from engine import DynamicInferenceEngine, ModelLoadError, SamplingParams, StaticInferenceEngine
from tests.checkpoints import load_reference, reference_log_probs, save_tiny
from tests.families import CHECKPOINTS

SCORED = SamplingParams(top_k=1, num_tokens_to_generate=20, termination_id=-1, return_log_probs=True, top_n_logprobs=3)
PRECISIONS = [
    {"dtype": "float32"},
    {"dtype": "bfloat16"},
    {"dtype": "float16"},
    {"dtype": "bfloat16", "quantization": "int8"},
    {"dtype": "bfloat16", "quantization": "w8a8"},
    {"dtype": "float32", "quantization": "int4"},
]
each_precision = pytest.mark.parametrize("precision", PRECISIONS, ids=lambda options: "-".join(options.values()))


@pytest.fixture(scope="module")
def odd_model(tmp_path_factory):
    """No size is a multiple of a vector, and it has biases, QK norm and one sliding layer."""
    sizes = {"hidden_size": 135, "intermediate_size": 77, "head_dim": 38, "num_attention_heads": 6}
    window = {"use_sliding_window": True, "sliding_window": 45, "max_window_layers": 1}
    return save_tiny(tmp_path_factory.mktemp("odd"), "qwen3", attention_bias=True, **sizes, **window)


def prompts_of(*lengths):
    generator = random.Random(0)
    return [[generator.randrange(3, 515) for _ in range(length)] for length in lengths]


def error_bound(precision):
    bounds = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2, "int8": 8e-2, "w8a8": 0.15, "int4": 0.6}
    return bounds[[*precision.values()][-1]]


def answer(result):
    return result.generated_tokens, result.generated_log_probs, result.generated_top_n_ids, result.prompt_log_probs


@each_precision
def test_each_path_agrees_with_the_torch_backend(odd_model, instruction_set, precision):
    prompts = prompts_of(1, 2, 31, 32, 33, 150, 250)
    with DynamicInferenceEngine.from_pretrained(odd_model, backend="cpu", max_step_tokens=70, **precision) as engine:
        assert instruction_set in engine.description
        results = engine.generate(prompts, SCORED)
    with DynamicInferenceEngine.from_pretrained(odd_model, backend="torch", dtype="float32") as engine:
        texts = [result.prompt_tokens + result.generated_tokens for result in results]
        expected = engine.generate(texts, dataclasses.replace(SCORED, num_tokens_to_generate=0))
    errors = np.abs(
        np.concatenate([result.prompt_log_probs + result.generated_log_probs for result in results])
        - np.concatenate([result.prompt_log_probs for result in expected])
    )
    assert errors.mean() < error_bound(precision) and errors.max() < 10 * error_bound(precision)


@each_precision
def test_answers_never_depend_on_load(odd_model, instruction_set, precision):
    (shared,) = prompts_of(70)
    prompts = [*prompts_of(1, 5, 33, 64, 100), [*shared, 7], [*shared, 8, 9]]
    params = [
        dataclasses.replace(
            SCORED, num_tokens_to_generate=45, top_k=i % 3, top_p=0.9, seed=i, skip_prompt_log_probs=i > 3
        )
        for i in range(len(prompts))
    ]

    def load(kind=DynamicInferenceEngine, **options):
        return kind.from_pretrained(odd_model, backend="cpu", **precision, **options)

    with load(num_threads=1, prefix_cache_bytes=0) as engine:
        alone = [engine.generate([prompt], each)[0] for prompt, each in zip(prompts, params, strict=True)]
        block_bytes = engine.stats().kv_block_bytes
        assert engine.stats().prefix_hit_tokens == 0
        # A decode and a prefill of the same position give the same bits.
        [scored] = engine.generate([prompts[4] + alone[4].generated_tokens], SCORED)
        assert scored.prompt_log_probs[-45:] == alone[4].generated_log_probs
    expected = list(map(answer, alone))

    with load(num_threads=3) as engine:
        assert list(map(answer, engine.generate(prompts, params))) == expected
        assert list(map(answer, engine.generate(prompts, params))) == expected
        assert engine.stats().prefix_hit_tokens > 0
    with load(num_threads=2, max_batch_size=5, max_step_tokens=13, kv_cache_bytes=14 * block_bytes) as engine:
        assert list(map(answer, engine.generate(prompts, params))) == expected
        assert engine.stats().preemptions > 0
    with load(StaticInferenceEngine, max_batch_size=3) as engine:
        assert list(map(answer, engine.generate(prompts, params))) == expected


@pytest.fixture(scope="module", params=["gpt-oss-odd", "qwen2-moe-odd", "gemma2-odd"])
def other_family(request, tmp_path_factory):
    family, options = CHECKPOINTS[request.param]
    folder = save_tiny(tmp_path_factory.mktemp(family), family, **options)
    (prompt,) = prompts_of(70)
    return folder, prompt, reference_log_probs(load_reference(folder), prompt)[range(69), prompt[1:]]


@each_precision
def test_experts_and_soft_caps_are_right_and_do_not_depend_on_load(other_family, instruction_set, precision):
    model, prompt, expected = other_family
    params = dataclasses.replace(SCORED, num_tokens_to_generate=4)
    with DynamicInferenceEngine.from_pretrained(model, backend="cpu", num_threads=3, **precision) as engine:
        crowded, *_ = engine.generate([prompt, *prompts_of(3, 60)], params)
    alone = {"num_threads": 1, "max_batch_size": 1, "max_step_tokens": 1}
    with DynamicInferenceEngine.from_pretrained(model, backend="cpu", **alone, **precision) as engine:
        assert answer(*engine.generate([prompt], params)) == answer(crowded)
    # The median, as rounding sends a few tokens to other experts.
    assert np.median(np.abs(crowded.prompt_log_probs - expected.numpy())) < error_bound(precision)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_long_context_gives_the_same_bits_however_its_attention_is_split(tmp_path, instruction_set, dtype):
    window = {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 1}
    model, (prompt,) = save_tiny(tmp_path, "qwen3", max_position_embeddings=800, **window), prompts_of(760)
    answers = []
    for options in ({"num_threads": 1}, {"num_threads": 3, "max_step_tokens": 7, "max_batch_size": 1}):
        with DynamicInferenceEngine.from_pretrained(model, backend="cpu", dtype=dtype, **options) as engine:
            answers.append(answer(engine.generate([prompt], SCORED)[0]))
    assert answers[0] == answers[1]
    expected = reference_log_probs(load_reference(model), prompt)[range(len(prompt) - 1), prompt[1:]]
    np.testing.assert_allclose(answers[0][-1], expected, atol=1e-4 if dtype == "float32" else 0.2)


@each_precision
def test_a_block_that_held_nans_does_not_harm_its_next_user(tmp_path, instruction_set, precision):
    model = load_reference(save_tiny(tmp_path, tie_word_embeddings=False))
    model.get_input_embeddings().weight.data[4] = np.nan
    model.save_pretrained(tmp_path)
    with DynamicInferenceEngine.from_pretrained(tmp_path, backend="cpu", **precision) as engine:
        params = dataclasses.replace(SCORED, logit_bias={4: -100})
        clean, poisoned, after = (engine.generate([prompt], params)[0] for prompt in ([5, 6, 7], [4] * 30, [5, 6, 7]))
    assert poisoned.error and not clean.error
    assert answer(after) == answer(clean)


def test_a_missing_extension_falls_back_loudly(tiny_ids_model, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "engine.backends.cpu.backend", None)
    with DynamicInferenceEngine.from_pretrained(tiny_ids_model, device="cpu") as engine:
        assert engine.stats().backend == "torch"
        assert "extension is missing" in engine.description
        assert engine.generate([[5]], SCORED)[0].generated_length == 20
    assert "FALLING BACK" in caplog.text
    with pytest.raises(ModelLoadError, match="extension is missing"):
        DynamicInferenceEngine.from_pretrained(tiny_ids_model, backend="cpu")
