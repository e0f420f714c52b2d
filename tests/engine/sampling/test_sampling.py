"""Whole requests against transformers' model and logits processors."""

import json
import shutil

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from engine import SamplingParams, StepError
from engine.sampling.draws import draw_key, uniform_draws
from tests.checkpoints import load_reference, reference_greedy, reference_log_probs
from tests.engine.support import PROMPT, greedy

LONG_PROMPT = [3 + index * 37 % 500 for index in range(150)]


@pytest.fixture(scope="module")
def reference(long_model):
    return load_reference(long_model)


def tokens_of(engine, params, prompt=PROMPT):
    return engine.generate([prompt], params)[0].generated_tokens


def assert_log_probs_match(result, reference, top_n, tolerance):
    tokens = result.prompt_tokens + result.generated_tokens
    expected = reference_log_probs(reference, tokens)[:-1]
    assert len(result.prompt_log_probs) == len(result.prompt_tokens) - 1
    chosen = expected[range(len(tokens) - 1), tokens[1:]].tolist()
    assert result.prompt_log_probs + result.generated_log_probs == pytest.approx(chosen, abs=tolerance)
    for top, row in zip(result.prompt_top_n_ids + result.generated_top_n_ids, expected, strict=True):
        assert list(top.values()) == pytest.approx(row.topk(top_n).values.tolist(), abs=tolerance)
        assert list(top.values()) == pytest.approx(row[list(top)].tolist(), abs=tolerance)


@pytest.mark.parametrize("max_step_tokens", [13, 512])
def test_log_probs_are_the_models_own_whatever_the_sampling(build, kind, reference, max_step_tokens):
    engine = build(kind, max_step_tokens=max_step_tokens)
    engine.generate([LONG_PROMPT], greedy(1))  # a cached prefix holds no logits, so it must not be used
    params = greedy(8, top_k=20, temperature=2, repetition_penalty=2, return_log_probs=True, top_n_logprobs=5)
    for result in engine.generate([LONG_PROMPT, PROMPT, [9]], params):
        assert_log_probs_match(result, reference, 5, 1e-4)


def test_log_probs_and_text_of_a_real_model(build, smollm):
    engine = build(model=smollm)
    params = greedy(6, return_log_probs=True, top_n_logprobs=3, return_segments=True)
    (result,) = engine.generate(["The capital of France is"], params)
    assert_log_probs_match(result, load_reference(smollm), 3, 1e-3)
    assert result.generated_text.startswith(" Paris") and next(iter(result.generated_top_n_logprobs[0])) == " Paris"
    assert "".join(result.segments) == result.prompt + result.generated_text


def test_pure_scoring_may_fill_the_context(build, reference):
    engine = build(max_seq_len=len(LONG_PROMPT), max_step_tokens=64)
    for prompt in (LONG_PROMPT, [9]):
        (result,) = engine.generate([prompt], greedy(0, return_log_probs=True, top_n_logprobs=2))
        assert (result.generated_tokens, result.finish_reason, result.ttft) == ([], "length", None)
        assert_log_probs_match(result, reference, 2, 1e-4)


def test_outputs_that_were_not_asked_for_are_none(dynamic):
    params = [greedy(2), greedy(2, return_log_probs=True, skip_prompt_log_probs=True)]
    plain, skipped = dynamic.generate([PROMPT] * 2, params)
    assert plain.generated_log_probs is plain.prompt_log_probs is plain.segments is None
    assert skipped.prompt_log_probs is skipped.generated_top_n_logprobs is None
    assert len(skipped.generated_log_probs) == 2


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.5, "top_p": 1}, [TemperatureLogitsWarper(0.5)]),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_p": 0.3}, [TopPLogitsWarper(0.3)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        (
            {"temperature": 1.5, "top_k": 30, "top_p": 0.8, "min_p": 0.45},
            [TemperatureLogitsWarper(1.5), TopKLogitsWarper(30), TopPLogitsWarper(0.8), MinPLogitsWarper(0.45)],
        ),
    ],
)
def test_frequencies_match_the_exact_distribution(build, reference, options, warpers):
    scores = reference_log_probs(reference, [9])[-1:]
    for warper in warpers:
        scores = warper(None, scores)
    params = [SamplingParams(num_tokens_to_generate=1, seed=seed, **options) for seed in range(3000)]
    expected = scores[0].double().softmax(-1).numpy() * len(params)
    results = build(max_batch_size=64).generate([[9]] * len(params), params)
    counts = np.bincount([result.generated_tokens[0] for result in results], minlength=len(expected))
    assert not counts[expected == 0].any() and counts[expected > 20].all()
    # Rare tokens share a bin, as the chi-squared test needs.
    bins = np.where(expected < 5, expected.argmax(), np.arange(len(expected)))
    counts, expected = np.bincount(bins, counts), np.bincount(bins, expected)
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_draws_are_uniform_and_independent_across_seeds_and_positions():
    keys = np.array([draw_key(seed) for seed in range(-75, 75)], np.uint64)
    draws = uniform_draws(keys[:, None], np.arange(150, dtype=np.int32))
    # What a seed draws must never change.
    assert draws[[0, 82], [0, 149]].tolist() == [0.19343213449850738, 0.051023205801597804]
    assert len(np.unique(draws)) == draws.size
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 1e-3
    for first, second in [(draws[1:], draws[:-1]), (draws[:, 1:], draws[:, :-1])]:
        assert stats.pearsonr(first.ravel(), second.ravel()).pvalue > 1e-3


def test_a_seed_repeats_and_no_seed_does_not(dynamic):
    seeds = [1, 1, 2, 2**64 - 2, None, None]
    results = dynamic.generate([PROMPT] * 6, [greedy(20, top_k=0, seed=seed) for seed in seeds])
    assert results[0].generated_tokens == results[1].generated_tokens
    assert len({tuple(result.generated_tokens) for result in results}) == 5


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-60}, {"top_p": 1e-60}, {"min_p": 1}, {"top_k": 1}]
)
def test_every_way_to_ask_for_greedy(dynamic, reference, options):
    assert tokens_of(dynamic, greedy(20, **{"top_k": 0, **options})) == reference_greedy(reference, PROMPT, 20)


@pytest.mark.parametrize(
    "options", [{"repetition_penalty": 1.8}, {"repetition_penalty": 0.5}, {"no_repeat_ngram_size": 1}]
)
def test_repetition_controls_match_transformers(dynamic, reference, options):
    expected = reference_greedy(reference, LONG_PROMPT, 40, eos_token_id=None, **options)
    assert tokens_of(dynamic, greedy(40, **options), LONG_PROMPT) == expected
    assert tokens_of(dynamic, greedy(40), LONG_PROMPT) != expected


@pytest.mark.parametrize("size", [2, 3])
def test_banned_ngrams_and_biases_match_transformers(dynamic, reference, size):
    bias = dict.fromkeys(range(5, 11), 20.0)  # so few tokens that n-grams would repeat
    sequence_bias = [[[token], value] for token, value in bias.items()]
    expected = reference_greedy(
        reference, PROMPT, 40, eos_token_id=None, no_repeat_ngram_size=size, sequence_bias=sequence_bias
    )
    assert tokens_of(dynamic, greedy(40, no_repeat_ngram_size=size, logit_bias=bias)) == expected
    assert tokens_of(dynamic, greedy(40, logit_bias=bias)) != expected


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.7), (-1, 0.4)])
def test_presence_and_frequency_penalties_count_generated_tokens_only(dynamic, reference, presence, frequency):
    bias = dict.fromkeys(range(5, 11), 6.0)
    tokens = tokens_of(dynamic, greedy(40, presence_penalty=presence, frequency_penalty=frequency, logit_bias=bias))
    scores = reference_log_probs(reference, PROMPT + tokens)[len(PROMPT) - 1 :].clone()
    scores[:, list(bias)] += 6.0
    for index, token in enumerate(tokens):
        counts = torch.bincount(torch.tensor(tokens[:index], dtype=torch.long), minlength=scores.shape[1])
        assert token == (scores[index] - frequency * counts - presence * (counts > 0)).argmax()
    assert tokens != tokens_of(dynamic, greedy(40, logit_bias=bias))


def test_bad_words_match_transformers(text_engine, tiny_model):
    encode, reference = text_engine.tokenizer.encode, load_reference(tiny_model)
    red, apple, pie = (encode(word)[0] for word in (" red", " apple", " pie"))
    bias = {red: 90.0, apple: 60.0, pie: 30.0}
    words = ["red", "apple apple"]
    banned = [encode(space + word) for word in words for space in ("", " ")]
    sequence_bias = [[[token], value] for token, value in bias.items()]
    expected = reference_greedy(reference, PROMPT, 4, bad_words_ids=banned, sequence_bias=sequence_bias)
    assert tokens_of(text_engine, greedy(4, bad_words=words, logit_bias=bias)) == expected == [apple, pie] * 2


def test_banning_every_token_fails_that_request(dynamic):
    params = [greedy(2, logit_bias=dict.fromkeys(range(515), float("-inf"))), greedy(2)]
    banned, other = dynamic.generate([PROMPT] * 2, params)
    assert isinstance(banned.exception, StepError) and other.generated_length == 2


def test_every_eos_id_stops_unless_told_otherwise(build, long_model, tmp_path):
    folder = shutil.copytree(long_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 40, 41]}))
    engine = build(model=folder)

    def ending(favourite, **options):
        params = greedy(6, **{"termination_id": None, "logit_bias": {favourite: 100}, **options})
        (result,) = engine.generate([PROMPT], params)
        assert result.generated_tokens[-1] == favourite
        return result.generated_length, result.finish_reason

    for eos in (2, 40, 41):
        assert ending(eos) == ending(eos, stop_token_ids=[50]) == (1, "stop")
        assert ending(eos, min_tokens=3) == (4, "stop")
        assert ending(eos, termination_id=-1) == ending(eos, termination_id=50) == (6, "length")
    assert ending(50, termination_id=50) == ending(50, termination_id=-1, stop_token_ids=[50]) == (1, "stop")
    assert ending(50, stop_token_ids=[50], min_tokens=5) == (6, "stop")
