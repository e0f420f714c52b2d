"""Writes a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterable, Sequence

from engine.schemas.patterns import ANYTHING

# Cuts a text into its plain parts and the ids of its added tokens.
Splitter = Callable[[str], Sequence[str | int]]


class Lark:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, split: Splitter = lambda text: [text]) -> None:
        self._split = split
        self._rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def new_name(self, kind: str) -> str:
        self._count += 1
        return f"{kind[0]}{self._count}"  # a grammar's length is limited, and many tools make thousands of rules

    def add(self, name: str, expression: str) -> None:
        self._rules.append(f"{name}: {expression}")

    def define(self, kind: str, expression: str, options: str = "") -> str:
        """A kind in upper case makes a terminal."""
        if (kind, expression) not in self._names:
            self._names[kind, expression] = name = self.new_name(kind)
            self.add(name + options, expression)
        return self._names[kind, expression]

    def literal(self, text: str) -> str:
        """llguidance keeps added tokens apart from text: no string or pattern matches one."""
        return _sequence(self._split(text))

    def text(self, *, without: Iterable[str] = (), matching: Iterable[str] = ()) -> str:
        """A terminal. A marker that is a token is barred from being spelled out too, as a parser would take it."""
        barred = [f"~{regex(ANYTHING + escaped(marker) + ANYTHING)}" for marker in without]
        return self.define("TEXT", " & ".join([*map(regex, [*matching] or [ANYTHING]), *barred]))

    def text_then(self, terminal: str, literal: str) -> str:
        """The lexer is greedy and never goes back, so a text shares its terminal with the characters that end it."""
        first, *rest = self._split(literal)
        if isinstance(first, int):
            return f"{terminal} {_sequence([first, *rest])}"
        joined = self.define("TEXT", f"{terminal} {quoted(first)}")
        return f"{joined} {_sequence(rest)}" if rest else joined


def either(options: Iterable[str]) -> str:
    return "(" + " | ".join(options) + ")"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def escaped(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def _sequence(parts: Sequence[str | int]) -> str:
    return " ".join(f"<[{part}]>" if isinstance(part, int) else quoted(part) for part in parts) or '""'
