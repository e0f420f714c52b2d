"""Plain text, with one prompt on each line."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from deploy.bulk import parsing
from deploy.bulk.formats.layout import Layout
from deploy.bulk.parsing import DocumentError
from deploy.bulk.rows import Origin, Row

_LINES_TO_JUDGE_BY = 20


def lines(text: TextIO) -> Iterator[str]:
    """Bounded, and without the byte-order marks of joined files."""
    number = 0
    while line := text.readline(parsing.MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > parsing.MAX_ROW_CHARACTERS and not line.endswith("\n"):
            raise DocumentError(f"line {number}: {parsing.TOO_LONG}")
        if problem := parsing.encoding_problem(line):
            raise DocumentError(f"line {number}: {problem}")
        yield line.lstrip("\ufeff")


def read(text: TextIO) -> Iterator[Row]:
    for number, line in enumerate(lines(text), 1):
        if "\0" in line:
            raise DocumentError(f"line {number}: holds a NUL character, so this is not plain text")
        if prompt := line.rstrip():
            yield Row.of(number, {"prompt": prompt}, Origin.TEXT)


def refuse_table(text: TextIO, layout: Layout) -> None:
    """Spreadsheets save their tables as `.txt`, too."""
    filled = ((number, line) for number, line in enumerate(lines(text), 1) if line.strip())
    head = list(islice(filled, _LINES_TO_JUDGE_BY))
    headers = [number for number, line in head if layout.is_satisfied_by(re.split(r'[\t,;|"]', line))]
    tabbed = [number for number, line in head if "\t" in line.strip()]
    if headers or 2 * len(tabbed) > len(head):
        raise DocumentError(
            f"line {(headers or tabbed)[0]}: this looks like a table. "
            "Give --input_format csv if it is one, or --input_format text to send each line as it is"
        )
