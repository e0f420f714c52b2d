import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from engine import SamplingParams
from tests.checkpoints import load_reference
from tests.engine.support import assert_idle, greedy

PROMPT = list(range(3, 73))
ALL = {"return_logits": True, "return_scores": True, "return_prompt_logits": True}


@pytest.fixture(scope="module")
def logits_of(long_model):
    reference = load_reference(long_model)
    return torch.inference_mode()(lambda tokens: reference(torch.tensor([tokens])).logits[0].numpy())


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_logits_are_transformers_despite_chunks_prefix_hits_and_preemption(build, logits_of, backend):
    engine = build(backend=backend, max_step_tokens=24, kv_cache_bytes=7 * 32 * 512)
    engine.generate([PROMPT], greedy(1))
    prompts = [PROMPT, PROMPT[::-1], PROMPT[:1]]
    results = engine.generate(prompts, greedy(40, return_log_probs=True, **ALL))
    assert engine.stats().preemptions
    for prompt, result in zip(prompts, results, strict=True):
        expected = logits_of(prompt + result.generated_tokens)
        np.testing.assert_allclose(result.prompt_logits, expected[: len(prompt)], atol=1e-3)
        np.testing.assert_allclose(result.generated_logits, expected[len(prompt) - 1 : -1], atol=1e-3)
        assert np.array_equal(result.generated_scores, result.generated_logits)
        assert len(result.prompt_log_probs) == len(prompt) - 1
    assert_idle(engine)


@pytest.mark.parametrize("scored", [False, True])
def test_prompt_logits_need_no_new_tokens(dynamic, logits_of, scored):
    (result,) = dynamic.generate([PROMPT], greedy(0, return_log_probs=scored, **ALL))
    np.testing.assert_allclose(result.prompt_logits, logits_of(PROMPT), atol=1e-3)
    assert result.generated_tokens == [] and result.generated_logits.shape == (0, dynamic.vocab_size)
    assert len(result.prompt_log_probs or []) == (len(PROMPT) - 1) * scored


def test_scores_are_what_transformers_processors_give(dynamic):
    settings = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3}
    (result,) = dynamic.generate([PROMPT], SamplingParams(num_tokens_to_generate=6, seed=1, **settings, **ALL))
    processors = [
        RepetitionPenaltyLogitsProcessor(1.3),
        TemperatureLogitsWarper(0.7),
        TopKLogitsWarper(20),
        TopPLogitsWarper(0.8),
    ]
    for index, logits in enumerate(result.generated_logits):
        expected = torch.tensor(logits[None])
        for processor in processors:
            expected = processor(torch.tensor([PROMPT + result.generated_tokens[:index]]), expected)
        np.testing.assert_allclose(result.generated_scores[index], expected[0], rtol=1e-5)


def test_too_many_logits_are_refused_before_any_step(text_engine):
    steps = text_engine.stats().steps
    (result,) = text_engine.generate([[5]], greedy(1366, return_scores=True))
    assert result.exception.field == "return_scores" and "268435456" in result.error
    assert text_engine.stats().steps == steps


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_allowed_token_ids_ban_every_other_token(build, backend):
    allowed = [0, 31, 32, 514]
    params = SamplingParams(allowed_token_ids=allowed, temperature=99, seed=0, num_tokens_to_generate=40, **ALL)
    limited, free = build(backend=backend).generate([PROMPT] * 2, [params, greedy(9)])
    assert set(limited.generated_tokens) == set(allowed) and set(free.generated_tokens) - set(allowed)
    assert np.flatnonzero(np.isfinite(limited.generated_scores[0])).tolist() == allowed
