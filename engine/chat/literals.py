"""Reads one value from arriving text, written as JSON, as Python, or with Gemma's quotes and bare keys."""

import math
import re
from collections.abc import Callable
from typing import Any

from engine.chat.arriving_text import ArrivingText, MalformedError, Sink, Step, TextEndedError

MAX_DEPTH = 64
RAW_QUOTE = '<|"|>'

_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:=,(){}<\n]*")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPED = dict(zip("bfnrt\\/'\"", "\b\f\n\r\t\\/'\"", strict=True))
_JSON_SYNTAX = frozenset(" \t\r\n{}[],:0123456789+-.Eetruefalsenull")


def read_value(text: ArrivingText, depth: int = 0) -> Step[Any]:
    if depth > MAX_DEPTH:
        raise MalformedError
    yield from text.skip_space()
    if (yield from text.take("{")):
        return (yield from read_members(text, ":", "}", depth + 1))
    for opener, closer in ("[]", "()"):
        if (yield from text.take(opener)):
            return (yield from _read_list(text, closer, lambda: read_value(text, depth + 1)))
    if (string := (yield from read_string(text))) is not None:
        return string
    if (word := (yield from text.take_run(_WORD))) in _CONSTANTS:
        return _CONSTANTS[word]
    if not isinstance(number := parse_json(word), int | float):
        raise MalformedError
    return number


def read_members(text: ArrivingText, colon: str, closer: str, depth: int = 0) -> Step[dict[str, Any]]:
    def member() -> Step[tuple[str, Any]]:
        if (key := (yield from read_string(text))) is None:
            key = (yield from text.take_run(_BARE_KEY)).strip()
        yield from text.expect(colon)
        return key, (yield from read_value(text, depth))

    return dict((yield from _read_list(text, closer, member)))


def read_string(text: ArrivingText) -> Step[str | None]:
    """None if no string is next."""
    pieces: list[str] = []
    if (yield from text.take(RAW_QUOTE)):
        yield from text.copy_until([RAW_QUOTE], pieces.append, strip=False)
        yield from text.expect(RAW_QUOTE)
        return "".join(pieces)
    if (quote := (yield from text.next_character())) not in ("'", '"'):
        return None
    yield from text.take(quote)
    while marker := (yield from text.copy_until([quote, "\\"], pieces.append, strip=False)):
        text.consume(1)
        if marker == "\\":
            while not text.unread and not text.ended:
                yield
            pieces.append(marker + text.consume(1))
        # Some templates escape nothing, as in 'it's'. A quote after `=` or `{` opens the next string instead.
        elif (yield from text.next_character()) in ",:)]}":
            return _unescaped("".join(pieces))
        elif "".join(pieces).endswith(("=", "{")):
            raise MalformedError
        else:
            pieces.append(quote)
    raise TextEndedError


def parse_value(whole: str) -> Any:
    text = ArrivingText()
    text.unread, text.ended = whole, True
    try:
        next(read_value(text))
    except StopIteration as done:
        if not text.unread.strip():
            return done.value
    raise MalformedError


def parse_json(whole: str) -> Any:
    from pydantic_core import from_json

    try:
        value = from_json(whole, allow_inf_nan=False)
    except ValueError:
        raise MalformedError from None
    if isinstance(value, float) and not math.isfinite(value):
        raise MalformedError
    return value


def copy_json_object(text: ArrivingText, sink: Sink) -> Step[None]:
    """Passes it on as it comes, and the closing brace only if the whole is JSON."""
    yield from text.expect("{")
    sink("{")
    written, depth, in_string, is_escaped = ["{"], 1, False, False
    while True:
        sent, count = len(written), 0
        for character in text.unread:
            if is_escaped:
                is_escaped = False
            elif character == '"':
                in_string = not in_string
            elif in_string:
                is_escaped = character == "\\"
            elif character not in _JSON_SYNTAX:  # as after a stray quote
                raise MalformedError
            else:
                depth += (character == "{") - (character == "}")
            # Models break lines inside strings, which JSON does not allow.
            written.append(f"\\u{ord(character):04x}" if in_string and character < " " else character)
            count += 1
            if depth == 0:
                parse_json("".join(written))
                break
        text.consume(count)
        sink("".join(written[sent:]))
        if depth == 0:
            return
        if text.ended:
            raise TextEndedError
        yield


def _read_list(text: ArrivingText, closer: str, read_item: Callable[[], Step[Any]]) -> Step[list[Any]]:
    items = []
    while not (yield from text.take(closer)):
        items.append((yield from read_item()))
        if not (yield from text.take(",")):
            yield from text.expect(closer)
            break
    return items


def _unescaped(text: str) -> str:
    def character(found: re.Match[str]) -> str:
        return chr(int(found[1][1:], 16)) if len(found[1]) > 1 else _ESCAPED.get(found[1], found[0])

    try:  # the round trip joins surrogate pairs
        return _ESCAPE.sub(character, text).encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise MalformedError from None
