"""`/v1/responses`, through the official client."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from deploy.openai.responses import store
from deploy.openai.responses.body import ResponsesBody
from deploy.openai.responses.job import response_job
from engine import StreamOutput
from tests.deploy.openai.support import CLOCK, HELLO, WEATHER, paused, serving, validated

GREEDY = {"temperature": 0, "max_output_tokens": 6}
TOOLS = [{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)]
CALL_WEATHER = {"tools": TOOLS, "tool_choice": {"type": "function", "name": "weather"}, "extra_body": {"seed": 0}}


def create(api, input="Hello", **options):
    return validated(api.client.responses.create(model="llm", input=input, **options))


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output], response.status


def both_ways(api, input="Hello", **options):
    """The plain response and the stream's event types, after checking that the events add up to the same."""
    events = [validated(each) for each in api.client.responses.create(model="llm", input=input, stream=True, **options)]
    assert [event.sequence_number for event in events] == [*range(len(events))]
    whole, streamed = create(api, input, **options), events[-1].response
    assert without_ids(streamed) == without_ids(whole)
    assert [event.item for event in events if event.type == "response.output_item.done"] == streamed.output
    for index, item in enumerate(streamed.output):
        own = [event for event in events if getattr(event, "item_id", None) == item.id]
        text = item.arguments if item.type == "function_call" else (item.content or item.summary)[0].text
        assert "".join(getattr(event, "delta", "") for event in own) == text
        assert {event.output_index for event in own} == {index}
    types = [event.type.removeprefix("response.") for event in events]
    return whole, [kind for kind, before in zip(types, [None, *types], strict=False) if kind != before]


def prompts_of(api):
    """The text of each prompt that runs from now on."""
    texts = []
    api.engine.add_observer(lambda result: texts.append(api.engine.tokenizer.decode(result.prompt_tokens)))
    return texts


def test_a_response_is_the_chats_answer(api):
    chat = api.chat([{"role": "system", "content": "Be brief."}, *HELLO], temperature=0, max_tokens=6)
    response, events = both_ways(api, instructions="Be brief.", metadata={"a": "b"}, **GREEDY)
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 6)
    assert (response.instructions, response.metadata, response.temperature) == ("Be brief.", {"a": "b"}, 0)
    assert events == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]
    empty, _ = both_ways(api, extra_body={"logit_bias": {"2": 100}})
    assert (empty.status, [item.type for item in empty.output], empty.output_text) == ("completed", ["message"], "")


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    tame: bool


def test_structured_output_with_the_clients_helpers(api):
    assert isinstance(api.client.responses.parse(model="llm", input="Hello", text_format=Pet).output_parsed, Pet)
    with api.client.responses.stream(model="llm", input="Hello", text_format=Pet) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Pet)
    bias = {str(api.engine.tokenizer.encode(text)[0]): 50 for text in "{}"}
    assert create(api, text={"format": {"type": "json_object"}}, extra_body={"logit_bias": bias}).output_text == "{}"


def test_log_probs_are_the_chats(api):
    expected = api.chat(logprobs=True, top_logprobs=2, temperature=0, max_tokens=6).choices[0].logprobs.content
    options = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, **GREEDY}
    response, _ = both_ways(api, **options)
    assert [entry.to_dict() for entry in response.output[0].content[0].logprobs] == [
        each.to_dict() for each in expected
    ]
    events = api.client.responses.create(model="llm", input="Hello", stream=True, **options)
    sent = [entry.logprob for event in events if event.type == "response.output_text.delta" for entry in event.logprobs]
    assert sent == [entry.logprob for entry in expected]


def test_a_tool_loop_gives_one_prompt_however_the_client_refers_to_the_call(api):
    first, events = both_ways(api, **CALL_WEATHER)
    [call] = first.output
    assert (first.status, call.type, call.name, call.status) == ("completed", "function_call", "weather", "completed")
    jsonschema.validate(json.loads(call.arguments), WEATHER["function"]["parameters"])
    assert events[2:-1] == [
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done")
    ]

    prompts, result = prompts_of(api), {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    create(api, [result], previous_response_id=first.id, tools=TOOLS, **GREEDY)
    for replayed in (call.to_dict(), {"type": "item_reference", "id": call.id}, {"id": call.id}):
        create(api, [*HELLO, replayed, result], tools=TOOLS, **GREEDY)
    called = {"id": call.call_id, "function": {"name": call.name, "arguments": call.arguments}}
    history = [
        {"role": "assistant", "tool_calls": [called]},
        {"role": "tool", "tool_call_id": call.call_id, "content": "Sunny"},
    ]
    api.chat([*HELLO, *history], tools=[WEATHER, CLOCK], max_tokens=1)
    assert prompts == [prompts[-1]] * 5 and "Sunny" in prompts[0]

    cut = create(api, **CALL_WEATHER, max_output_tokens=first.usage.output_tokens - 12)
    assert (cut.status, cut.output[-1].status) == ("incomplete", "incomplete")


def test_a_streamed_call_that_turns_out_broken_is_not_completed(api):
    body = ResponsesBody(input="?", tools=[{"type": "function", "name": "f"}], stream=True)
    reply = response_job(body, api.engine, "llm", store.ResponseStore()).reply
    start = '<tool_call>{"name": "f", "arguments": {"a": "5'
    texts = [start, '" inch"}}</tool_call>', start + '"}}</tool_call>', "Done."]
    events = [event for text in texts for event in reply.events({0: StreamOutput(text, [], [], [], None)})]
    items = [json.loads(event.partition(b"data: ")[2])["item"] for event in events if b"output_item.done" in event]
    assert [(item["type"], item["status"]) for item in items] == [
        ("function_call", "incomplete"),
        ("message", "completed"),
        ("function_call", "completed"),
    ]


def test_allowed_tools_narrow_the_choice(api):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "clock"}]}
    [call] = create(api, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False).output
    assert (call.name, call.arguments) == ("clock", "{}")


def test_a_thought_is_an_item_that_can_be_sent_back(thinking_api):
    api, tokenizer = thinking_api, thinking_api.engine.tokenizer
    close = tokenizer.pretrained.convert_tokens_to_ids("</think>")
    fields = {"allowed_token_ids": [269, close]}
    samples = api.chat(n=32, seed=0, max_tokens=6, temperature=2, extra_body=fields).choices
    seed, message = next(
        (each.index, each.message)
        for each in samples
        if getattr(each.message, "reasoning", None) and "the" in each.message.content
    )
    options = {"max_output_tokens": 6, "temperature": 2, "extra_body": fields | {"seed": seed}}
    response, events = both_ways(api, include=["message.output_text.logprobs"], **options)
    thought, answer = response.output
    assert (thought.content[0].text, response.output_text) == (message.reasoning, message.content)
    assert "reasoning_text.delta" in events
    assert len(answer.content[0].logprobs) == 6 - response.usage.output_tokens_details.reasoning_tokens

    summarized, events = both_ways(api, reasoning={"summary": "auto"}, **options)
    assert summarized.output[0].summary[0].text == message.reasoning and "reasoning_summary_text.delta" in events
    prompts = prompts_of(api)
    for earlier in (response, summarized):
        create(api, [*HELLO, *(item.to_dict() for item in earlier.output), *HELLO], **GREEDY)
    create(api, previous_response_id=response.id, **GREEDY)
    assert prompts == [prompts[0]] * 3 and message.reasoning in prompts[0].split("<think>")[1].split("</think>")[0]

    assert [item.type for item in create(api, **options | {"max_output_tokens": 1}).output] == ["reasoning"]
    assert [item.type for item in create(api, reasoning={"effort": "none"}, **GREEDY).output] == ["message"]


def test_turns_are_kept_without_their_instructions(api):
    first = create(api, "One", instructions="Be brief.", **GREEDY)
    second = create(api, "Two", previous_response_id=first.id, **GREEDY)
    prompts = prompts_of(api)
    create(
        api,
        [{"role": "user", "content": [{"type": "input_text", "text": "Three"}]}],
        instructions="Be kind.",
        previous_response_id=second.id,
        **GREEDY,
    )
    texts = ["Be kind.", "One", first.output_text, "Two", second.output_text, "Three"]
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    api.chat([{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)], max_tokens=1)
    assert prompts[0] == prompts[1]

    assert api.client.responses.retrieve(first.id) == first
    api.client.responses.delete(first.id)
    for gone in (first.id, create(api, store=False, **GREEDY).id):
        for use in (api.client.responses.retrieve, api.client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                use(gone)
        with pytest.raises(openai.BadRequestError, match="is not stored") as caught:
            create(api, previous_response_id=gone)
        assert (caught.value.param, caught.value.code) == ("previous_response_id", "previous_response_not_found")
    assert create(api, previous_response_id=second.id, **GREEDY).usage.input_tokens > second.usage.input_tokens


def test_the_store_forgets_what_was_used_least_recently(monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_RESPONSES", 3)
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 100)
    kept = store.ResponseStore()

    def add(name, size=10):
        kept.add(name, store.Stored(b"r", b"m" * (size - 2), {f"item {name}": b"i"}))

    def names():
        return "".join(name for name in "abcdef" if kept.item(f"item {name}"))

    for name in "abc":
        add(name)
    assert kept.get("a")
    add("d")
    assert names() == "acd"
    add("e", 101)
    assert names() == "acd"
    add("f", 90)
    assert names() == "df"


def test_references_cannot_make_a_small_request_huge(api):
    message = create(api, max_output_tokens=100, extra_body={"ignore_eos": True}).output[0]
    with pytest.raises(openai.BadRequestError, match="refers to have over 8388608 bytes"):
        create(api, [{"id": message.id}] * 16384)


def test_a_stream_that_fails_says_so_in_its_own_events(api):
    body = {"input": "a", "stream": True, "ignore_eos": True}
    with serving(api.engine) as own, own.http.stream("POST", "/v1/responses", json=body) as reply:
        with paused(api.engine):
            own.server.stop()
        names, data = zip(*(event.split("\n") for event in reply.read().decode().strip().split("\n\n")), strict=True)
    events = [json.loads(line.removeprefix("data: ")) for line in data]
    assert [f"event: {event['type']}" for event in events] == [*names]
    error, failed = events[-2:]
    assert error["message"] == error["error"]["message"] == "the server is shutting down"
    assert (error["type"], failed["type"], failed["response"]["status"]) == ("error", "response.failed", "failed")


IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
BAD_FIELDS = [
    ({"input": None}, "input", "is required"),
    ({"input": "a " * 600}, "input", "the limit is 512"),
    ({"input": [IMAGE]}, "input[0].content[0].type", "only be 'input_text'"),
    ({"input": [{"type": "web_search_call"}]}, "input[0]", "only be a message"),
    ({"input": [{"type": "function_call_output", "output": "a"}]}, "input[0].call_id", "is required"),
    ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id", "is not stored"),
    ({"tools": [{"type": "web_search"}]}, "tools[0].type", "only be 'function'"),
    ({"tools": TOOLS[:1], "tool_choice": {"type": "function", "name": "clock"}}, "tool_choice", "clock"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format", "must have a schema"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}, "text.format", "colour"),
    ({"max_output_tokens": 2**70}, "max_output_tokens", "integer"),
    ({"background": True}, "background", "can only be False"),
    ({"truncation": "auto"}, "truncation", "can only be 'disabled'"),
    ({"conversation": "conv_1"}, "conversation", "is not supported"),
    ({"n": 2}, "n", "is not supported"),
]


@pytest.mark.parametrize(("fields", "param", "problem"), BAD_FIELDS, ids=[row[1] for row in BAD_FIELDS])
def test_a_bad_field_is_named(api, fields, param, problem):
    reply = api.http.post("/v1/responses", json={"input": "a", "stream": True} | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert problem in error["message"]
