"""Splits an answer into reasoning, content and tool calls, as it arrives. How it is cut up changes nothing."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field

from pydantic_core import from_json

from deploy.openai.arriving_text import ArrivingText, Nesting, Step
from deploy.openai.dialect import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN, Dialect, Thinking

_CALL_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)


@dataclass
class CallPiece:
    index: int
    name: str | None  # only in a call's first piece
    arguments: str


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class AnswerParser:
    """What only looks like a call, or calls a tool that is not in `tool_names`, stays in the content."""

    def __init__(self, thinking: Thinking, dialect: Dialect, tool_names: Collection[str]) -> None:
        self.thinking = thinking  # OPEN once the answer has turned out to hold a thought
        self._dialect = dialect
        self._tool_names = tool_names
        self._text = ArrivingText()
        self._new = Parsed()
        self._calls_begun = self._calls_ended = 0
        self._steps: Step[None] | None = self._parse()

    @property
    def made_whole_calls(self) -> bool:
        return 0 < self._calls_begun == self._calls_ended

    def feed(self, text: str, *, last: bool = False) -> Parsed:
        """Returns what has become certain since the previous call."""
        if self._steps is None:
            return Parsed(content=text)
        self._text.unread += text
        self._text.ended = last
        try:
            next(self._steps)
        except StopIteration:
            self._steps = None
        new, self._new = self._new, Parsed()
        return new

    def _parse(self) -> Step[None]:
        text = self._text
        if self.thinking is Thinking.MAYBE and (yield from text.take(THINK_OPEN)):
            self.thinking = Thinking.OPEN
        if self.thinking is Thinking.OPEN:
            yield from text.skip_space()
            yield from text.copy_until(THINK_CLOSE, self._add_reasoning)
            yield from text.take(THINK_CLOSE)
            yield from text.skip_space()
        if self._tool_names and self._dialect is Dialect.HERMES:
            while (yield from text.copy_until(CALL_OPEN, self._add_content)):
                if (yield from self._call(opener=(yield from text.take(CALL_OPEN)))):
                    yield from text.take(CALL_CLOSE)
                    yield from text.skip_space()
        elif self._tool_names:
            while (yield from self._call(opener="")):
                yield from text.take(";")
                yield from text.skip_space()
        self._add_content(text.unread)

    def _call(self, opener: str) -> Step[bool]:
        """Reads a JSON object, and says whether it was a call."""
        if not (brace := (yield from self._text.take("{"))):
            self._add_content(opener)
            return False
        nesting, pieces = Nesting(), [brace]
        yield from self._text.copy_json(nesting, (0, 2), pieces.append)
        if (head := _CALL_HEAD.fullmatch("".join(pieces).lstrip())) and head[1] in self._tool_names:
            self._begin_call(head[1], "{")
            self._calls_ended += yield from self._text.copy_json(nesting, (1,), self._add_arguments)
            if (yield from self._text.take(",")):  # keys after the arguments are no part of the content
                yield from self._text.copy_json(nesting, (0,), pieces.append)
            else:
                yield from self._text.take("}")
            return True
        # With its name last, say, a call cannot be streamed.
        yield from self._text.copy_json(nesting, (0,), pieces.append)
        if (call := _whole_call("".join(pieces))) and call[0] in self._tool_names:
            self._begin_call(*call)
            self._calls_ended += 1
            return True
        self._add_content(opener + "".join(pieces))
        return False

    def _add_reasoning(self, text: str) -> None:
        self._new.reasoning += text

    def _add_content(self, text: str) -> None:
        self._new.content += text

    def _begin_call(self, name: str, arguments: str) -> None:
        self._new.calls.append(CallPiece(self._calls_begun, name, arguments))
        self._calls_begun += 1

    def _add_arguments(self, text: str) -> None:
        if self._new.calls:
            self._new.calls[-1].arguments += text
        elif text:
            self._new.calls.append(CallPiece(self._calls_begun - 1, None, text))


def _whole_call(text: str) -> tuple[str, str] | None:
    try:
        call = from_json(text.encode(), allow_inf_nan=False)
    except ValueError:
        return None
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
    if not isinstance(name, str) or not isinstance(arguments, dict | str):
        return None
    return name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
