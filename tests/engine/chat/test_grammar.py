"""Whatever a reply's grammar allows, the parser reads as calls and answers that fit their schemas."""

import json

import pytest

from engine import InvalidRequestError, SamplingParams
from engine.chat import ChatRequest
from engine.chat.formats import REASONING_FORMATS, TOOL_FORMATS, has_channels
from engine.chat.grammar import MAX_FORCED_CALLS
from engine.chat.request import MAX_TOOLS
from engine.schemas import limits
from tests.engine.chat.support import ASK, MARKER, parse, template_of, tool, written
from tests.engine.schemas.examples import EMAIL, EXACT, part, record, validator
from tests.engine.schemas.support import draws, matcher_of

PLAIN = "{% for message in messages %}{{ message.content }}{% endfor %}{{ '<think>' if opened }}"
TEXT, INT = {"type": "string"}, {"type": "integer"}
BIG = 2**53 + 1


def template_for(name, as_tokens=True, reasoning="think"):
    reasoning = name if has_channels(name) else reasoning
    literals = [
        *TOOL_FORMATS[name].literals,
        *getattr(REASONING_FORMATS.get(reasoning), "literals", ()),
        "<|python_tag|>",
    ]
    special = tuple(sorted(set(MARKER.findall(" ".join(literals))))) if as_tokens else ("<|python_tag|>",)
    return template_of(PLAIN, special, tool_format=name, reasoning_format=reasoning)


class Reply:
    def __init__(self, template, json_schema=None, grammar=None, **fields):
        self.tokenizer = template.tokenizer
        self.prompt = template.prepare(ChatRequest(ASK, **fields))
        self.grammar = self.prompt.constrain(SamplingParams(json_schema=json_schema, grammar=grammar)).grammar

    def accepts(self, text):
        matcher = matcher_of(self.grammar, self.tokenizer.vocabulary())
        return matcher.consume_tokens(self.tokenizer.encode(text)) and matcher.is_accepting()

    def draws(self, count):
        texts = [self.tokenizer.decode(tokens) for tokens in draws(self.grammar, count, self.tokenizer.vocabulary())]
        assert texts
        return [parse(self.prompt.new_parser(), [text.removeprefix("<|python_tag|>")]) for text in texts]


def function(parameters, strict=False, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def forced(template, *tools):
    return Reply(template, tools=tools, tool_choice="required", parallel_tool_calls=False)


SHORT = TEXT | {"maxLength": 3}
RICH = record(
    city=SHORT | {"pattern": "^[A-Z]"},
    day=TEXT | {"format": "date"},
    id={"enum": [BIG, "none"]},
    inner=record(list={"type": "array", "items": SHORT, "minItems": 1, "maxItems": 2}, n=INT | {"maximum": -5}),
    note={"anyOf": [SHORT, {"type": "null"}]},
) | {"required": ["city", "day", "id", "inner"]}
FITTING = {"city": "Rio", "day": "2024-02-29", "id": BIG, "inner": {"list": ["a"], "n": -7}}


@pytest.mark.parametrize("as_tokens", [False, True], ids=["text", "tokens"])
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_strict_tool_holds_in_every_format(name, as_tokens):
    template, tools = template_for(name, as_tokens, "none"), [function(RICH, True), function({}, name="f2")]
    reply = Reply(template, tools=tools, tool_choice="required")
    assert reply.accepts(written(name, ("f", FITTING))) and reply.accepts(written(name, ("f2", {})))
    assert name in ("harmony", "llama3") or reply.accepts(written(name, ("f", FITTING), ("f2", {})))
    for wrong in ({"city": "rio"}, {"day": "2023-02-29"}, {"id": BIG - 1}, {"other": 1}):
        assert not reply.accepts(written(name, ("f", FITTING | wrong)))
    if as_tokens or not has_channels(name):  # a random thought would not spell out its end
        for _, content, calls in forced(template, tools[0]).draws(3):
            assert content == "" and len(calls) == 1
            validator(RICH).validate(json.loads(calls[0][1]))
    free = Reply(template, tools=tools)
    answer = REASONING_FORMATS[name].answer_header + "Hello" if has_channels(name) else "Hello"
    assert free.accepts(answer) and free.accepts(written(name, ("f", FITTING))) and not reply.accepts(answer)
    assert not free.accepts(written(name, ("f", FITTING | {"id": 1})))


ROOTS = ["allOf", "anyOf", "oneOf", "oneOf required", "tagged union", "draft-07 root $ref", "repeated $id", "pydantic"]
ROOTS += ["patternProperties", "large enum", "zod's pointers and optionals", "zod's record"]


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "gemma4", "lfm2"])
def test_tools_take_schemas_as_generators_write_them(name):
    for schema, allowed, barred in map(EXACT.get, ROOTS):
        # Twice, as tools share ids and the names of definitions.
        reply = forced(template_for(name, reasoning="none"), function(schema, True), function(schema, name="g"))
        assert [value for value in allowed + barred if reply.accepts(written(name, ("f", value)))] == allowed
        assert all(reply.accepts(written(name, ("g", value))) for value in allowed)


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "gemma4"])
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(name):
    schema = part(
        email=TEXT | {"pattern": EMAIL}, id=INT | {"minimum": 1, "maximum": 2**63 - 1}, word={"pattern": r"\bx"}
    )
    template, strict = template_for(name), function(record(a=INT), True, "g")
    reply, fitting = forced(template, function(schema), strict), {"email": "a@b.org", "id": 2**63 - 1, "word": "a x"}
    wrongs = [{}, {"email": "a"}, {"id": 2**63}, {"id": 0}, {"word": "y"}]
    assert [wrong for wrong in wrongs if reply.accepts(written(name, ("f", fitting | wrong)))] == [{}]
    with pytest.raises(InvalidRequestError, match=r"^tools cannot be used: in the schema of f, pattern .* \(\?!"):
        forced(template, function(schema, True))


def test_the_most_tools_with_ten_arguments_each_fit_in_a_grammar():
    tools = [tool(f"f{i}", **{f"argument_{j}": INT if j % 2 else TEXT for j in range(10)}) for i in range(MAX_TOOLS)]
    reply = Reply(template_for("qwen3_xml"), tools=tools, tool_choice="required")
    assert reply.accepts(written("qwen3_xml", ("f127", {"argument_8": "a", "argument_9": 1})))


@pytest.mark.parametrize("choice", ["required", function({})])
def test_tools_with_one_name_are_alternatives(choice):
    template = template_for("hermes")
    reply = Reply(template, tools=[function(record(a=INT)), function(record(b=INT))], tool_choice=choice)
    assert [key for key in "abc" if reply.accepts(written("hermes", ("f", {key: 1})))] == ["a", "b"]
    assert template.tokenizer.decode(reply.prompt.tokens).count('"name": "f"') == 2


def test_a_parser_does_none_of_the_slow_work_on_a_schema(monkeypatch):
    prompt = template_for("qwen3_xml").prepare(ChatRequest(ASK, [tool("f", a=TEXT)]))
    monkeypatch.setattr(limits, "MAX_SECONDS", -1)
    assert parse(prompt.new_parser(), [written("qwen3_xml", ("f", {"a": "12"}))])[2] == [("f", '{"a": "12"}')]


@pytest.mark.parametrize("name", ["qwen3_xml", "glm47"])
def test_a_strict_tools_unmarked_value_is_a_string_unless_it_fits_another_type(name):
    either = {"anyOf": [TEXT, INT | {"minimum": 0}, {"type": "array", "items": record(n=INT), "maxItems": 1}]}
    reply = forced(template_for(name, reasoning="none"), function(record(a=either), True))
    fitting, others = ["1 Main St", 1, [{"n": 1}]], [-1, [{}], [{"n": "x"}], [{"n": 1}] * 2]
    for value, expected in zip(fitting + others, [*fitting, *map(json.dumps, others)], strict=True):
        assert reply.accepts(text := written(name, ("f", {"a": value})))
        assert parse(reply.prompt.new_parser(), [text])[2] == [("f", json.dumps({"a": expected}))]


@pytest.mark.parametrize(
    "options",
    [
        {"parallel_tool_calls": "no"},
        {"add_generation_prompt": 0},
        {"continue_final_message": "false"},
        {"chat_template_kwargs": 5},
        {"chat_template_kwargs": {1: 2}},
        {"tools": [{"type": "web_search", "name": "f"}]},
        {"tools": [{"name": "f", "input_schema": record(a=INT)}]},
        {"tools": [function(record(a={"const": float("inf")}))], "tool_choice": "required"},
    ],
)
def test_an_option_that_would_be_misread_is_refused_by_name(options):
    with pytest.raises(InvalidRequestError, match=f"^{next(iter(options))}"):
        Reply(template_for("hermes"), **options)


def test_forced_calls_can_stop_after_a_newline_and_are_bounded():
    reply = Reply(template_for("hermes"), tools=[tool("f")], tool_choice="required")
    one = written("hermes", ("f", {}))
    assert reply.accepts(one + "\n") and reply.accepts("\n".join([one] * MAX_FORCED_CALLS))
    assert not reply.accepts("\n".join([one] * (MAX_FORCED_CALLS + 1)))


def test_another_tool_format_goes_inside_the_answer_of_a_model_with_channels():
    template = template_of(f"{{# <|start|>assistant{FINAL}<|end|> #}}{PLAIN}", tool_format="hermes")
    reply, text = forced(template, WEATHER), ANALYSIS + FINAL + CALL
    assert reply.accepts(text) and parse(reply.prompt.new_parser(), [text]) == (
        "a",
        "",
        [("weather", '{"city": "Oslo"}')],
    )


PARAMETERS = {"type": "object", "properties": {"city": TEXT | {"maxLength": 12}}, "required": ["city"]}
WEATHER = function(PARAMETERS, name="weather")
TOOLS = [WEATHER, function({}, name="clock")]
STRICT = [function(PARAMETERS, True, "weather")]
LOOSE = [function(PARAMETERS | {"not": {"const": 1}}, name="weather")]
CALL, BARE = (written(name, ("weather", {"city": "Oslo"})) for name in ("hermes", "llama3"))
YES_OR_NO, NO = record(no={"type": "boolean"}), '{"no": true}'
OPENED = {"chat_template_kwargs": {"opened": True}}
ANALYSIS, FINAL = "<|channel|>analysis<|message|>a<|end|><|start|>assistant", "<|channel|>final<|message|>"
GRAMMARS = [
    ("hermes", {"json_schema": YES_OR_NO}, [NO, f"<think>a</think>\n\n{NO}"], ["a", "<think>a</think>b"]),
    ("hermes", {"json_schema": YES_OR_NO, **OPENED}, [f"a</think>{NO}"], [NO, f"a</think>b</think>{NO}"]),
    ("hermes", {"grammar": "start: /[0-9]+/ // digits", **OPENED}, ["a</think>12"], ["12", "a</think>b"]),
    (
        "hermes",
        {"tools": LOOSE, "tool_choice": "required"},
        [CALL, f"<think>a</think>{CALL}\n{CALL}"],
        ["", f"a{CALL}", CALL.replace("city", "town"), CALL.replace("weather", "clock")],
    ),
    ("hermes", {"tools": TOOLS, "tool_choice": WEATHER}, [CALL], [f"{CALL}\n{CALL}"]),
    ("hermes", {"tools": STRICT}, ["a", CALL, f"<think>a</think>b\n{CALL}"], [CALL.replace('"Oslo"', "1")]),
    ("hermes", {"tools": TOOLS, "json_schema": YES_OR_NO}, [NO, CALL], ["a"]),
    ("llama3", {"tools": TOOLS, "tool_choice": "required"}, [BARE, f"<|python_tag|>{BARE}"], ["a", CALL]),
    ("llama3", {"tools": STRICT}, ["a {}", BARE], [BARE.replace('"Oslo"', "1")]),
    ("llama3", {"tools": TOOLS, "json_schema": YES_OR_NO}, [NO, BARE], ["a"]),
    ("harmony", {"json_schema": YES_OR_NO}, [FINAL + NO, ANALYSIS + FINAL + NO], [NO, FINAL + "a"]),
]


@pytest.mark.parametrize("as_tokens", [False, True], ids=["text", "tokens"])
@pytest.mark.parametrize(("name", "fields", "allowed", "barred"), GRAMMARS)
def test_what_each_grammar_allows(as_tokens, name, fields, allowed, barred):
    reply = Reply(template_for(name, as_tokens), **fields)
    assert [text for text in allowed + barred if reply.accepts(text)] == allowed
