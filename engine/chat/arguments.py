"""The ways in which models write a call's arguments. Each can write them, read them, and give their grammar."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from engine.chat.arriving_text import ArrivingText, MalformedError, Sink, Step, TextEndedError, words
from engine.chat.literals import RAW_QUOTE, copy_json_object, parse_value, read_members
from engine.chat.tools import Tool
from engine.schemas import Lark, Notation, Schema, ValueGrammar, shapes
from engine.schemas.lark import either
from engine.schemas.subschemas import type_of


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Ending:
    """What follows the arguments, for a syntax that has no closing bracket."""

    tail: str
    overruns: tuple[str, ...]  # the tail and what follows it: inside a value, a sign that it was never closed


class Arguments(ABC):
    literals: tuple[str, ...] = ()

    @abstractmethod
    def write(self, arguments: dict[str, Any]) -> str: ...

    @abstractmethod
    def read(self, text: ArrivingText, tool: Tool, sink: Sink, ending: Ending) -> Step[None]:
        """Sends JSON text to `sink`. It is a whole object only if this returns."""

    @abstractmethod
    def grammar(self, lark: Lark, tool: Tool, ending: Ending) -> str | None:
        """None if no arguments fit the tool's schema."""


class JsonArguments(Arguments):
    """`{"city": "Oslo", "days": 2}`"""

    def write(self, arguments: dict[str, Any]) -> str:
        return to_json(arguments)

    def read(self, text: ArrivingText, tool: Tool, sink: Sink, ending: Ending) -> Step[None]:
        return copy_json_object(text, sink)

    def grammar(self, lark: Lark, tool: Tool, ending: Ending) -> str | None:
        return ValueGrammar(lark, tool.document).value({"anyOf": tool.shapes})


class GemmaArguments(Arguments):
    """`{city:<|"|>Oslo<|"|>,days:2}`"""

    literals = (RAW_QUOTE,)

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, dict):
            return (
                "{" + ",".join(f"{key}:{self.write(arguments[key])}" for key in sorted(arguments, key=str.lower)) + "}"
            )
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write, arguments)) + "]"
        return RAW_QUOTE + arguments + RAW_QUOTE if isinstance(arguments, str) else to_json(arguments)

    def read(self, text: ArrivingText, tool: Tool, sink: Sink, ending: Ending) -> Step[None]:
        yield from text.expect("{")
        sink(to_json((yield from read_members(text, ":", "}"))))

    def grammar(self, lark: Lark, tool: Tool, ending: Ending) -> str | None:
        return ValueGrammar(lark, tool.document, Notation(",", ":", RAW_QUOTE)).value({"anyOf": tool.shapes})


class PythonArguments(Arguments):
    """`(city="Oslo", days=2)`"""

    def write(self, arguments: dict[str, Any]) -> str:
        return "(" + ", ".join(f"{key}={to_json(value)}" for key, value in arguments.items()) + ")"

    def read(self, text: ArrivingText, tool: Tool, sink: Sink, ending: Ending) -> Step[None]:
        yield from text.expect("(")
        sink(to_json((yield from read_members(text, "=", ")"))))

    def grammar(self, lark: Lark, tool: Tool, ending: Ending) -> str | None:
        values = ValueGrammar(lark, tool.document)

        def member(key: str, schema: Schema) -> str | None:
            value = values.value(schema)
            return value and f'{key} "=" {value}'

        options = [members for shape in tool.shapes if (members := values.members(shape, member, ", "))]
        return f'"(" {either(options)} ")"' if options else None


@dataclass(frozen=True)
class TaggedArguments(Arguments):
    """`<parameter=city>Oslo</parameter>`: a string stands as it is, and any other value is JSON."""

    before_key: str
    before_value: str
    after_value: str
    before_string: str | None = None  # if the format marks strings; otherwise the tool's schema tells them

    @property
    def literals(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.before_key, self.before_value, self.after_value

    def write(self, arguments: dict[str, Any]) -> str:
        def entry(key: str, value: Any) -> str:
            is_string = isinstance(value, str)
            before = (is_string and self.before_string) or self.before_value
            return self.before_key + key + before + (value if is_string else to_json(value)) + self.after_value

        return "".join(entry(*item) for item in arguments.items())

    def read(self, text: ArrivingText, tool: Tool, sink: Sink, ending: Ending) -> Step[None]:
        sink("{")
        separator = ""
        while (yield from text.take(self.before_key)):
            pieces: list[str] = []
            yield from text.copy_until([words(self.before_value)[0], self.before_string or "\n", "\n"], pieces.append)
            key = "".join(pieces).strip()
            if self.before_string and (yield from text.take(self.before_string)):
                types = {"string"}
            else:
                yield from text.expect(self.before_value)
                types = set() if self.before_string else tool.types_of(key)
            sink(f"{separator}{to_json(key)}: ")
            separator = ", "
            if types == {"string"}:
                sink('"')
                yield from self._copy_value(text, lambda piece: sink(to_json(piece)[1:-1]), ending)
                sink('"')
            else:
                pieces.clear()
                yield from self._copy_value(text, pieces.append, ending)
                value = _typed(written := "".join(pieces), types)
                # The grammar may have passed it as a string, and so not have held it to the other type's rules.
                is_text = tool.is_strict and "string" in types and not tool.admits(key, value)
                sink(to_json(written if is_text else value))
        yield from text.expect(words(ending.tail)[0])
        sink("}")

    def _copy_value(self, text: ArrivingText, sink: Sink, ending: Ending) -> Step[None]:
        closer = self.after_value.strip()
        if self.before_value.endswith("\n"):
            while not text.unread and not text.ended:
                yield
            text.consume(int(text.unread.startswith("\n")))
        markers = [self.after_value.rstrip(), closer, *ending.overruns]
        while marker := (yield from text.copy_until(markers, sink, strip=False)):
            if marker in ending.overruns:
                raise MalformedError
            text.consume(len(marker))
            for follower in (words(self.before_key)[0], words(ending.tail)[0]):
                if (yield from text.peek(follower)) or text.ends_within(follower):
                    return
            sink(marker)  # the value itself holds the closing tag
        raise TextEndedError

    def grammar(self, lark: Lark, tool: Tool, ending: Ending) -> str | None:
        values = ValueGrammar(lark, tool.document)

        def member(key: str, schema: Schema) -> str | None:
            options = []
            found = tool.document.alternatives(schema)
            for shape in (shape for shape in found if "string" in shapes.types_of(shape)):
                if string := values.raw_string(shape, self.after_value, ending.overruns):
                    options.append(f"{lark.literal(self.before_string or self.before_value)} {string}")
            others = sorted(tool.document.types(schema) - {"string"})
            if others and (value := values.value({"allOf": [schema, {"type": others}]})):
                options.append(f"{lark.literal(self.before_value)} {value} {lark.literal(self.after_value)}")
            return (
                lark.define("argument", f"{lark.literal(self.before_key)} {key} {either(options)}") if options else None
            )

        options = [members for shape in tool.shapes if (members := values.members(shape, member, ""))]
        return either(options) if options else None


def _typed(written: str, types: set[str]) -> Any:
    try:
        value = parse_value(written)
    except MalformedError:
        return written
    is_text = "string" in types and (isinstance(value, str) or type_of(value) not in types)
    return written if is_text else value
