"""Text to rows, lazily: JSON lines, a JSON array, or indented objects one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from deploy.bulk.rows import DECODER, Row

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_DEPTH = 200  # well below where Python's encoder and deepcopy give up
_BLOCK = 2**16
_LONGEST_LITERAL = 16  # an error nearer than this to the end of a block may only be where the block was cut
TOO_LONG = f"longer than {MAX_ROW_CHARACTERS:,} characters"
_TOO_DEEP = f"nested more than {MAX_DEPTH} deep"
# What lies between rows: spaces, commas, the byte-order marks of joined files, comments and code fences.
_FILLER = re.compile(r"(?:[\s,\ufeff\x1a]+|(?://|#|```)[^\n]*)*+")
_UNDECODED = re.compile("[\ud800-\udfff]")
_FIRST_KEY = re.compile(r'[\[\s]*\{\s*"')
_LINE_BREAK = re.compile(r"\n\s*")


class DocumentError(ValueError):
    """Unlike a bad line, this leaves no way to tell where the next row starts."""


def parse_rows(text: TextIO) -> Iterator[Row]:
    is_document = _is_document(_Cursor(text))
    text.seek(0)
    return _document_rows(_Cursor(text)) if is_document else _line_rows(text)


def starts_as_json(text: TextIO) -> bool:
    head = text.read(_BLOCK)
    text.seek(0)
    return _FIRST_KEY.match(head, _skip_filler(head, 0)) is not None


def _is_message(value: Any) -> bool:
    """A row, too, can have a field named role."""
    keys = value.keys() if isinstance(value, dict) else set()
    return "role" in keys and bool(keys & {"content", "tool_calls"}) and not keys & {"prompt", "messages"}


def _line_rows(text: TextIO) -> Iterator[Row]:
    number = 0
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = text.readline(_BLOCK)
            yield _bad_row(number, TOO_LONG)
            continue
        rows = []  # joining files that lack a last line end puts two rows on a line
        start = _skip_filler(line, 0)
        try:
            while start < len(line):
                value, end = DECODER.raw_decode(line, start)
                rows.append(_row(number, value, line[start:end]))
                start = _skip_filler(line, end)
        except (json.JSONDecodeError, RecursionError) as error:
            column = f" (column {error.pos + 1})" if isinstance(error, json.JSONDecodeError) else ""
            rows = [_bad_row(number, encoding_problem(line) or _syntax_problem(error) + column)]
        yield from [row for row in rows if row.problem][:1] or rows


def _document_rows(cursor: "_Cursor") -> Iterator[Row]:
    while cursor.peek():
        if not cursor.at_array_of_rows():
            yield cursor.take_row()
            continue
        cursor.advance(1)
        while cursor.peek() != "]":
            yield cursor.take_row()
        cursor.advance(1)


def _is_document(cursor: "_Cursor") -> bool:
    if cursor.peek() not in ("[", "{"):
        return False
    if cursor.at_lone_bracket():
        return True
    try:
        return cursor.at_array_of_rows() or "\n" in cursor.decode()[1]
    except DocumentError:
        return False


class _Cursor:
    """A place in a text that is read a block at a time."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._buffer = ""
        self._start = 0
        self._line = 1

    def peek(self) -> str:
        """Moves to the next value or bracket, and returns its first character."""
        self.advance(self._filler_from(0))
        return self._buffer[self._start : self._start + 1]

    def advance(self, count: int) -> None:
        self._line += self._buffer.count("\n", self._start, self._start + count)
        self._start += count

    def at_lone_bracket(self) -> bool:
        return re.match(r"\[?[\[{][ \t]*\n", self._buffer[self._start :]) is not None

    def at_array_of_rows(self) -> bool:
        """An array of messages is one row."""
        if self.peek() != "[":
            return False
        first = self._filler_from(1)
        if self._buffer.startswith("]", self._start + first):
            return not self._buffer[self._start + first + 1 :].strip()  # or else an empty conversation
        value, _ = self.decode(first)
        return isinstance(value, dict | list) and not _is_message(value)

    def take_row(self) -> Row:
        value, text = self.decode()
        row = _row(self._line, value, _LINE_BREAK.sub(" ", text))
        self.advance(len(text))
        return row

    def decode(self, offset: int = 0) -> tuple[Any, str]:
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._start + offset)
                text = self._buffer[self._start + offset : end]
                if not self._is_near_end(end) or not self._read_more():
                    return value, text
            except json.JSONDecodeError as error:
                line = self._line + self._buffer.count("\n", self._start, error.pos)
                problem = "the file ends too early" if error.pos >= len(self._buffer) else _syntax_problem(error)
                if not (error.msg.startswith("Unterminated") or self._is_near_end(error.pos)) or not self._read_more():
                    raise DocumentError(f"line {line}: {problem}") from None
            except RecursionError as error:
                raise DocumentError(f"line {self._line}: {_syntax_problem(error)}") from None

    def _filler_from(self, offset: int) -> int:
        while self._is_near_end(_skip_filler(self._buffer, self._start + offset)) and self._read_more():
            pass
        return _skip_filler(self._buffer, self._start + offset) - self._start

    def _is_near_end(self, index: int) -> bool:
        return index + _LONGEST_LITERAL > len(self._buffer)

    def _read_more(self) -> bool:
        unread = len(self._buffer) - self._start
        if unread > MAX_ROW_CHARACTERS:
            raise DocumentError(f"line {self._line}: the next row is {TOO_LONG}")
        # Doubling keeps the cost of a long row linear.
        more = self._text.read(max(_BLOCK, min(unread, MAX_ROW_CHARACTERS - unread)))
        if more:
            self._buffer, self._start = self._buffer[self._start :] + more, 0
        return bool(more)


def _row(line: int, value: Any, text: str) -> Row:
    if problem := encoding_problem(text):
        return _bad_row(line, problem)
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        return _bad_row(line, _TOO_DEEP)
    if isinstance(value, dict):
        return Row(line, value, text)
    if isinstance(value, list):
        return Row(line, {"messages": value}, f'{{"messages": {text}}}')
    return _bad_row(line, f"a row must be an object or a list of messages, got {text[:40]}")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        )
        level = [item for container in containers for item in container]
    return bool(level)


def _bad_row(line: int, problem: str) -> Row:
    return Row(line, {}, "{}", problem)


def _skip_filler(text: str, start: int) -> int:
    match = _FILLER.match(text, start)
    return match.end() if match else start


def encoding_problem(text: str) -> str | None:
    if text.isascii() or not _UNDECODED.search(text):
        return None
    return "not UTF-8 text: save the file as UTF-8, or name its encoding, as in --input_encoding cp1252"


def _syntax_problem(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return _TOO_DEEP
    if error.doc.startswith(("]", "}"), error.pos) and error.doc[: error.pos].rstrip().endswith(","):
        return "not valid JSON: a comma after the last item"
    return f"not valid JSON: {error.msg.removesuffix(' at')}"
