"""CSV and TSV as spreadsheets save them. Every cell is text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any, TextIO

from deploy.bulk import parsing
from deploy.bulk.formats.layout import Layout
from deploy.bulk.formats.table import Results, as_text, table_rows
from deploy.bulk.formats.text import lines
from deploy.bulk.parsing import DocumentError
from deploy.bulk.rows import DIGEST_KEY, Origin, Row

HEADER_SEARCH_LINES = 50
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\uffff"  # in a table of one column, a comma is part of the cell
_NO_ROW: tuple[list[str], ...] = ([], ["```"])  # a table copied from a chat ends with a code fence
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[\s,;]*', re.IGNORECASE)
# Marks that are there already get one more, so that reading can undo it.
_FORMULA = re.compile(r"'*\s*[-=+@]")
_NUMBER = re.compile(r"\s*[-+]\d+([.,]\d+)?([eE][-+]?\d+)?\s*")
_LINE_END = re.compile(r"\r\n?")


@dataclass(frozen=True)
class Header:
    line: int
    cells: list[str]
    separator: str

    @property
    def names(self) -> list[str]:
        return [name for cell in self.cells if (name := cell.strip())]


def find_header(text: TextIO, layout: Layout) -> Header:
    """The first line that names the columns which the job reads, with only titles and comments above it."""
    csv.field_size_limit(max(csv.field_size_limit(), parsing.MAX_ROW_CHARACTERS))
    head = list(islice(lines(text), (layout.header_line or 0) + HEADER_SEARCH_LINES))
    hint = _EXCEL_HINT.fullmatch(head[0]) if head else None
    numbers = [layout.header_line] if layout.header_line else range(2 if hint else 1, len(head) + 1)
    readings = [
        _read_as_header(head, number, separator, layout)
        for number in numbers
        for separator in (hint[1] if hint else _SEPARATORS)
    ]
    readings = [each for each in readings if "".join(each.names).strip(_SEPARATORS + '" ')]
    fitting = [each for each in readings if layout.is_satisfied_by(each.names)]
    if not fitting:
        raise _no_header(readings, layout)
    header = max((each for each in fitting if each.line == fitting[0].line), key=lambda each: len(each.cells))
    above = [each for each in readings if each.line < header.line and not each.names[0].startswith("#")]
    if any(len(each.names) >= max(2, len(header.names)) for each in above if each.separator == header.separator):
        raise _no_header(readings, layout, f". If line {header.line} is the header, give --header_line {header.line}")
    # A title can be the very word that names the column.
    if len(header.names) == 1 and (wider := next((each for each in fitting if len(each.names) > 1), None)):
        raise DocumentError(f"line {header.line}: this or line {wider.line} may be the header; give --header_line")
    if twice := [name for name, count in Counter(header.names).items() if count > 1]:
        raise DocumentError(f"line {header.line}: two columns are named {twice[0]!r}")
    return header if len(header.cells) > 1 else Header(header.line, header.cells, _NO_SEPARATOR)


def read(text: TextIO, header: Header, layout: Layout) -> Iterator[Row]:
    is_spaced = len(header.names) > 1 and all(cell.startswith(" ") for cell in header.cells[1:] if cell)
    reader = _reader(islice(lines(text), header.line - 1, None), header.separator, layout, is_spaced, strict=True)
    line, is_an_output = header.line, DIGEST_KEY in header.names
    names: list[str] = []
    try:
        for cells in reader:
            cells = [_unescaped(cell) if is_an_output else _LINE_END.sub("\n", cell) for cell in cells]
            stripped = _without_empty_end([cell.strip() for cell in cells])
            if not names:
                names = stripped
            elif stripped not in _NO_ROW and (stripped != names or len(names) == 1):  # joined files repeat the header
                yield _row(line, names, cells, len(stripped))
            line = header.line + reader.line_num
    except csv.Error as error:
        raise DocumentError(
            f"line {line}: a cell opens with a quote, and does not end with one ({error}). "
            "Double each quote inside a quoted cell, or give --no-quoted_cells if quotes are plain text here"
        ) from None


def write(file: IO[bytes], results: Results, separator: str) -> None:
    names = list({name: None for _, result in table_rows(results) for name in result if name != DIGEST_KEY})
    names.append(DIGEST_KEY)
    # Without the byte-order mark, Excel takes the file to be in the system's old encoding.
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")
    writer = csv.writer(text, delimiter=separator)
    writer.writerow(map(_escaped, names))
    writer.writerows([_escaped(as_text(result.get(name)) or "") for name in names] for _, result in table_rows(results))
    text.detach()


def _reader(source: Iterable[str], separator: str, layout: Layout, is_spaced: bool, strict: bool = False) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if layout.quoted_cells else csv.QUOTE_NONE
    return csv.reader(source, delimiter=separator, quoting=quoting, skipinitialspace=is_spaced, strict=strict)


def _read_as_header(head: list[str], number: int, separator: str, layout: Layout) -> Header:
    plain, spaced = (list(next(_reader(head[number - 1 :], separator, layout, each), ())) for each in (False, True))
    if any(cell.startswith(' "') for cell in plain):  # the space hid the quotes, and must still be seen
        plain = [" " + cell for cell in spaced]
    return Header(number, plain, separator)


def _no_header(readings: list[Header], layout: Layout, advice: str = "") -> DocumentError:
    """Lists the columns of the first line that is as wide as most."""
    if not readings:
        return DocumentError(f"line {layout.header_line or 1}: there is no header")
    shapes = Counter((each.separator, len(each.cells)) for each in readings if len(each.names) > 1)
    common = [shape for shape, count in shapes.most_common(1) if 2 * count >= len({each.line for each in readings})]
    wide = (each for each in readings if (each.separator, len(each.cells)) in common and len(each.names) > 1)
    likely = next(wide, readings[0])
    return DocumentError(f"line {likely.line}: {layout.missing_column(likely.names)}{advice}")


def _row(line: int, names: list[str], cells: list[str], filled: int) -> Row:
    if filled > len(names):
        problem = f"has {filled} cells for {len(names)} columns: a cell that holds the separator needs quotes"
    elif len(cells) < len(names):
        problem = f"has {len(cells)} of {len(names)} cells: a cell that holds a line break needs quotes"
    else:
        named = enumerate(zip(names, cells, strict=False), 1)
        return Row.of(line, {name or f"column {n}": cell for n, (name, cell) in named if name or cell}, Origin.TEXT)
    return Row(line, {}, "{}", f"the row {problem}")


def _without_empty_end(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _escaped(cell: str) -> str:
    """A spreadsheet would take it for a formula."""
    return "'" + cell if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _escaped(cell[1:]) == cell else cell
