"""Steps that give a request several tokens, and take some back, against plain decoding on the cpu backend."""

import dataclasses
import random

import numpy as np
import pytest

from engine import SamplingParams, StepError
from engine.backends.cuda.layout import is_decode, lay_out
from engine.backends.protocol import BLOCK_SIZE, FROM_HOST
from engine.execution import loading
from engine.replicas import replica
from engine.sampling.rows import FAILED
from tests.engine.support import OPTIONS, PROMPT, add, assert_idle, busy, greedy, step_to_end

SCHEMA = {"type": "array", "items": {"enum": ["cat", "犬", 17]}, "minItems": 3, "maxItems": 6}
LOG_PROBS = {"return_log_probs": True, "skip_prompt_log_probs": True}


class DraftingBackend:
    """A real backend that has been told the answers, and gets a share of them wrong."""

    max_draft_tokens = 5

    def __init__(self, backend, answers, error_rate):
        self._backend, self._answers, self._error_rate = backend, answers, error_rate
        self._random = random.Random(0)

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def draft(self, limits):
        return [self._guess(request, limit) for request, limit in limits.items()]

    def _guess(self, request, limit):
        answer = self._answers[tuple(request.token_ids[: request.prompt_length]), request.seed]
        ahead = (answer[request.num_generated :] + answer)[:limit]  # it also guesses past a stop
        # Wrong guesses come from the answer, so that they touch the same penalties and often fit the grammar.
        return [self._random.choice(answer) if self._random.random() < self._error_rate else each for each in ahead]


@pytest.fixture
def drafting(build, monkeypatch):
    """Builds an engine whose backend drafts from these results."""

    def drafting(results, error_rate=0.25, **options):
        answers = {(tuple(each.prompt_tokens), each.sampling_params.seed): each.generated_tokens for each in results}

        def load(*arguments):
            model = loading.load_model(*arguments)
            return dataclasses.replace(model, backend=DraftingBackend(model.backend, answers, error_rate))

        monkeypatch.setattr("engine.api.base.load_model", load)
        monkeypatch.setattr(replica, "load_model", load)
        return build(**options)

    return drafting


def outputs(result):
    names = [field.name for field in dataclasses.fields(result) if field.name.startswith(("generated", "prompt"))]
    values = [getattr(result, name) for name in (*names, "finish_reason", "error")]
    return [value.tobytes() if isinstance(value, np.ndarray) else value for value in values]


@pytest.fixture(scope="module")
def plain(text_engine):
    """Results of plain decoding, with every option that keeps state from token to token."""
    prompt = "The quick brown fox jumps over the lazy dog. " * 4
    (free,) = text_engine.generate([prompt], SamplingParams(seed=0, num_tokens_to_generate=50))
    few = dict.fromkeys(range(300, 306), 30.0)  # so few likely tokens that penalties decide
    settings = [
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
    params = [SamplingParams(**{"num_tokens_to_generate": 50, "seed": 1 + i, **s}) for i, s in enumerate(settings)]
    results = text_engine.generate([prompt] * len(params), params)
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


def test_with_preemption_streams_and_replicas(drafting, tiny_model, text_engine, plain, with_and_without_replicas):
    size = 4 * text_engine.stats().kv_block_bytes
    engine = drafting(plain, model=tiny_model, kv_cache_bytes=size, max_step_tokens=24)
    with busy(engine):
        streams = [engine.stream(each.prompt, each.sampling_params) for each in plain]
    for stream, expected in zip(streams, plain, strict=True):
        parts = list(stream)
        assert outputs(parts[-1].result) == outputs(expected)
        assert "".join(part.text for part in parts) == expected.generated_text
        assert [token for part in parts for token in part.tokens] == expected.generated_tokens
    stats = engine.stats()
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
    backend, layouts = engine._core.executor.backend, []

    def step(batch, rows):
        layouts.append(lay_out(batch, np.full_like(batch.tokens, FROM_HOST), tile_tokens=16))
        sampled = backend._backend.step(batch, rows)
        sampled.tokens[batch.positions[batch.logit_rows] == len(PROMPT) + 3] = FAILED
        return sampled

    backend.step = step
    (result,) = engine.generate([PROMPT], expected.sampling_params)
    assert isinstance(result.exception, StepError) and result.generated_tokens == expected.generated_tokens[:4]
    assert layouts[1].logit_rows.tolist() == list(range(6)) and not is_decode(layouts[1])
