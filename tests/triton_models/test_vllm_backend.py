"""The format of Triton's vLLM backend, on a real engine."""

import json
import re

import numpy as np
import pytest

from tests.triton_models.support import PROMPT, refusal, replies, replies_in_parts, run, texts, vllm_tensors

EXTRAS = ("finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens", "num_output_tokens", "engine_stats")
ALL_EXTRAS = {f"return_{name}": True for name in EXTRAS}
GREEDY = {"temperature": 0, "max_tokens": 6}
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}


def ask(engine, sampling, prompt=PROMPT, parameters=None, **switches):
    tensors = vllm_tensors(prompt, sampling, **{"exclude_input_in_output": True, **switches})
    (reply,) = replies(engine, "llm_generate", tensors, parameters)
    return reply


def test_by_default_16_sampled_tokens_follow_the_prompt(engine):
    (reply,) = replies(engine, "llm_generate", vllm_tensors(), {"seed": 5})
    assert reply.keys() == {"text_output"}
    assert texts(reply["text_output"]) == [PROMPT + run(engine, length=16, top_k=0, seed=5).generated_text]


@pytest.mark.parametrize(
    ("sent", "fields"),
    [
        ({"temperature": "0.1", "top_p": ".5", "max_tokens": "3"}, {"temperature": 0.1, "top_p": 0.5}),
        ({"top_k": -1, "seed": -1, "stop": None, "best_of": 1}, {"top_k": 0, "seed": None, "stop_words": None}),
        ({"stop": "123", "prompt_cache_key": "7"}, {"stop_words": ("123",), "prompt_cache_key": "7"}),
        ({"ignore_eos": "True", "min_tokens": 2}, {"termination_id": -1, "min_tokens": 2}),
        ({"ignore_eos": "false", "skip_special_tokens": True}, {"termination_id": None}),
        ({"stop_token_ids": "[4, 5]", "bad_words": ["a"]}, {"stop_token_ids": (4, 5), "bad_words": ("a",)}),
        ({"logit_bias": {"7": "-2"}, "priority": 3}, {"logit_bias": {7: -2.0}, "priority": 3}),
        ({"max_tokens": None, "logit_bias": {"2": 100}}, {"num_tokens_to_generate": None}),
    ],
)
def test_a_parameter_reaches_the_engine(engine, ended, sent, fields):
    ask(engine, sent)
    assert {name: getattr(ended()[-1].sampling_params, name) for name in fields} == fields


def test_the_tensor_overrides_request_parameters(engine):
    reply = ask(engine, {"max_tokens": 2}, parameters={"max_tokens": 9, "temperature": 0})
    assert texts(reply["text_output"]) == [run(engine, length=2).generated_text]


def test_the_extra_outputs(engine):
    reply = ask(engine, {**GREEDY, "logprobs": 2}, **ALL_EXTRAS)
    result = run(engine, return_log_probs=True, top_n_logprobs=2)
    assert texts(reply["finish_reason"]) == ["length"]
    assert reply["cumulative_logprob"].tolist() == pytest.approx([sum(result.generated_log_probs)])
    assert (reply["num_input_tokens"].tolist(), reply["num_output_tokens"].tolist()) == (4, [6])
    assert json.loads(reply["engine_stats"][0])["backend"] == engine.stats().backend
    decode = engine.tokenizer.token_text
    assert json.loads(reply["logprobs"][0]) == [
        {
            str(token): {"logprob": value, "rank": rank, "decoded_token": decode(token)}
            for rank, (token, value) in enumerate(top.items(), 1)
        }
        for top in result.generated_top_n_ids
    ]
    assert texts(ask(engine, GREEDY, **ALL_EXTRAS)["logprobs"]) == ["null"]


@pytest.mark.parametrize("count", [0, 1])
def test_the_chosen_token_is_always_listed_first(engine, count):
    reply = ask(engine, {"seed": 1, "max_tokens": 6, "logprobs": count}, return_logprobs=True)
    positions = json.loads(reply["logprobs"][0])
    assert [int(next(iter(each))) for each in positions] == run(engine, top_k=0, seed=1).generated_tokens
    assert max(map(len, positions)) == count + 1


@pytest.mark.parametrize("n", [1, 3])
def test_a_streams_deltas_add_up_to_the_unary_reply(engine, n):
    sampling = {"n": n, "seed": 1, "max_tokens": 60, "logprobs": 1, "ignore_eos": True}
    whole = ask(engine, sampling, **ALL_EXTRAS)
    stream = replies_in_parts(engine, "llm_generate", vllm_tensors(PROMPT, sampling, stream=True, **ALL_EXTRAS))
    assert len(set(texts(whole["text_output"]))) == n
    assert sum(reply["num_output_tokens"] for reply in stream).tolist() == [60] * n
    assert {reply["num_input_tokens"].item() for reply in stream} == {4}
    assert "None" in texts(stream[0]["finish_reason"])
    assert texts(stream[-1]["finish_reason"]) == ["length"] * n
    np.testing.assert_allclose(stream[-1]["cumulative_logprob"], whole["cumulative_logprob"], rtol=1e-5)
    for index in range(n):
        assert b"".join(reply["text_output"][index] for reply in stream) == whole["text_output"][index]
        positions = [each for reply in stream for each in json.loads(reply["logprobs"][index])]
        assert positions == json.loads(whole["logprobs"][index])


def test_a_stop_string_can_be_kept_but_never_the_end_of_sequence(engine):
    whole = run(engine).generated_text
    keep = {**GREEDY, "include_stop_str_in_output": True}
    assert texts(ask(engine, {**keep, "stop": [whole[2:5]]})["text_output"]) == [whole[:5]]
    reply = ask(engine, {**keep, "logit_bias": {"2": 100}}, return_finish_reason=True)
    assert (texts(reply["text_output"]), texts(reply["finish_reason"])) == ([""], ["stop"])


def test_a_chat(engine):
    chat = [{"role": "user", "content": "Hi"}]
    tokens = engine.tokenizer.apply_chat_template(chat)
    reply = ask(engine, GREEDY, chat, apply_chat_template=True, return_num_input_tokens=True)
    assert texts(reply["text_output"]) == [run(engine, tokens).generated_text]
    assert reply["num_input_tokens"] == len(tokens)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"guided_json": SCHEMA}, '{"a": 1}'),
        ({"guided_decoding": json.dumps({"json": SCHEMA, "regex": None})}, '{"a": 1}'),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}}, '{"a": 1}'),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, '{"a": 1}'),
        ({"structured_outputs": {"choice": ['"潮"', "a\\b"]}}, r'"潮"|a\\b'),
        ({"structured_outputs": {"regex": "[0-9]{2}/[a-c]"}}, "[0-9]{2}/[a-c]"),
        ({"structured_outputs": {"grammar": 'start: "yes" "!"'}}, "yes!"),
    ],
)
def test_structured_outputs(engine, constraint, pattern):
    assert re.fullmatch(pattern, ask(engine, {"seed": 0, **constraint})["text_output"][0].decode())


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ("{", "sampling_parameters must be a JSON object"),
        ("[]", "sampling_parameters must be a JSON object"),
        (b"\xff", "sampling_parameters is not valid UTF-8"),
        (" " * (2**20 + 1), "sampling_parameters has 1048577 bytes"),
        ('{"temperature": NaN}', "temperature must"),
        ({"temperature": "warm"}, "temperature must"),
        ({"max_tokens": -1}, "max_tokens must"),
        ({"n": 129}, "n must"),
        ({"logprobs": -1}, "logprobs must"),
        ({"ignore_eos": "maybe"}, "ignore_eos must"),
        ({"stop": [1]}, "stop must"),
        ({"logit_bias": {"a": 1}}, "logit_bias must"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids has a token id outside"),
        ({"best_of": 2}, "best_of is supported only as 1"),
        ({"skip_special_tokens": False}, "skip_special_tokens is supported only as true"),
        ({"lora_name": ""}, "lora_name must not be empty"),
        ({"prompt_logprobs": 1}, "'prompt_logprobs' is not supported"),
        ({"guided_json": {"type": "colour"}}, "guided_json "),
        ({"guided_json": {}, "response_format": {"type": "text"}}, "guided_json and response_format"),
        ({"structured_outputs": {"json": {}, "regex": "a"}}, "structured_outputs must"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs "),
        ({"structured_outputs": '{"regex": "\\ud800"}'}, "structured_outputs is not valid Unicode"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_parameter_is_refused_by_name(engine, sampling, expected):
    assert expected in refusal(engine, "llm_generate", vllm_tensors(PROMPT, sampling))


def test_a_stream_cannot_include_the_prompt(engine):
    tensors = vllm_tensors(stream=True, exclude_input_in_output=False)
    assert refusal(engine, "llm_generate", tensors).startswith("exclude_input_in_output")
