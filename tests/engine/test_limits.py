"""Each of the engine's limits at its edge and past it, and what ten times the usual input costs."""

import sys
import tracemalloc

import pytest

from engine import InvalidRequestError, SamplingParams, params
from engine.execution.prepare import MAX_CHARACTERS_PER_TOKEN
from tests.engine.support import PROMPT, greedy, last

pytestmark = pytest.mark.timeout(60)

EDGES = [
    ("stop_words", params.MAX_STRINGS, lambda size: ["a"] * size),
    ("bad_words", params.MAX_STRINGS, lambda size: ["a"] * size),
    ("stop_words", params.MAX_STRING_LENGTH, lambda size: ["a" * size]),
    ("bad_words", params.MAX_STRING_LENGTH, lambda size: ["a" * size]),
    ("prompt_cache_key", params.MAX_STRING_LENGTH, lambda size: "a" * size),
    ("stop_token_ids", params.MAX_TOKEN_LIST, lambda size: list(range(size))),
    ("logit_bias", params.MAX_TOKEN_LIST, lambda size: dict.fromkeys(range(size), 1)),
    ("top_n_logprobs", params.MAX_TOP_N, int),
    ("no_repeat_ngram_size", params.MAX_NGRAM, int),
    ("timeout", params.MAX_TIMEOUT, float),
    ("json_schema", params.MAX_GRAMMAR_LENGTH, lambda size: {"title": "a" * (size - len('{"title":""}'))}),
    ("grammar", params.MAX_GRAMMAR_LENGTH, lambda size: "start: /a+/".ljust(size)),
]


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("name", "limit", "of_size"), EDGES, ids=[name for name, *_ in EDGES])
def test_a_parameter_works_at_its_limit_and_is_refused_past_it(text_engine, name, limit, of_size):
    [result] = text_engine.generate([PROMPT], greedy(2, return_log_probs=True, **{name: of_size(limit)}))
    assert result.error is None

    def refused():
        with pytest.raises(InvalidRequestError, match=f"^{name} "):
            SamplingParams(return_log_probs=True, **{name: too_large})

    too_large = of_size(limit + 1)
    assert peak_bytes(refused) < 2**20


def test_a_prompt_leaves_room_for_one_token(text_engine):
    limit = text_engine.max_seq_len
    fits, too_long = text_engine.generate([[5] * (limit - 1), [5] * limit], greedy(9))
    assert (fits.generated_length, fits.finish_reason) == (1, "length")
    assert f"{limit} tokens" in too_long.error


@pytest.mark.parametrize("excess", [1, 10**8])
def test_a_huge_text_is_refused_before_it_is_tokenized(text_engine, excess):
    text = "a" * (MAX_CHARACTERS_PER_TOKEN * text_engine.max_seq_len + excess)

    def refused():
        assert "characters" in text_engine.generate([text], greedy(1))[0].error

    assert peak_bytes(refused) < 2**20


def test_logits_are_refused_by_what_they_could_take(build, tiny_model):
    engine = build(model=tiny_model, max_seq_len=2048)
    rows = params.MAX_LOGIT_BYTES // (4 * engine.vocab_size)
    at_once = {"return_logits": True, "logit_bias": {5: 1e6}, "stop_token_ids": [5]}
    fits, too_many = engine.generate([PROMPT] * 2, [greedy(rows, **at_once), greedy(rows + 1, **at_once)])
    assert len(fits.generated_logits) == 1
    assert too_many.exception.field == "return_logits"


def lines_run(engine, job):
    """On the engine's thread. Unlike time, this does not depend on the machine or its load."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    engine.run_on_engine_thread(lambda: sys.settrace(trace))
    job()
    engine.run_on_engine_thread(lambda: sys.settrace(None))
    return count


JOBS = {
    "queue": lambda engine, scale: engine.generate([PROMPT] * 200 * scale, greedy(1)),
    "prompt": lambda engine, scale: engine.generate([[5] * 800 * scale], greedy(8, return_log_probs=True)),
    "answer": lambda engine, scale: last(engine.stream(PROMPT, greedy(60 * scale, frequency_penalty=1))),
    "stop tokens": lambda engine, scale: engine.generate(
        [PROMPT], greedy(60, min_tokens=60, stop_token_ids=list(range(40 * scale)))
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_ten_times_the_input_costs_about_ten_times_at_most(build, job):
    engine = build(prefix_cache_bytes=0)
    usual, tenfold = (lines_run(engine, lambda scale=scale: JOBS[job](engine, scale)) for scale in (1, 10))
    assert 1000 < tenfold < 13 * usual
