import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from engine.chat import ReplyParser
from engine.chat.formats import REASONING_FORMATS, TOOL_FORMATS, has_channels
from engine.chat.parser import MAX_BROKEN_CALLS, Thinking
from engine.chat.tools import Tool
from tests.engine.chat import support
from tests.engine.chat.support import cut_up, runnable, tool, written

CALL_F = '<tool_call>\n{"name": "f", "arguments": {"a": "}\\"</tool_call>"}}\n</tool_call>'
F = ("f", '{"a": "}\\"</tool_call>"}')
TEXT, INT = {"type": "string"}, {"type": "integer"}
PROPERTIES = {"a": TEXT, "n": INT, "maybe": {"anyOf": [TEXT, {"type": "null"}]}, "on": {"type": "boolean"}}
TOOLS = {name: Tool(tool(name, **PROPERTIES), "tools") for name in "fg"}
LLAMA = {"name": "llama3"}


def parser_of(thinking=Thinking.MAYBE, name="hermes", names=("f", "g"), reasoning="think", **options):
    reasoning_format = REASONING_FORMATS[name if has_channels(name) else reasoning]
    return ReplyParser(TOOL_FORMATS[name], reasoning_format, {each: TOOLS[each] for each in names}, thinking, **options)


def parse(pieces, thinking=Thinking.MAYBE, name="hermes", finish_reason="stop", **options):
    return support.parse(parser_of(thinking, name, **options), pieces, finish_reason)


def harmony(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"


def xml(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


CUT, XML, HARMONY = {"finish_reason": "length"}, {"name": "qwen3_xml"}, {"name": "harmony"}
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
BOTH = [("f", '{"a": "x"}'), ("g", "{}")]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("<think>\nhm <b>\n</think>\n\nYes. ", {}, ("hm <b>", "Yes. ", [])),
        ("hm</think>Yes", {"thinking": Thinking.OPEN}, ("hm", "Yes", [])),
        ("<think>hm</think>Yes", {"thinking": Thinking.OPEN}, ("hm", "Yes", [])),
        (" more</think>Yes", {"thinking": Thinking.OPEN, "continues": True}, (" more", "Yes", [])),
        ("<think>cut </thi", {}, ("cut </thi", "", [])),
        (" Write <think>a</think>", {}, ("", " Write <think>a</think>", [])),
        ("<think>a</think>", {"thinking": Thinking.NEVER}, ("", "<think>a</think>", [])),
        ("[THINK]hm[/THINK]Yes", {"reasoning": "mistral"}, ("hm", "Yes", [])),
        ("<|channel>thought\nhm\n<channel|>Yes", {"reasoning": "gemma4"}, ("hm", "Yes", [])),
        (f"<think>{CALL_F}</think>", {}, (CALL_F, "", [])),
        (f"<think>{CALL_F}</think>{CALL_F}", {}, (CALL_F, "", [F])),
        (f"<think>Ask.\n{CALL_F}\n{CALL_F}", {}, ("Ask.", "", [F, F])),
        (f"Ask. {xml('g')}", XML | {"thinking": Thinking.OPEN}, ("Ask.", "", [("g", "{}")])),
        (f"<think>Say {CALL_F} or", CUT, (f"Say {CALL_F} or", "", [])),
        ("<think>Use <tool_call> now", {}, ("Use <tool_call> now", "", [])),
        (f"Wait.\n{CALL_F}\n{CALL_F}\n", {}, ("", "Wait.", [F, F])),
        (CALL_F, {"names": ()}, ("", CALL_F, [])),
        (CALL_F, {"names": ["g"]}, ("", CALL_F, [])),
        ('<tool_call>{"arguments": {"a": 1}, "name": "g"}</tool_call>', {}, ("", "", [("g", '{"a": 1}')])),
        ('<tool_call>{"name": "g", "arguments": {}, "id": "}"}</tool_call>a', {}, ("", "a", [("g", "{}")])),
        ('<tool_call>{"name": "g"}', {}, ("", "", [("g", "{}")])),
        ('<tool_call>{"name": "g", "arguments": "{\\"n\\": 1}"}', {}, ("", "", [("g", '{"n": 1}')])),
        ("<tool_call>{'name': 'g', 'arguments': {'on': True}}", {}, ("", "", [("g", '{"on": true}')])),
        ('<tool_call>{"name": "g", "arguments": {"a": "x\ny"}}', {}, ("", "", [("g", '{"a": "x\\u000ay"}')])),
        ('<tool_call>{"name": "g", "arguments": {"a": [1', CUT, ("", "", [("g", '{"a": [1')])),
        ('a <tool_call>{"name": "g', CUT, ("", 'a <tool_call>{"name": "g', [])),
        ('a <tool_call>{"name": "g', {}, ("", 'a <tool_call>{"name": "g', [])),
        ("<tool_call> is a tag", {}, ("", "<tool_call> is a tag", [])),
        ('{"name": "f", "parameters": {}}; {"name": "g"}', LLAMA, ("", "", [("f", "{}"), ("g", "{}")])),
        ('{"type": "function", "name": "f", "parameters": {}}', LLAMA, ("", "", [("f", "{}")])),
        (' {"name": "Ann", "parameters": {}} ', LLAMA, ("", ' {"name": "Ann", "parameters": {}} ', [])),
        ('Use {"name": "f"}', LLAMA, ("", 'Use {"name": "f"}', [])),
        (xml("f", a=" 12\n", n=12), XML, ("", "", [("f", '{"a": " 12\\n", "n": 12}')])),
        (xml("f", maybe="null", on="True"), XML, ("", "", [("f", '{"maybe": null, "on": true}')])),
        (xml("f", maybe=7, n="many", z=[1]), XML, ("", "", [("f", '{"maybe": "7", "n": "many", "z": [1]}')])),
        (xml("f", a="</parameter> ends it"), XML, ("", "", [("f", '{"a": "</parameter> ends it"}')])),
        ("<tool_call><function=f><parameter=a>x</parameter></function>", XML, ("", "", BOTH[:1])),
        ("<tool_call>\n<function=f>\n<parameter=a>\nx", XML | CUT, ("", "", [("f", '{"a": "x')])),
        ('[TOOL_CALLS]f[CALL_ID]a1[ARGS]{"a": "x"}[TOOL_CALLS]g[ARGS]{}', {"name": "mistral"}, ("", "", BOTH)),
        (
            '[TOOL_CALLS] [{"name": "f", "arguments": {"a": "x"}, "id": "1"}, {"name": "g", "arguments": {}}]',
            {"name": "mistral_json"},
            ("", "", BOTH),
        ),
        ('So functools[{"name": "g", "arguments": {}}]', {"name": "phi4_mini"}, ("", "So", BOTH[1:])),
        ("<|tool_call_start|>[f(a='x'), g()]<|tool_call_end|>Wait.", {"name": "lfm2"}, ("", "Wait.", BOTH)),
        (f"{THOUGHT}<|channel|>final<|message|>Yes.", HARMONY, ("Hm.", "Yes.", [])),
        (f"{THOUGHT}<|channel|>final<|message|>Yes.", HARMONY | {"names": ()}, ("Hm.", "Yes.", [])),
        (THOUGHT + harmony("f", '{"a": "x"}'), HARMONY, ("Hm.", "", BOTH[:1])),
        (
            f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{harmony('g', {})}<|call|>",
            HARMONY,
            ("", "Wait.", BOTH[1:]),
        ),
        (THOUGHT + harmony("h", "{}"), HARMONY, ("Hm.", harmony("h", "{}"), [])),
        (f"{THOUGHT}<|channel|>fi", HARMONY | CUT, ("Hm.", "", [])),
        ("No header.", HARMONY, ("", "No header.", [])),
        (" sea.", HARMONY | {"thinking": Thinking.NEVER}, ("", " sea.", [])),
    ],
)
def test_replies_whole_and_by_the_character(text, options, expected):
    assert parse([text], **options) == parse([*text], **options) == expected


def test_text_and_arguments_are_passed_on_as_they_come():
    parser = parser_of()
    assert parser.feed("<think>a b <").reasoning == "a b"
    assert parser.feed("/think>c <t").content == "c"
    assert parser.feed('ool_call>{"name": "f", "arguments": {"x').calls[0].arguments == '{"x'
    assert not parser.made_whole_calls
    assert parser.feed('": 1}').calls[0].arguments == '": 1}'
    assert parser.made_whole_calls
    assert parser_of(**XML).feed('<tool_call>\n<function=f>\n<parameter=a>\nx"').calls[0].arguments == '{"a": "x\\"'


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_broken_call_is_content_and_the_next_call_survives(name):
    text = written(name, ("f", {"a": "five"}), ("g", {"a": "next"}))
    closer = getattr(TOOL_FORMATS[name].arguments, "after_value", '<|"|>' if name == "gemma4" else '"')
    broken = [text.replace("five" + closer, "five", 1)]
    broken += [text.replace("five", 'five" inch')] if '": "five' in text else []
    for each in broken:
        _, content, calls = whole = parse([each], name=name)
        assert calls == [("g", '{"a": "next"}')] and "five" in content and "next" not in content, each
        assert runnable(parse([*each], name=name)) == runnable(whole)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_call_that_the_model_abandons_is_content(name):
    text = written(name, ("f", {"a": "five"})).partition("five")[0] + "five"
    _, content, calls = parse([text], name=name)
    assert calls == [] and content.endswith("five") and text.endswith(content)


def test_a_model_that_only_ever_starts_calls_is_given_up_on():
    broken = "<tool_call>\n<function=f>\n<parameter=a\n!"
    assert parse([broken * (MAX_BROKEN_CALLS - 1) + xml("g")], **XML)[2] == [("g", "{}")]
    text = broken * MAX_BROKEN_CALLS + xml("g")
    assert parse([text], **XML) == ("", text, []) and parse([text], Thinking.OPEN, **XML) == (text, "", [])


MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "f", "arguments": {', '{"name": "g"}']
SCRAPS = ["<", "</", "<t", "hink>", "ool_call>", "{", "}", '"', "\\", ";", " ", "\n", "é", '"name": "f"']


@st.composite
def damaged_replies(draw):
    """Real replies with pieces cut out, repeated and put in."""
    name = draw(st.sampled_from(list(TOOL_FORMATS)))
    reasoning = REASONING_FORMATS[name if has_channels(name) else "think"]
    calls = written(name, ("f", {"a": "x", "n": [1]}), ("g", {}))
    slices = st.tuples(st.integers(0, len(calls)), st.integers(0, len(calls))).map(lambda ends: calls[slice(*ends)])
    markers = [*reasoning.literals, *TOOL_FORMATS[name].literals, *MARKERS, *SCRAPS]
    prefixes = st.integers(0, len(calls)).map(lambda end: calls[:end])
    return name, "".join(draw(st.lists(st.just(calls) | prefixes | slices | st.sampled_from(markers), max_size=8)))


@settings(max_examples=300)
@given(damaged_replies(), st.sampled_from(Thinking), st.sampled_from(["stop", "length"]), st.data())
def test_any_chunking_gives_the_same_result_and_only_markup_is_dropped(reply, thinking, finish_reason, data):
    name, text = reply
    pieces = data.draw(cut_up(text))
    whole = parse([text], thinking, name, finish_reason)
    for chunks in (pieces, [*text, ""]):
        assert runnable(parse(chunks, thinking, name, finish_reason)) == runnable(whole)
    assert finish_reason == "length" or len(runnable(whole)[2]) == len(whole[2])
    _, content, calls = parse([text], Thinking.NEVER, name)
    assert calls or content == text or has_channels(name)


prose = st.lists(st.text(max_size=4) | st.sampled_from(MARKERS + SCRAPS), max_size=8).map("".join)


@given(prose.filter(lambda thought: "</think>" not in thought), prose, st.data())
def test_any_thought_is_set_apart_from_any_answer(thought, answer, data):
    reopened = "<think>" if thought.lstrip().startswith("<think>") else ""  # the first would count as the opener
    for thinking, opener in [(Thinking.MAYBE, "<think>"), (Thinking.OPEN, reopened)]:
        pieces = data.draw(cut_up(f"{opener}{thought}</think>{answer}"))
        assert parse(pieces, thinking, names=()) == (thought.strip(), answer.lstrip(), [])


texts = st.text() | st.sampled_from(MARKERS + SCRAPS)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.dictionaries(st.text("ab_", min_size=1), inner) | st.lists(inner),
    max_leaves=4,
)


@given(st.lists(st.dictionaries(texts, values, max_size=2), max_size=2), st.data())
def test_any_arguments_come_through_json_intact(arguments, data):
    for name, key, layout in [
        ("hermes", "arguments", "<tool_call>\n{}\n</tool_call>\n"),
        ("llama3", "parameters", "{}; "),
    ]:
        text = "".join(layout.format(json.dumps({"name": "f", key: each})) for each in arguments)
        _, content, calls = parse(data.draw(cut_up(text)), name=name)
        assert (content, [json.loads(each) for _, each in calls]) == ("", arguments)


arguments = st.fixed_dictionaries({}, optional={"a": texts, "n": st.integers(), "other": st.lists(values)})


@settings(max_examples=100)
@given(st.sampled_from(list(TOOL_FORMATS)), st.lists(arguments, min_size=1, max_size=2), st.integers(1, 40))
@example("qwen3_xml", [{"a": ""}, {"a": "\n"}], 1)
def test_any_arguments_come_through_any_format_intact(name, given_arguments, size):
    calls = [("f", each) for each in given_arguments]
    text = written(name, *calls)
    assert runnable(parse([text[i : i + size] for i in range(0, len(text), size)], name=name)) == ("", "", calls)
