"""Drafts change no bit of an answer, whether they are right or wrong and wherever they come from."""

import dataclasses
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import DynamicInferenceEngine, SamplingParams, StepError
from engine.backends.protocol import BLOCK_SIZE
from engine.execution.speculation.guesses import Guess, Lookup
from engine.sampling.rows import FAILED
from tests.checkpoints import load_reference, save_tiny
from tests.engine.support import ENGINES, OPTIONS, PROMPT, add, assert_idle, busy, greedy, step_to_end

SCHEMA = {"type": "array", "items": {"enum": ["cat", "犬", 17]}, "minItems": 3, "maxItems": 6}
LOG_PROBS = {"return_log_probs": True, "skip_prompt_log_probs": True}


@pytest.fixture
def drafting(build, monkeypatch):
    """Builds an engine whose lookup has been told these results, and gets a share of them wrong."""

    def drafting(results, error_rate=0.25, **options):
        answers = {(tuple(each.prompt_tokens), each.sampling_params.seed): each.generated_tokens for each in results}
        chance = random.Random(0)

        def guess(_, request):
            answer = answers[tuple(request.token_ids[: request.prompt_length]), request.seed]
            token = answer[(len(request.token_ids) - request.prompt_length) % len(answer)]  # also past a stop
            # Wrong guesses come from the answer, so that they touch the same penalties and often fit the grammar.
            token = chance.choice(answer) if chance.random() < error_rate else token
            return Guess(token, ("told", chance.getrandbits(60)), 1) if len(request.drafts) < 5 else None

        monkeypatch.setattr(Lookup, "guess", guess)
        return build(speculation="lookup", **options)

    return drafting


def outputs(result):
    names = [field.name for field in dataclasses.fields(result) if field.name.startswith(("generated", "prompt"))]
    values = [getattr(result, name) for name in (*names, "finish_reason", "error")]
    return [value.tobytes() if isinstance(value, np.ndarray) else value for value in values]


@pytest.fixture(scope="module")
def plain_engine(tiny_model):
    with DynamicInferenceEngine.from_pretrained(tiny_model, **OPTIONS, speculation="off") as engine:
        yield engine


@pytest.fixture(scope="module")
def plain(plain_engine):
    """Results of plain decoding, with every option that keeps state from token to token."""
    prompt = "The quick brown fox jumps over the lazy dog. " * 4
    (free,) = plain_engine.generate([prompt], SamplingParams(seed=0, num_tokens_to_generate=50))
    few = dict.fromkeys(range(300, 306), 30.0)  # so few likely tokens that penalties decide
    options = [
        {},
        {"top_k": 1},
        {"seed": 0, "stop_words": [free.generated_text[60:72]]},
        {"seed": 0, "stop_token_ids": [free.generated_tokens[20]]},
        {"logit_bias": few, "stop_token_ids": [300], "min_tokens": 17},
        {"logit_bias": few, "frequency_penalty": 0.3, "presence_penalty": 0.7, "return_scores": True},
        {"logit_bias": few, "repetition_penalty": 1.7, "no_repeat_ngram_size": 2, "bad_words": ["the fox"]},
        {"json_schema": SCHEMA, "frequency_penalty": 0.1, **LOG_PROBS},
        {"grammar": "start: /[a-c]{20,90}/"},
        {"grammar": 'start: first "!" /[0-9]{9}/\nfirst[max_tokens=12]: /[a-z]+/'},  # llguidance cannot roll it back
        {"return_log_probs": True, "top_n_logprobs": 3, "return_logits": True, "temperature": 0.7, "top_p": 0.9},
        {"allowed_token_ids": list(few)},
        {"num_tokens_to_generate": 2},
    ]
    params = [SamplingParams(**{"num_tokens_to_generate": 50, "seed": 1 + i, **s}) for i, s in enumerate(options)]
    results = plain_engine.generate([prompt] * len(params), params)
    assert [result.finish_reason for result in results[:5]] == ["length", "length", "stop", "stop", "stop"]
    assert not any(result.error for result in results)
    return results


def run_like(engine, results):
    return engine.generate([each.prompt for each in results], [each.sampling_params for each in results])


@pytest.mark.parametrize("error_rate", [0, 0.25, 1])
def test_drafts_change_no_bit(drafting, tiny_model, plain, error_rate):
    engine = drafting(plain, error_rate, model=tiny_model)
    results = run_like(engine, plain)
    assert list(map(outputs, results)) == list(map(outputs, plain))
    for result in results[:-1] if error_rate < 1 else ():
        assert len(set(result.token_times)) < result.generated_length, "no step gave it several tokens"
    assert_idle(engine)


def test_with_preemption_streams_and_replicas(drafting, tiny_model, plain_engine, plain, with_and_without_replicas):
    size = 4 * plain_engine.stats().kv_block_bytes
    engine = drafting(plain, model=tiny_model, kv_cache_bytes=size, max_step_tokens=24)
    with busy(engine):
        streams = [engine.stream(each.prompt, each.sampling_params) for each in plain]
    for stream, expected in zip(streams, plain, strict=True):
        parts = list(stream)
        assert outputs(parts[-1].result) == outputs(expected)
        assert "".join(part.text for part in parts) == expected.generated_text
        assert [token for part in parts for token in part.tokens] == expected.generated_tokens
    stats = engine.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.preemptions and stats.prefix_hit_tokens and stats.replicas == OPTIONS.get("data_parallel_size", 1)
    assert_idle(engine)


def test_the_prefix_cache_gets_accepted_drafts_and_no_rejected_one(drafting, dynamic):
    (first,) = dynamic.generate([PROMPT], greedy(100, seed=0))
    follow_up = [*PROMPT, *first.generated_tokens]
    (second,) = dynamic.generate([follow_up], greedy(9, seed=0, **LOG_PROBS))
    engine = drafting([first, second])
    engine.generate([PROMPT], first.sampling_params)
    assert engine.stats().steps < 70
    (result,) = engine.generate([follow_up], second.sampling_params)
    assert result.cached_tokens == 3 * BLOCK_SIZE and outputs(result) == outputs(second)


def test_the_step_api_gives_one_token_a_step(drafting, with_and_without_replicas, build):
    (expected,) = build().generate([PROMPT], greedy(9, seed=0))
    engine = drafting([expected], error_rate=0)
    request = add(engine, PROMPT, expected.sampling_params)
    for count in range(1, 5):
        engine.step_modern()
        assert engine.get_request(request).generated_tokens == expected.generated_tokens[:count]
    step_to_end(engine)


def test_a_failure_after_drafts_keeps_the_tokens_before_it(drafting, dynamic):
    (expected,) = dynamic.generate([PROMPT], greedy(9, seed=0))
    engine = drafting([expected], error_rate=0)
    backend, batches = engine._core.executor.backend, []
    real_step = backend.step

    def step(batch, rows):
        batches.append(batch)
        sampled = real_step(batch, rows)
        sampled.tokens[batch.positions[batch.logit_rows] == len(PROMPT) + 3] = FAILED
        return sampled

    backend.step = step
    (result,) = engine.generate([PROMPT], expected.sampling_params)
    assert isinstance(result.exception, StepError) and result.generated_tokens == expected.generated_tokens[:4]
    assert batches[1].logit_rows.tolist() == list(range(6))


def test_a_draft_whose_values_overflow_does_not_fail_its_request(drafting, build, tmp_path):
    model = load_reference(save_tiny(tmp_path, tie_word_embeddings=False))
    model.get_input_embeddings().weight.data[4] = np.nan
    model.save_pretrained(tmp_path)
    (expected,) = build(model=tmp_path, speculation="off").generate([PROMPT], greedy(9, seed=0))
    engine = drafting([dataclasses.replace(expected, generated_tokens=[4])], model=tmp_path)
    (result,) = engine.generate([PROMPT], expected.sampling_params)
    assert outputs(result) == outputs(expected) and not result.error and engine.stats().drafted_tokens


@pytest.mark.parametrize("speculation", ["lookup", "self"])
def test_each_drafter_follows_every_option(build, tiny_model, plain, speculation):
    engine = build(model=tiny_model, speculation=speculation)
    assert list(map(outputs, run_like(engine, plain))) == list(map(outputs, plain))
    stats = engine.stats()
    assert stats.drafters == (speculation,) and 0 < stats.accepted_tokens < stats.drafted_tokens
    assert_idle(engine)


@pytest.fixture(scope="module")
def draft_model(tiny_ids_model, tmp_path_factory):
    """The first layer of the model, which often agrees with the whole."""
    model = load_reference(tiny_ids_model)
    model.model.layers, model.config.num_hidden_layers = model.model.layers[:1], 1
    model.save_pretrained(folder := tmp_path_factory.mktemp("draft"))
    return folder


TOKENS = st.integers(3, 40)
PARAMS = st.builds(
    SamplingParams,
    num_tokens_to_generate=st.sampled_from([60, 25, 3]),
    seed=st.integers(0, 99),
    temperature=st.sampled_from([0.3, 1.0]),
    top_k=st.sampled_from([1, 0, 5]),
    top_p=st.sampled_from([0.0, 0.9]),
    min_p=st.sampled_from([0.0, 0.1]),
    repetition_penalty=st.sampled_from([1.0, 1.3]),
    frequency_penalty=st.sampled_from([0.0, 0.4]),
    no_repeat_ngram_size=st.sampled_from([0, 0, 3]),
    logit_bias=st.dictionaries(TOKENS, st.sampled_from([8.0, -5.0]), max_size=3),
    stop_token_ids=st.lists(TOKENS, max_size=2),
    min_tokens=st.sampled_from([0, 3]),
    return_log_probs=st.just(True),
    skip_prompt_log_probs=st.booleans(),
    top_n_logprobs=st.just(0),
)
PROMPTS = st.builds(
    lambda tokens, times: tokens * times, st.lists(TOKENS, min_size=3, max_size=9), st.sampled_from([12, 6, 1])
)
LOADS = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["float32", "bfloat16"]),
        "quantization": st.sampled_from([None, None, "w8a8"]),
        "max_batch_size": st.sampled_from([6, 3, 1]),
        "max_step_tokens": st.sampled_from([512, 9]),
        "num_threads": st.integers(1, 2),
    }
)


@pytest.mark.parametrize("drafter", ["auto", "lookup", "self", "model"])
def test_tokens_and_log_probs_are_the_same_with_speculation_on_and_off(
    tiny_ids_model, draft_model, drafter, monkeypatch
):
    # On a model this small, `auto` would never find a draft model worth its time.
    monkeypatch.setattr("engine.execution.speculation.sources.LEAST_BYTES_FOR_COPY", 0)
    monkeypatch.setattr("engine.execution.speculation.drafter.SPEED_UP", 0.2)
    on, stats = {"draft_model": draft_model} if drafter == "model" else {"speculation": drafter}, []

    @settings(max_examples=25)
    @given(
        st.sampled_from(list(ENGINES)),
        LOADS,
        st.sampled_from([6, 99]),
        st.lists(st.tuples(PROMPTS, PARAMS), min_size=1, max_size=4),
    )
    def check(kind, load, blocks, requests):
        prompts, params = map(list, zip(*requests * 2, strict=True))
        precision = {name: load[name] for name in ("dtype", "quantization")}
        with DynamicInferenceEngine.from_pretrained(tiny_ids_model, **OPTIONS | precision, speculation="off") as engine:
            expected = list(map(outputs, engine.generate(prompts, params)))
            assert engine.stats().drafted_tokens == 0
            size = int(blocks * engine.stats().kv_block_bytes * (1.5 if drafter == "model" else 1))
        with ENGINES[kind].from_pretrained(tiny_ids_model, **OPTIONS | load | on, kv_cache_bytes=size) as engine:
            assert list(map(outputs, engine.generate(prompts, params))) == expected
            assert_idle(engine)
            stats.append(engine.stats())

    check()
    assert 0 < sum(each.accepted_tokens for each in stats) < sum(each.drafted_tokens for each in stats)
    assert any(each.preemptions for each in stats) and any(each.prefix_hit_tokens for each in stats)
