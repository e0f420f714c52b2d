"""Lark grammars for llguidance that hold a chat answer to its tools and its format, after any thinking."""

import json
from collections.abc import Sequence

from deploy.openai.bodies import ChatBody, Function, Schema, Tool
from deploy.openai.dialect import CALL_CLOSE, CALL_OPEN, LLAMA_CALL_OPEN, THINK_CLOSE, THINK_OPEN, Dialect, Thinking
from deploy.openai.template import ChatTemplate
from engine.schemas import JSON_LAYOUT
from engine.text.tokenizer import Tokenizer

_ANYTHING = "(?s:.*)"


def answer_grammar(body: ChatBody, tools: Sequence[Tool], template: ChatTemplate, thinking: Thinking) -> str | None:
    """None if the answer is free, or if the schema alone says it all."""
    must_call = body.tool_choice not in ("auto", "none")
    is_strict = any(tool.function.strict for tool in tools)
    has_format = body.answer_schema is not None
    holds_calls = tools and (must_call or is_strict or has_format or not body.parallel_tool_calls)
    if not holds_calls and not (has_format and thinking is not Thinking.NEVER):
        return None

    lark = _Lark(template.tokenizer)
    answers = [lark.json(body.answer_schema)] if body.answer_schema is not None and not must_call else []
    may_talk = not must_call and not has_format
    if tools:
        # A tool that is not strict may use keywords that llguidance cannot enforce.
        call = lark.json(_call_schema(tools, template.dialect), lenient=not is_strict, coerce_one_of=not is_strict)
        if template.dialect is Dialect.LLAMA:
            tag = lark.token(LLAMA_CALL_OPEN)
            answers += [f"{tag}? {call}" if tag else call, *([rf"/[^{{\s]{_ANYTHING}/"] if may_talk else [])]
        else:
            rest = rf'"\n" {call} "\n" {lark.marker(CALL_CLOSE)}'
            repeats = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
            more = rf' ("\n" {lark.marker(CALL_OPEN)} {rest})*' if repeats else ""
            opener = lark.text_through(CALL_OPEN) if may_talk else lark.marker(CALL_OPEN)
            answers += [f"{opener} {rest}{more}", *([lark.text_without(CALL_OPEN)] if may_talk else [])]

    start = f"({' | '.join(answers)})"
    if thinking is not Thinking.NEVER:
        thought = lark.text_through(THINK_CLOSE) + r" /[ \n]{1,4}/?"
        start = f"{thought} {start}" if thinking is Thinking.OPEN else f"({lark.marker(THINK_OPEN)} {thought})? {start}"
    return "\n".join([f"start: {start}", *lark.rules])


def _call_schema(tools: Sequence[Tool], dialect: Dialect) -> Schema:
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": tool.function.name}, dialect.value: _arguments(tool.function, index)},
            "required": ["name", dialect.value],
            "additionalProperties": False,
        }
        for index, tool in enumerate(tools)
    ]
    return {"anyOf": calls}


def _arguments(function: Function, index: int) -> Schema:
    # With an id of its own, its "#/$defs/..." still point into it. Draft 4 spells the key without a $.
    defaults: Schema = {"$id": f"urn:tool:{index}", "id": f"urn:tool:{index}", "type": "object"}
    if function.parameters.get("properties") is not None or not function.parameters:
        defaults["additionalProperties"] = False  # an invented argument would break the caller's function
    return defaults | function.parameters


class _Lark:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.rules: list[str] = []
        self._tokenizer = tokenizer

    def json(self, schema: Schema, **options: bool) -> str:
        return self._define("json", "%json " + json.dumps({"x-guidance": JSON_LAYOUT | options} | schema))

    def token(self, marker: str) -> str | None:
        """llguidance keeps added tokens apart from text: no string or pattern matches one."""
        token, vocabulary = self._tokenizer.pretrained.get_added_vocab().get(marker), self._tokenizer.vocabulary()
        return f"<[{token}]>" if token is not None and vocabulary and vocabulary.is_special_token(token) else None

    def marker(self, marker: str) -> str:
        return self.token(marker) or json.dumps(marker)

    def text_without(self, marker: str) -> str:
        return self._define("TEXT", f"/{_ANYTHING}/ & ~{_pattern(marker, then=_ANYTHING)}")

    def text_through(self, marker: str) -> str:
        """Up to the first marker. Where that is a token, spelling it out is barred, as the parser would take it."""
        if token := self.token(marker):
            return f"{self.text_without(marker)} {token}"
        return self._define("text", _pattern(marker), options="[lazy]")

    def _define(self, kind: str, expression: str, options: str = "") -> str:
        name = f"{kind}_{len(self.rules)}"
        self.rules.append(f"{name}{options}: {expression}")
        return name


def _pattern(marker: str, then: str = "") -> str:
    return "/" + _ANYTHING + marker.replace("/", r"\/") + then + "/"
