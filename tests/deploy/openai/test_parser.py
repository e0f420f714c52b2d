import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deploy.openai.dialect import Dialect, Thinking
from deploy.openai.parser import AnswerParser

HERMES, LLAMA = Dialect.HERMES, Dialect.LLAMA
CALL_F = '<tool_call>\n{"name": "f", "arguments": {"a": "}\\"</tool_call>"}}\n</tool_call>'
F = ("f", '{"a": "}\\"</tool_call>"}')


def parse(pieces, thinking=Thinking.MAYBE, dialect=HERMES, names=("f", "g")):
    """Reasoning, content and calls, put together as a client would."""
    parser = AnswerParser(thinking, dialect, names)
    parts = [parser.feed(piece, last=index == len(pieces) - 1) for index, piece in enumerate(pieces)]
    calls = []
    for call in (call for part in parts for call in part.calls):
        name, arguments = calls.pop() if call.name is None else (call.name, "")
        assert call.index == len(calls)
        calls.append((name, arguments + call.arguments))
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("<think>\nhm <b>\n</think>\n\nYes. ", {}, ("hm <b>", "Yes. ", [])),
        ("hm</think>Yes", {"thinking": Thinking.OPEN}, ("hm", "Yes", [])),
        ("<think>cut </thi", {}, ("cut </thi", "", [])),
        (" Write <think>a</think>", {}, ("", " Write <think>a</think>", [])),
        ("<think>a</think>", {"thinking": Thinking.NEVER}, ("", "<think>a</think>", [])),
        (f"<think>{CALL_F}</think>", {}, (CALL_F, "", [])),
        (f"Wait.\n{CALL_F}\n{CALL_F}\n", {}, ("", "Wait.", [F, F])),
        (CALL_F, {"names": ()}, ("", CALL_F, [])),
        (CALL_F, {"names": ["g"]}, ("", CALL_F, [])),
        ('<tool_call>{"arguments": {"a": 1}, "name": "g"}</tool_call>', {}, ("", "", [("g", '{"a": 1}')])),
        ('<tool_call>{"name": "g", "arguments": {}, "id": "}"}</tool_call>a', {}, ("", "a", [("g", "{}")])),
        ('<tool_call>{"name": "g"}', {}, ("", "", [("g", "{}")])),
        ('<tool_call>{"name": "g", "arguments": {"a": [1', {}, ("", "", [("g", '{"a": [1')])),
        ('a <tool_call>{"name": "g', {}, ("", 'a <tool_call>{"name": "g', [])),
        ("<tool_call> is a tag", {}, ("", "<tool_call> is a tag", [])),
        ('{"name": "f", "parameters": {}}; {"name": "g"}', {"dialect": LLAMA}, ("", "", [("f", "{}"), ("g", "{}")])),
        ('{"type": "function", "name": "f", "parameters": {}}', {"dialect": LLAMA}, ("", "", [("f", "{}")])),
        (' {"name": "Ann", "parameters": {}} ', {"dialect": LLAMA}, ("", ' {"name": "Ann", "parameters": {}} ', [])),
        ('Use {"name": "f"}', {"dialect": LLAMA}, ("", 'Use {"name": "f"}', [])),
    ],
)
def test_answers_whole_and_by_the_character(text, options, expected):
    assert parse([text], **options) == parse([*text], **options) == expected


def test_text_and_arguments_are_passed_on_as_they_come():
    parser = AnswerParser(Thinking.MAYBE, HERMES, ["f"])
    assert parser.feed("<think>a b <").reasoning == "a b"
    assert parser.feed("/think>c <t").content == "c"
    assert parser.feed('ool_call>{"name": "f", "arguments": {"x').calls[0].arguments == '{"x'
    assert not parser.made_whole_calls
    assert parser.feed('": 1}').calls[0].arguments == '": 1}'
    assert parser.made_whole_calls


MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "f", "arguments": {', '{"name": "g"}']
SCRAPS = ["<", "</", "<t", "hink>", "ool_call>", "{", "}", '"', "\\", ";", " ", "\n", "é", '"name": "f"']


@st.composite
def cut_up(draw, text):
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=12)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(MARKERS + SCRAPS), max_size=16).map("".join), st.data())
def test_any_chunking_gives_the_same_result_and_only_markup_is_dropped(text, data):
    pieces = data.draw(cut_up(text))
    for thinking in Thinking:
        for dialect in Dialect:
            whole = parse([text], thinking, dialect)
            assert parse(pieces, thinking, dialect) == parse([*text, ""], thinking, dialect) == whole
    _, content, calls = parse(pieces, Thinking.NEVER)
    assert calls or content == text


prose = st.lists(st.text(max_size=4) | st.sampled_from(MARKERS + SCRAPS), max_size=8).map("".join)


@given(prose.filter(lambda thought: "</think>" not in thought), prose, st.data())
def test_any_thought_is_set_apart_from_any_answer(thought, answer, data):
    for thinking, opener in [(Thinking.MAYBE, "<think>"), (Thinking.OPEN, "")]:
        pieces = data.draw(cut_up(f"{opener}{thought}</think>{answer}"))
        assert parse(pieces, thinking, names=()) == (thought.strip(), answer.lstrip(), [])


values = st.recursive(
    st.none() | st.integers() | st.text(), lambda inner: st.dictionaries(st.text(), inner), max_leaves=4
)


@given(st.lists(st.dictionaries(st.text() | st.sampled_from(MARKERS), values, max_size=2), max_size=2), st.data())
def test_any_arguments_come_through_intact(arguments, data):
    for dialect, layout in [(HERMES, "<tool_call>\n{}\n</tool_call>\n"), (LLAMA, "{}; ")]:
        text = "".join(layout.format(json.dumps({"name": "f", dialect.value: each})) for each in arguments)
        _, content, calls = parse(data.draw(cut_up(text)), dialect=dialect)
        assert (content, [json.loads(each) for _, each in calls]) == ("", arguments)
