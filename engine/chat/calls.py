"""Reads one tool call at a time from arriving text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine.chat.arguments import to_json
from engine.chat.arriving_text import ArrivingText, MalformedError, Step, words
from engine.chat.formats import ToolFormat
from engine.chat.literals import parse_json, read_members, read_string, read_value
from engine.chat.tools import Tool

_NAME = re.compile(r"[A-Za-z0-9_.-]*")
_ARGUMENTS_KEYS = ("arguments", "parameters", "args")


@dataclass
class CallPiece:
    index: int
    name: str | None  # only in a call's first piece
    arguments: str


class CallLog:
    """The pieces of calls that have not been taken yet."""

    def __init__(self) -> None:
        self.whole = self.broken = 0
        self.is_open = False
        self._begun = 0
        self._name: str | None = None
        self._pieces: list[CallPiece] = []

    def begin(self, name: str) -> None:
        """The call shows only with its first arguments."""
        self._name = name

    def add(self, arguments: str) -> None:
        if not self.is_open:
            self._pieces.append(CallPiece(self._begun, self._name, arguments))
            self._begun += 1
            self.is_open = True
        elif self._pieces:
            self._pieces[-1].arguments += arguments
        elif arguments:
            self._pieces.append(CallPiece(self._begun - 1, None, arguments))

    def end(self) -> None:
        self.whole += 1
        self.leave_unfinished()

    def leave_unfinished(self) -> None:
        self.is_open, self._name = False, None

    def withdraw(self) -> None:
        """Takes back the open call, unless its first piece has gone out."""
        self.broken += self._name is not None
        if self.is_open and self._pieces and self._pieces[-1].name is not None:
            self._pieces.pop()
            self._begun -= 1
        self.leave_unfinished()

    def take_pieces(self) -> list[CallPiece]:
        pieces, self._pieces = self._pieces, []
        return pieces


class CallReader:
    """A step that reads a call raises `MalformedError` if there is none."""

    def __init__(self, text: ArrivingText, layout: ToolFormat, tools: Mapping[str, Tool], log: CallLog) -> None:
        self._text = text
        self._layout = layout
        self._tools = tools
        self._log = log

    @property
    def restarts(self) -> list[str]:
        """How a call starts that is not the first after its opener."""
        layout = self._layout
        if layout.head or layout.arguments_key:
            return [words(layout.head)[0] if layout.head else '{"name"']
        return [f"{name}(" for name in self._tools] if layout.opener else []

    def has_call(self) -> Step[bool]:
        try:
            yield from self.take_opener()
            yield from self.read_call()
        except MalformedError:
            self._log.withdraw()
            return False
        return True

    def take_opener(self) -> Step[None]:
        for opener in (self._layout.opener, *self._layout.other_openers):
            if (yield from self._text.take(opener)):
                return

    def take_closer(self) -> Step[bool]:
        return (yield from self._take_rest_of(self._layout.closer))

    def read_call(self) -> Step[None]:
        text, layout = self._text, self._layout
        yield from text.expect(layout.head)
        if layout.arguments_key:
            yield from self._read_object()
        else:
            yield from text.skip_space()
            name = yield from text.take_run(_NAME)
            if layout.id_marker and (yield from text.take(layout.id_marker)):
                yield from text.take_run(_NAME)
            yield from text.expect(layout.middle)
            yield from self.read_arguments(name)
        yield from self._take_rest_of(layout.tail)

    def read_arguments(self, name: Any) -> Step[None]:
        tool = self._begin(name)
        yield from self._layout.arguments.read(self._text, tool, self._log.add, self._layout.ending)
        self._log.end()

    def _begin(self, name: Any) -> Tool:
        if not isinstance(name, str) or name not in self._tools:
            raise MalformedError
        self._log.begin(name)
        return self._tools[name]

    def _read_object(self) -> Step[None]:
        """`{"name": ..., "arguments": ...}`. With its name last, say, a call cannot be streamed."""
        text, fields = self._text, dict[str, Any]()
        yield from text.expect("{")
        while (key := (yield from read_string(text))) in ("name", "type", "id", *_ARGUMENTS_KEYS):
            yield from text.expect(":")
            if key in _ARGUMENTS_KEYS and "name" in fields and (yield from self._is_json_object_next()):
                yield from self.read_arguments(fields["name"])
                yield from self._skip_other_fields()
                return
            fields[str(key)] = yield from read_value(text)
            if not (yield from text.take(",")):
                break
        else:
            raise MalformedError
        yield from text.expect("}")
        arguments: Any = next((fields[key] for key in _ARGUMENTS_KEYS if fields.get(key)), {})
        self._begin(fields.get("name"))
        if not isinstance(parse_json(arguments) if isinstance(arguments, str) else arguments, dict):
            raise MalformedError
        self._log.add(arguments if isinstance(arguments, str) else to_json(arguments))
        self._log.end()

    def _is_json_object_next(self) -> Step[bool]:
        """Some models write a Python dictionary instead."""
        start = self._text.position
        is_json = (yield from self._text.take("{")) and (yield from self._text.next_character()) != "'"
        self._text.rewind(start)
        return is_json

    def _skip_other_fields(self) -> Step[None]:
        start = self._text.position
        try:
            yield from self._text.take(",")
            yield from read_members(self._text, ":", "}")
        except MalformedError:
            self._text.rewind(start)

    def _take_rest_of(self, literal: str) -> Step[bool]:
        """A model may leave out part of what ends a call, and the last marker may be its stop token."""
        took = False
        for word in words(literal):
            took |= yield from self._text.take(word)
        return took
