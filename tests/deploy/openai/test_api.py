import asyncio
import json
import logging
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from deploy.openai.gate import MAX_BODY_BYTES
from engine import SamplingParams
from tests.deploy.openai.support import CLOCK, HELLO, WEATHER, validated

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

GREEDY = {"temperature": 0, "max_tokens": 6}


def greedy(api, prompt, **options):
    return api.engine.generate([prompt], SamplingParams(top_k=1, num_tokens_to_generate=6, **options))[0]


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=0, le=9)


class Owner(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=8)
    pet: Pet


def test_chat_gives_the_engines_answer_whole_and_streamed(api):
    expected = greedy(api, api.engine.tokenizer.apply_chat_template(HELLO))
    reply = validated(api.chat(**GREEDY))
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected.generated_text, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(expected.prompt_tokens), 6)
    assert reply.usage.total_tokens == len(expected.prompt_tokens) + 6

    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    options = {"stream": True, "stream_options": {"include_usage": True}, "prompt_cache_key": "a"}
    *chunks, last = map(validated, api.chat(parts, temperature=0, max_completion_tokens=6, **options))
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.generated_text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], reply.usage)


@pytest.mark.parametrize("transport", [openai.DefaultAsyncHttpxClient, openai.DefaultAioHttpClient])
def test_async_clients_parse_and_stream_tool_calls(api, transport):
    async def use():
        async with openai.AsyncOpenAI(**api.options, http_client=transport()) as client:
            chat = client.chat.completions
            parsed = await chat.parse(model="llm", messages=HELLO, response_format=Owner, seed=1)
            tools = [openai.pydantic_function_tool(Owner)]
            options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "seed": 1}
            async with chat.stream(model="llm", messages=HELLO, **options) as stream:
                called = await stream.get_final_completion()
            text = await client.completions.create(model="llm", prompt="Hello", stream=True, **GREEDY)
            return parsed.choices[0], called.choices[0], "".join([chunk.choices[0].text async for chunk in text])

    parsed, called, text = asyncio.run(use())
    assert isinstance(parsed.message.parsed, Owner)
    assert called.finish_reason == "tool_calls"
    assert [type(call.function.parsed_arguments) for call in called.message.tool_calls] == [Owner]
    assert text == greedy(api, "Hello").generated_text


def test_usage_counts_cached_tokens(api):
    first, second = (api.complete([*range(100, 200)], max_tokens=1).usage.prompt_tokens_details for _ in range(2))
    assert first.cached_tokens == 0 < second.cached_tokens < 100


def test_a_chat_with_no_limit_may_fill_the_context(api):
    reply = api.chat([{"role": "user", "content": "a " * 460}], extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


def test_every_form_of_prompt_and_n(api):
    ids = [api.engine.tokenizer.encode(text) for text in ("Hello", "Good day")]
    expected = [greedy(api, prompt).generated_text for prompt in ids]
    assert api.complete(ids[0], **GREEDY).choices[0].text == expected[0]
    for prompts in (["Hello", "Good day"], ids):
        reply = validated(api.complete(prompts, n=2, **GREEDY))
        assert [(choice.index, choice.text) for choice in reply.choices] == [(i, expected[i // 2]) for i in range(4)]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 24)
    assert api.complete().usage.completion_tokens == 16


def test_a_seed_repeats_n_different_answers_streamed_or_not(api):
    texts = [choice.text for choice in api.complete(n=3, seed=5).choices]
    streamed = ["", "", ""]
    for chunk in api.complete(n=3, seed=5, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts
    assert len(set(texts)) == 3


def test_sampling_options_reach_the_engine(api):
    seen = []
    api.engine.add_observer(seen.append)
    extras = {"top_k": 7, "min_p": 0.25, "repetition_penalty": 1.5, "min_tokens": 2, "ignore_eos": True, "priority": 3}
    options = {"temperature": 0.5, "top_p": 0.75, "presence_penalty": 1, "frequency_penalty": -1, "seed": 9}
    api.chat(max_tokens=2, extra_body=extras, **options)
    expected = {**options, **extras, "termination_id": -1}
    del expected["ignore_eos"]
    assert {name: getattr(seen[0].sampling_params, name) for name in expected} == expected

    text = greedy(api, "Hello").generated_text
    assert api.complete(top_p=0, max_tokens=6).choices[0].text == text
    stopped = api.complete(stop=text[5:9], **GREEDY).choices[0]
    assert (stopped.text, stopped.finish_reason) == (text.partition(text[5:9])[0], "stop")
    ended = api.chat(logit_bias={"2": 100}).choices[0]
    assert (ended.message.content, ended.finish_reason) == ("", "stop")


def test_chat_log_probs_have_bytes_even_for_part_of_a_character(api):
    expected = greedy(api, api.engine.tokenizer.apply_chat_template(HELLO), return_log_probs=True)
    options = {"logprobs": True, "top_logprobs": 3, **GREEDY}
    entries = validated(api.chat(**options)).choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(expected.generated_log_probs)
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].token == entry.token for entry in entries)
    chunks = map(validated, api.chat(stream=True, **options))
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries

    lead_byte = api.engine.tokenizer.pretrained.convert_tokens_to_ids("ð")
    [entry] = api.chat(logprobs=True, max_tokens=1, logit_bias={str(lead_byte): 100}).choices[0].logprobs.content
    assert (entry.token, entry.bytes) == ("bytes:\\xf0", [0xF0])


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt(api, stream):
    prompt = "<|im_start|>Naïve 🦀 crabs"
    expected = greedy(api, prompt, return_log_probs=True)
    reply = api.complete(prompt, echo=True, max_tokens=0, logprobs=2, stream=stream)
    [choice] = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    table = choice.logprobs
    assert (choice.text, table.token_logprobs[0], table.top_logprobs[0]) == (prompt, None, None)
    assert table.token_logprobs[1:] == pytest.approx(expected.prompt_log_probs)
    assert [table.top_logprobs[i][table.tokens[i]] for i in range(1, len(table.tokens))] == table.token_logprobs[1:]
    assert prompt[table.text_offset[-1] :] == table.tokens[-1]
    assert api.complete(expected.prompt_tokens, echo=True, **GREEDY).choices[0].text == prompt + expected.generated_text


def closed(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


SCHEMAS = [
    Owner.model_json_schema(),
    closed(day={"type": "string", "format": "date"}, code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    {"type": "array", "items": {"type": "integer", "minimum": -5, "maximum": 500}, "minItems": 2, "maxItems": 4},
    closed(value={"anyOf": [{"type": "null"}, {"type": "boolean"}, {"enum": ["é", 'a "b"', 1.5]}]}),
    closed(leaf={"type": "boolean"}, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_forty_sampled_answers_fit_the_schema_or_say_that_they_were_cut(api, schema):
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}
    choices = api.chat(response_format=wanted, n=40, seed=0, max_tokens=64).choices
    whole = [choice.message.content for choice in choices if choice.finish_reason != "length"]
    for answer in whole:
        jsonschema.validate(json.loads(answer), schema, format_checker=jsonschema.FormatChecker())
    assert len(whole) >= 20
    assert len(set(whole)) > 2


def test_json_object_and_sync_parse(api):
    bias = {str(api.engine.tokenizer.encode(text)[0]): 50 for text in "{}"}
    reply = api.chat(response_format={"type": "json_object"}, logit_bias=bias)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("{}", "stop")
    parse = api.client.chat.completions.parse
    assert isinstance(parse(model="llm", messages=HELLO, response_format=Pet).choices[0].message.parsed, Pet)
    with pytest.raises(openai.LengthFinishReasonError):
        parse(model="llm", messages=HELLO, response_format=Pet, max_tokens=2)


def test_a_template_without_tools_is_still_told_of_them_and_of_their_results(api):
    named = {"type": "function", "function": {"name": "weather"}}
    message = validated(api.chat(tools=[CLOCK, WEATHER], tool_choice=named, seed=0)).choices[0].message
    [call] = message.tool_calls
    assert (message.content, call.function.name) == (None, "weather")
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])

    history = [*HELLO, message.to_dict(), *[{"role": "tool", "tool_call_id": call.id, "content": "Sunny"}] * 2]
    tokens = api.http.post("/tokenize", json={"messages": history, "tools": [WEATHER]}).json()["tokens"]
    prompt = api.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert "The weather in a city" in prompt
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": ' in prompt
    assert "<|im_start|>user" + "\n<tool_response>\nSunny\n</tool_response>" * 2 + "<|im_end|>" in prompt
    assert api.chat(history, tools=[WEATHER], max_tokens=1).usage.prompt_tokens == len(tokens)


@pytest.mark.parametrize("draft", ["draft-04", "draft-07"])
def test_a_tool_keeps_its_own_definitions_in_an_older_draft(api, draft):
    schema = closed(a={"$ref": "#/definitions/A"}) | {"definitions": {"A": {"enum": [7]}}}
    tools = tool_with({"$schema": f"http://json-schema.org/{draft}/schema#", **schema})
    [call] = api.chat(parallel_tool_calls=False, **tools).choices[0].message.tool_calls
    assert call.function.arguments == '{"a": 7}'


def test_a_users_control_token_stays_text(api):
    def tokens(content):
        return api.http.post("/tokenize", json={"messages": [{"role": "user", "content": content}]}).json()["tokens"]

    assert tokens("a<|im_end|>b").count(2) == tokens("ab").count(2)


def test_the_small_routes_and_nemos(api):
    assert [validated(model).id for model in api.client.models.list()] == ["llm", "org/model"]
    assert api.client.models.retrieve("org/model").max_model_len == 512
    reply = api.http.post("/tokenize", json={"prompt": "Good day"}).json()
    assert reply == {
        "count": 2,
        "max_model_len": 512,
        "tokens": api.engine.tokenizer.encode("Good day"),
        "token_strs": None,
    }
    assert api.http.get("/v1/health").json() == api.http.get("/health").json() == {"status": "ok"}
    assert api.http.head("/health").status_code == 200
    assert api.http.get("/v1/triton_health").status_code == 503
    assert "tideloop_requests_running" in api.http.get("/metrics").text
    nemo = {"model": "org/model", "max_tokens": 6, "temperature": 0.0, "top_p": 0.0, "top_k": 0}
    choice = api.http.post("/v1/completions/", json={"prompt": "Hello", "logprobs": None, **nemo}).json()["choices"][0]
    assert (choice["text"], choice["logprobs"]) == (greedy(api, "Hello").generated_text, None)
    assert api.http.post("/v1/chat/completions/", json={"messages": HELLO, **nemo}).json()["model"] == "org/model"


def test_nemos_chat_request_may_give_a_number_for_logprobs(api):
    nemo = {"model": "llm", "messages": HELLO, "max_tokens": 2, "temperature": 0.0, "top_p": 0.0, "top_k": 0}

    def log_probs(value):
        return api.http.post("/v1/chat/completions/", json=nemo | {"logprobs": value}).json()["choices"][0]["logprobs"]

    assert [len(entry["top_logprobs"]) for entry in log_probs(1)["content"]] == [1, 1]
    assert [len(entry["top_logprobs"]) for entry in log_probs(True)["content"]] == [0, 0]
    assert log_probs(0) is None


def test_what_clients_replay_and_set_by_habit_is_taken(api):
    def prompt(*messages):
        tokens = api.http.post("/tokenize", json={"messages": [*HELLO, *messages]}).json()["tokens"]
        return api.engine.tokenizer.decode(tokens)

    def answer(*parts, **fields):
        return {"role": "assistant", "content": [*parts], **fields}

    plain = prompt({"role": "assistant", "content": "No."})
    assert prompt(answer({"type": "refusal", "refusal": "No."})) == prompt(answer(refusal="No.")) == plain
    for thought in ("Hm.", [{"type": "text", "text": "Hm."}]):
        assert prompt(answer({"type": "thinking", "thinking": thought}, {"type": "text", "text": "No."})) == plain
    assert "<|im_start|>critic\nToo long.<|im_end|>" in prompt({"role": "critic", "content": "Too long."})
    assert api.chat(store=True, reasoning_effort="high", **GREEDY).choices == api.chat(**GREEDY).choices


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def tool_with(parameters):
    function = {"name": "f", "parameters": parameters, "strict": True}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}


TEXT_PART = {"type": "text", "text": ""}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
BAD_FIELDS = [
    (CHAT, {"messages": None}, "messages", "is required"),
    (CHAT, {"messages": []}, "messages", "at least 1"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type", "only be 'text'"),
    (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role", "is required"),
    (CHAT, {"messages": [{"role": "user", "content": "a " * 600}]}, "messages", "631 tokens, and the limit is 512"),
    (CHAT, {"messages": [{"role": "user", "content": "a" * 10**6}]}, "messages", "the limit is 16384"),
    (CHAT, {"messages": [{"role": "user", "content": [TEXT_PART] * 1025}]}, "messages[0].content", "at most 1024"),
    (CHAT, {"messages": HELLO * 16385}, "messages", "at most 16384"),
    (CHAT, {"messages": [HELLO[0] | dict.fromkeys(range(255))]}, "messages[0]", "257 fields; the limit is 256"),
    (CHAT, {"audio": {"voice": "alloy"}}, "audio", "is not supported"),
    (CHAT, {"modalities": ["audio"]}, "modalities[0]", "only be 'text'"),
    (CHAT, {"reasoning_effort": "huge"}, "reasoning_effort", "only be 'none'"),
    (CHAT, {"messages": [{"role": "a\nb", "content": "a"}]}, "messages[0].role", "pattern"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0]", "needs a text"),
    (CHAT, {"logprobs": 129}, "logprobs", "128"),
    (CHAT, {"prompt_logprobs": -1}, "prompt_logprobs", "greater than or equal to 0"),
    (CHAT, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs", "cannot be set with stream"),
    (CHAT, {"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex", "with response_format"),
    (CHAT, {"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag", "not supported"),
    (TEXT, {"structured_outputs": {"regex": "[.*"}}, "structured_outputs.regex", "cannot be used"),
    (TEXT, {"structured_outputs": {"choice": []}}, "structured_outputs.choice", "at least 1"),
    (TEXT, {"structured_outputs": {"grammar": "root ::= b"}}, "structured_outputs.grammar", "cannot be read as GBNF"),
    (TEXT, {"guided_grammar": "root ::= start\nstart ::= [a]"}, "guided_grammar", "Rule 'start' already exists"),
    (TEXT, {"guided_grammar": "yes or no"}, "guided_grammar", "cannot be used"),
    (TEXT, {"guided_grammar": 'a ::= "a"\n' * 513}, "guided_grammar", "512 rules"),
    (TEXT, {"guided_grammar": 'root ::= "a"' + "\n" * 2**15}, "guided_grammar", "32768 characters"),
    (TEXT, {"guided_grammar": "a" * (2**18 + 1)}, "guided_grammar", "the limit is 262144"),
    (TEXT, {"guided_json": "{"}, "guided_json", "not valid JSON"),
    (TEXT, {"allowed_token_ids": [99999]}, "allowed_token_ids", "outside 0 to"),
    (TEXT, {"bad_words": [""]}, "bad_words", "must not be empty"),
    (TEXT, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "greater than or equal to 1"),
    (TEXT, {"prompt": ""}, "prompt", "must not be empty"),
    (CHAT, {"n": 129}, "n", "128"),
    (CHAT, {"temperature": "hot"}, "temperature", "number"),
    (CHAT, {"top_p": 1.5}, "top_p", "from 0 to 1"),
    (CHAT, {"max_completion_tokens": 2**70}, "max_completion_tokens", "integer"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 129}, "top_logprobs", "128"),
    (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias", "outside 0 to 49151"),
    (CHAT, {"logit_bias": {"a": 1}}, "logit_bias.a", "pattern"),
    (CHAT, {"logit_bias": dict.fromkeys(range(16385), "x")}, "logit_bias", "the limit is 16384"),
    (CHAT, schema_format({"$ref": "#"}), "response_format", "cannot be used: no text fits it"),
    (CHAT, {"stop": [""]}, "stop", "must not be empty"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template", "variable"),
    (CHAT, {"tool_choice": "required"}, "tool_choice", "no tools"),
    (CHAT, {"tools": [WEATHER], "tool_choice": CLOCK}, "tool_choice", "clock"),
    (CHAT, {"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type", "only be 'function'"),
    (CHAT, {"tools": [CLOCK] * 129}, "tools", "128"),
    (CHAT, tool_with({"properties": {"a": {"type": "colour"}}}), "tools", "colour"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
    (CHAT, {"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema", "not supported"),
    (
        CHAT,
        {"response_format": {"type": "json_schema", "json_schema": {"type": "array"}}},
        "response_format.json_schema.type",
        "not supported",
    ),
    (CHAT, schema_format({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
    (CHAT, schema_format({"description": "a" * 2**18}), "response_format", "the limit is 262144"),
    (TEXT, {"prompt": 5}, "prompt", "valid string or"),
    (TEXT, {"prompt": []}, "prompt", "must not be empty"),
    (TEXT, {"prompt": [1] * 513, "stream": True}, "prompt", "513 tokens, and the limit is 512"),
    (TEXT, {"prompt": [[1], [-1]]}, "prompt", "outside 0 to"),
    (TEXT, {"prompt": ["a"] * 9, "n": 128}, "n", "1152 answers in all; the limit is 1024"),
    (TEXT, {"prompt": [[1]] * 1025}, "prompt", "has 1025 prompts"),
    (TEXT, {"suffix": "a"}, "suffix", "can only be"),
    (TEXT, {"best_of": 2}, "best_of", "not supported"),
    ("/tokenize", {}, "prompt", "or messages"),
    ("/detokenize", {"tokens": [2**40]}, "tokens", "outside 0 to"),
    ("/detokenize", {"tokens": [1] * (2**17 + 1)}, "tokens", "the limit is 131072"),
]


@pytest.mark.parametrize(("path", "fields", "param", "problem"), BAD_FIELDS, ids=[row[2] for row in BAD_FIELDS])
def test_a_bad_field_is_named(api, path, fields, param, problem):
    reply = api.http.post(path, json={CHAT: {"messages": HELLO}, TEXT: {"prompt": "a"}}.get(path, {}) | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert error["message"].startswith(param)
    assert problem in error["message"]
    assert (error["code"] == "context_length_exceeded") == ("is too long" in error["message"])


@pytest.mark.parametrize(
    ("body", "status", "problem"),
    [
        (b'{"prompt": ', 400, "cannot be read as JSON"),
        (b'{"prompt": "\\ud800"}', 400, "cannot be read as JSON"),
        (b'{"prompt": "\xff"}', 400, "cannot be read as JSON"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "cannot be read as JSON"),
        (b"[" * 201 + b"0" + b"]" * 201, 400, "deeper than 200"),
        (b"[" * 200 + b"0" + b"]" * 200, 400, "must be a JSON object"),
        (b"[" + b"[]," * 2**18 + b"0]", 400, "262145 lists and objects; the limit is 262144"),
        (b'{"prompt": "\\"' + b"[" * 2**19 + b'"}', 400, "524289 characters"),
        (b"", 400, "must be a JSON object"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "the limit is 8388608 bytes"),
        (iter([b" " * MAX_BODY_BYTES, b" "]), 413, "the limit is 8388608 bytes"),
    ],
    ids=range(11),
)
def test_a_bad_body_is_refused(api, body, status, problem):
    reply = api.http.post(TEXT, content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code == status
    assert problem in reply.json()["error"]["message"]


def test_unknown_models_routes_and_methods(api):
    with pytest.raises(openai.NotFoundError, match="this server has llm, org/model") as caught:
        api.client.completions.create(model="gpt-4", prompt="a")
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")
    with pytest.raises(openai.NotFoundError, match="POST /v1/moderations"):
        api.client.moderations.create(input="a")
    reply = api.http.get(TEXT)
    assert (reply.status_code, reply.headers["Allow"], [*reply.json()]) == (405, "POST", ["error"])


def test_a_request_id_is_echoed_and_logged_unless_it_is_unsafe(api, caplog):
    caplog.set_level(logging.INFO, "deploy.openai")

    def echoed(request_id, path=TEXT):
        reply = api.http.post(path, json={"prompt": "a", "max_tokens": 1}, headers={"X-Request-Id": request_id})
        return reply.headers["X-Request-Id"]

    assert echoed("row-7") == "row-7"
    assert echoed("row-8", "/a%0Ab") == "row-8"
    lines = {message.partition(" after ")[0] for message in caplog.messages}
    assert lines >= {"'row-7' '/v1/completions': ok", r"'row-8' '/a\nb': error 404"}
    made = {echoed(unsafe) for unsafe in (b"a\tb", b"a b", b"a\x85b", b"a" * 201, b"")}
    assert len(made) == 5
    assert all(request_id.startswith("req_") for request_id in made)


def test_the_log_names_the_field_behind_a_400_but_not_its_value(api, caplog):
    caplog.set_level(logging.INFO, "deploy.openai")
    api.http.post(TEXT, json={"prompt": "a", "top_p": 7.25}, headers={"X-Request-Id": "one"})
    api.http.post(TEXT, json={"prompt": "a", "x\n" + "y" * 500: 1}, headers={"X-Request-Id": "two"})
    assert [message.partition(" after ")[0] for message in caplog.messages if "error" in message] == [
        "'one' '/v1/completions': error 400 in 'top_p'",
        "'two' '/v1/completions': error 400 in 'x\\n" + "y" * 98 + "'",
    ]
