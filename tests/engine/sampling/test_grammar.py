import json
import threading
from typing import Literal

import jsonschema
import pydantic
import pytest

from engine import InvalidRequestError, SamplingParams
from engine.params import MAX_GRAMMAR_LENGTH
from engine.sampling import grammar
from tests.engine.support import PATIENCE, assert_idle, greedy, last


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
    monkeypatch.setattr(grammar, "_compile", lambda *arguments: go_on.wait(PATIENCE) and compile_grammar(*arguments))
    engine = build(model=tiny_model)
    guided = engine.stream("Hello", greedy(9, json_schema={"const": 7}))
    short, long = engine.generate(["Hello", "Hello " * 900], greedy(3))
    assert short.generated_length == long.generated_length == 3 and engine.stats().waiting == 1
    go_on.set()
    assert last(guided).generated_text == "7"


def test_token_bytes_join_into_characters(text_engine):
    tokenizer, text = text_engine.tokenizer, "a 🦜 犬 \ufffd<|im_end|>"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()
