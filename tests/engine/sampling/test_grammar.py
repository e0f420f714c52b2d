import contextlib
import json
import re
import threading
from typing import Literal

import jsonschema
import psutil
import pydantic
import pytest

from engine import InvalidRequestError, SamplingParams
from engine.params import MAX_GRAMMAR_LENGTH
from engine.sampling import grammar
from engine.sampling.grammar_trial import GrammarTrial
from tests.engine.support import assert_idle, greedy, last
from tests.waiting import TIMEOUT_S, wait_until


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "犬", "🦜"]
    name: str = pydantic.Field(max_length=5)
    legs: list[bool] = pydantic.Field(max_length=3)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_random_model_keeps_to_the_schema_and_leaves_its_neighbours_free(build, tiny_model, backend):
    engine = build(model=tiny_model, backend=backend)
    (alone,) = engine.generate(["Hello"], greedy(20))
    params = [SamplingParams(json_schema=Pet, seed=seed, num_tokens_to_generate=200) for seed in range(5)]
    *guided, free = engine.generate(["Hello"] * 6, [*params, greedy(20)])
    for result in guided:
        assert result.finish_reason == "stop"
        jsonschema.validate(json.loads(result.generated_text), Pet.model_json_schema())
    assert len({result.generated_text for result in guided}) == 5
    assert free.generated_tokens == alone.generated_tokens
    assert_idle(engine)


def test_an_answer_that_is_cut_short_says_so(text_engine):
    result = last(text_engine.stream("Hello", greedy(2, json_schema=Pet)))
    assert result.finish_reason == "length" and result.generated_text.startswith("{")


@pytest.mark.parametrize("termination_id", [None, -1])
def test_eos_may_end_a_grammar_that_could_go_on(text_engine, termination_id):
    eos = text_engine.tokenizer.pretrained.eos_token_id
    params = greedy(50, grammar="start: /[0-9]{3,}/", logit_bias={eos: 100}, termination_id=termination_id)
    (result,) = text_engine.generate(["Hello"], params)
    assert result.finish_reason == "stop" and len(result.generated_text) == 3 and result.generated_text.isdigit()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("json_schema", {"type": "text"}),
        ("json_schema", {"$ref": "#/missing"}),
        ("json_schema", {"type": "integer", "minimum": 5, "maximum": 4}),
        ("grammar", "start: missing"),
    ],
)
def test_an_unusable_grammar_fails_alone(text_engine, field, value):
    bad, good = text_engine.generate(["a", "b"], [greedy(4, **{field: value}), greedy(4)])
    assert bad.exception.field == field and "cannot be used" in bad.error
    assert good.generated_length == 4


LINKS = range(7000)
REF_CHAIN = {"$ref": "#/$defs/0", "$defs": {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in LINKS} | {"7000": {}}}
RULE_CHAIN = "start: <[40000]> r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in LINKS) + 'r7000: "a"'


@pytest.mark.parametrize(
    ("field", "value", "problem"),
    [
        ("json_schema", REF_CHAIN, "too long a chain"),
        ("grammar", RULE_CHAIN, "too long a chain"),
        ("json_schema", {"patternProperties": {f"^a{i}b": {} for i in range(10000)}}, "the limit is (2 s|134217728)"),
        ("json_schema", {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}, "the limit is (134217728|2 s)"),
    ],
    ids=["references", "rules", "time", "memory"],
)
def test_a_grammar_that_would_crash_or_hog_the_compiler_fails_alone(text_engine, field, value, problem):
    *bad, good = text_engine.generate(["a"] * 200, [*[greedy(4, **{field: value})] * 199, greedy(4, json_schema=Pet)])
    assert all(isinstance(result.exception, InvalidRequestError) and re.search(problem, result.error) for result in bad)
    assert good.generated_length == 4


def test_a_grammar_that_is_slow_to_follow_fails_and_the_batch_goes_on(text_engine):
    ambiguous = greedy(1000, grammar="start: a\na: a a | /./")
    *slow, free = text_engine.generate(["a"] * 5, [*[ambiguous] * 4, greedy(100)])
    assert any("too slow to follow" in result.error for result in slow)
    assert all(isinstance(result.exception, InvalidRequestError) for result in slow)
    assert free.generated_length == 100
    assert_idle(text_engine)


def test_the_helper_is_reused_replaced_if_killed_and_ends_with_its_owner():
    earlier, trial = set(psutil.Process().children()), GrammarTrial()
    assert trial.problem('start: "a"') is trial.problem('start: "b"') is None
    (first,) = set(psutil.Process().children()) - earlier
    first.kill()
    assert trial.problem('start: "c"') is None
    (second,) = set(psutil.Process().children()) - earlier
    del trial
    assert not second.is_running()


@pytest.mark.parametrize(
    "schema", ["{", "[]", "[" * 100_000, {"a": float("nan")}, {"a": object()}, {"a": "x" * MAX_GRAMMAR_LENGTH}]
)
def test_what_is_no_schema_is_refused_at_once(schema):
    with pytest.raises(InvalidRequestError, match=r"^json_schema"):
        SamplingParams(json_schema=schema)


def test_a_schema_needs_a_tokenizer(dynamic):
    (result,) = dynamic.generate([[5]], greedy(4, json_schema={}))
    assert "tokenizer" in result.error


def test_others_run_while_a_schema_compiles(build, tiny_model, monkeypatch):
    go_on, compile_grammar = threading.Event(), grammar._compile
    monkeypatch.setattr(grammar, "_compile", lambda *arguments: go_on.wait(TIMEOUT_S) and compile_grammar(*arguments))
    engine = build(model=tiny_model)
    guided = engine.stream("Hello", greedy(9, json_schema={"const": 7}))
    short, long = engine.generate(["Hello", "Hello " * 900], greedy(3))
    assert short.generated_length == long.generated_length == 3 and engine.stats().waiting == 1
    go_on.set()
    assert last(guided).generated_text == "7"


def test_slow_schemas_hold_up_nobody_and_end_with_the_engine(build, tiny_model, with_and_without_replicas):
    earlier = set(psutil.Process().children())
    engine = build(model=tiny_model)
    engine.generate(["a"], greedy(2, json_schema=Pet))
    patterns = [f"^((a{{1000}}){{1000}}){{{1001 + i}}}$" for i in range(8)]
    slow = [engine.stream("a", greedy(2, json_schema={"type": "string", "pattern": each})) for each in patterns]
    wait_until(lambda: engine.stalled_seconds == 0)
    results = engine.generate(["a"] * 3, [greedy(2, json_schema=Pet), greedy(2, json_schema={"const": 12}), greedy(2)])
    assert [result.generated_length for result in results] == [2, 2, 2]
    assert engine.stats().waiting >= 4 and engine.stalled_seconds == 0
    helpers = set(psutil.Process().children()) - earlier
    helpers |= {fork for helper in helpers for fork in helper.children()}
    engine.close()
    assert helpers and last(slow[-1]).finish_reason == "abort"
    wait_until(lambda: not any(map(is_running, helpers)))


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_a_slow_schema_compiles_and_bad_ones_do_not_evict_it(build, tiny_model, monkeypatch):
    monkeypatch.setattr(grammar, "QUICK_COMPILE_SECONDS", 1e-6)
    monkeypatch.setattr(grammar, "CACHED_GRAMMARS", 2)
    engine = build(model=tiny_model)
    keys = [f"key{i}" for i in range(500)]
    wide = greedy(2, json_schema={"type": "object", "properties": {key: {} for key in keys}, "required": keys})
    assert engine.generate(["a"], wide)[0].generated_text.startswith("{")
    assert engine._core.executor.preparer._grammars._slow_trial._helper is not None
    assert all(result.error for result in engine.generate(["a"] * 3, [greedy(2, grammar=f"bad{i}") for i in range(3)]))
    monkeypatch.setattr(grammar, "_compile", None)
    assert engine.generate(["a"], wide)[0].error is None


def test_token_bytes_join_into_characters(text_engine):
    tokenizer, text = text_engine.tokenizer, "a 🦜 犬 \ufffd<|im_end|>"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()


@pytest.mark.parametrize(
    "fields", [{"bad_words": ["a"], "grammar": 'start: "a"'}, {"min_tokens": 5, "allowed_token_ids": [7]}]
)
def test_a_ban_on_all_that_is_allowed_is_the_requests_fault(text_engine, fields):
    (result,) = text_engine.generate(["Hello"], SamplingParams(num_tokens_to_generate=9, termination_id=7, **fields))
    assert isinstance(result.exception, InvalidRequestError) and result.exception.field == next(iter(fields))
