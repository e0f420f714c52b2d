"""The grammar that holds a reply to its tools and to the answer's format, after any thinking."""

import re
from collections.abc import Mapping
from typing import Any

from engine.chat.dialect import Dialect
from engine.chat.formats import Channels, ThoughtTags
from engine.chat.parser import Thinking
from engine.chat.request import ChatRequest
from engine.chat.tools import Tool
from engine.errors import InvalidRequestError
from engine.schemas import Lark, SchemaError
from engine.schemas.grammar import answer_rule
from engine.schemas.lark import either, regex
from engine.schemas.limits import time_limit
from engine.schemas.patterns import ANYTHING

MAX_FORCED_CALLS = 16
_GAP = r"/[ \n]{1,4}/?"


class ReplyGrammar:
    def __init__(self, dialect: Dialect, request: ChatRequest, tools: list[Tool], thinking: Thinking) -> None:
        self._lark = Lark(dialect.split)
        self._dialect = dialect
        self._layout = dialect.tool_format
        self._request = request
        self._tools = tools
        self._thinking = thinking

    def write(self, schema: dict[str, Any] | None, grammar: str | None) -> str:
        """The answer is free text without either."""
        formatted = None
        if schema is not None and not self._request.must_call:
            try:
                formatted = answer_rule(self._lark, schema)
            except SchemaError as error:
                raise InvalidRequestError("json_schema", f"cannot be used: {error}") from None
        elif grammar is not None and not self._request.must_call:
            formatted = self._lark.define("answer", f"%lark {{\n{grammar}\n}}")
        if isinstance(reasoning := self._dialect.reasoning_format, Channels):
            return self._lark.grammar(self._messages(reasoning, formatted))
        return self._lark.grammar(f"{self._thought(reasoning)} {self._answer(formatted)}")

    def _thought(self, tags: ThoughtTags | None) -> str:
        if tags is None or self._thinking is Thinking.NEVER:
            return ""
        rest = f"{self._lark.text_then(self._lark.text(without=[tags.close]), tags.close)} {_GAP}"
        return rest if self._thinking is Thinking.OPEN else f"({self._lark.literal(tags.open)} {rest})?"

    def _answer(self, formatted: str | None) -> str:
        lark, layout = self._lark, self._layout
        options = [formatted] if formatted else []
        if not self._tools:
            return either(options)
        allows_text = formatted is None and not self._request.must_call
        if not layout.triggers:
            tag = self._dialect.split(layout.hidden_opener or "")
            opener = f"<[{tag[0]}]>? " if tag and isinstance(tag[0], int) else ""
            options += [opener + self._call(), *([regex(r"\s*[^{\s]" + ANYTHING)] if allows_text else [])]
            return either(options)
        lead = layout.opener + layout.head
        text = lark.text(without=layout.triggers) if allows_text else None
        call = self._call()
        calls = f"{lark.text_then(text, lead) if text else lark.literal(lead)} {call}"
        more = f"{lark.literal((layout.separator or '') + layout.head)} {call}"
        # A model that would go on in prose starts with a newline. It can then stop, and need not call again.
        gap = "" if layout.closer else _GAP
        options += [f"{calls} {self._repeated(more)} {lark.literal(layout.closer)} {gap}", *([text] if text else [])]
        return either(options)

    def _messages(self, channels: Channels, formatted: str | None) -> str:
        lark = self._lark
        text = lark.text(without=[*channels.ends, *(self._layout.triggers if self._tools else ())])
        thought = lark.text_then(lark.text(without=channels.ends), channels.between)
        header = "" if self._thinking is Thinking.NEVER else lark.literal(channels.answer_header)
        options = [] if self._request.must_call else [f"{header} {formatted or text}"]
        if self._tools and not self._dialect.has_call_messages:
            options = [f"{header} {self._answer(formatted)}"]
        elif self._tools:
            call = lark.define("call", " | ".join(self._call_message(channels, tool) for tool in self._tools))
            calls = f"{call} {self._repeated(f'{lark.literal(channels.between)} {call}')}"
            options.append(calls if header else f"{lark.literal(channels.between)} {calls}")
        if self._thinking is Thinking.MAYBE:
            return f"({lark.literal(channels.thought_header)} {thought})? {either(options)}"
        return f"{thought if self._thinking is Thinking.OPEN else ''} {either(options)}"

    def _call_message(self, channels: Channels, tool: Tool) -> str:
        layout, literal = self._layout, self._lark.literal
        before = "" if channels.recipient_pattern else layout.opener + layout.before_arguments(tool.name)
        heads = either(literal(header.format(tool.name) + before) for header in channels.call_headers)
        return f"{heads} {self._arguments(tool)} {literal(layout.after_arguments + layout.closer)}"

    def _call(self) -> str:
        """Without its head."""
        layout, lark = self._layout, self._lark
        options = []
        for tool in self._tools:
            start = layout.before_arguments(tool.name).removeprefix(layout.head)
            # In JSON's own lexemes, so that an answer in JSON can start alike.
            parts = re.findall(r'"[^"]*"|[^"]+', start) if layout.arguments_key else [start]
            options.append(" ".join([*map(lark.literal, parts), self._arguments(tool)]))
        return lark.define("call", f"{either(options)} {lark.literal(layout.after_arguments)}")

    def _arguments(self, tool: Tool) -> str:
        try:
            with time_limit():
                if (arguments := self._layout.arguments.grammar(self._lark, tool, self._layout.ending)) is None:
                    raise SchemaError("no arguments fit it")
        except SchemaError as error:
            raise InvalidRequestError("tools", f"cannot be used: in the schema of {tool.name}, {error}") from None
        return arguments

    def _repeated(self, further_call: str) -> str:
        request = self._request
        if (
            self._layout.separator is None
            or not request.parallel_tool_calls
            or isinstance(request.tool_choice, Mapping)
        ):
            return ""
        return f"({further_call}){{0,{MAX_FORCED_CALLS - 1}}}" if request.must_call else f"({further_call})*"
