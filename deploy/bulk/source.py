"""A file of rows as people save it, which can be read several times."""

import gzip
import io
import json
import logging
import os
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePath
from typing import IO, Any, TextIO, cast

from deploy.bulk.errors import BulkError
from deploy.bulk.formats import dataframe, delimited
from deploy.bulk.formats import text as plain_text
from deploy.bulk.formats.layout import UNSUPPORTED_SUFFIXES, Layout, format_of_name
from deploy.bulk.options import FilePath
from deploy.bulk.parsing import DocumentError, parse_rows, starts_as_json
from deploy.bulk.rows import Row

_GZIP_MAGIC = b"\x1f\x8b"
_PARQUET_MAGIC = b"PAR1"
_ZIP_MAGIC = b"PK\x03\x04"
_JSON_LINES = Layout()
_log = logging.getLogger(__name__)


class Source:
    def __init__(self, name: str, file: IO[bytes], layout: Layout) -> None:
        self.name = name
        self._file = file
        self._layout = layout
        self._header: delimited.Header | None = None
        self._version = self._current_version()

    def rows(self) -> Iterator[Row]:
        """From the start. Only the latest of these iterators may be advanced."""
        try:
            with open(self._file.fileno(), "rb", closefd=False) as file:
                is_compressed = os.pread(file.fileno(), 2, 0) == _GZIP_MAGIC
                file.seek(0)
                data: Any = gzip.GzipFile(fileobj=file) if is_compressed else file
                start = data.read(4)
                data.seek(0)
                if start == _ZIP_MAGIC:  # whatever the file is called
                    raise BulkError(f"{self.name} is a workbook or a zip archive: save the sheet as CSV, or unpack it")
                encoding = self._layout.encoding or json.detect_encoding(start)
                with io.TextIOWrapper(data, encoding, errors="surrogateescape") as text:
                    yield from self._read(text, self._format(text, start))
        except DocumentError as error:
            raise BulkError(f"{self.name}, {error}") from None
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise BulkError(f"cannot read {self.name}: {error}") from None

    def has_changed(self) -> bool:
        return self._current_version() != self._version

    def _format(self, text: TextIO, start: bytes) -> str:
        wanted = self._layout.format
        if wanted in ("text", "json", "jsonl"):
            return wanted
        if start == _PARQUET_MAGIC:
            return "parquet"
        if starts_as_json(text):  # whatever the file is called
            return "json" if wanted == "auto" else "jsonl"
        if wanted == "auto" and (suffix := PurePath(self.name).suffix.lower()) in UNSUPPORTED_SUFFIXES:
            raise BulkError(f"cannot read {self.name}: save or unpack a {suffix} file as CSV, JSON or Parquet")
        named = (format_of_name(PurePath(self.name)) or "json") if wanted == "auto" else wanted
        if named == "text":
            plain_text.refuse_table(text, self._layout)
            text.seek(0)
        return named

    def _read(self, text: io.TextIOWrapper, kind: str) -> Iterator[Row]:
        layout = self._layout
        if kind in ("csv", "tsv"):
            return self._read_table(text)
        if layout.header_line or not layout.quoted_cells:
            raise BulkError(f"header_line and quoted_cells are for CSV and TSV, and {self.name} is read as {kind}")
        if kind == "parquet":
            from deploy.bulk.formats import parquet  # slow to import

            if layout.encoding:
                raise BulkError(f"input_encoding is for text, and {self.name} is Parquet")
            return parquet.read(cast("IO[bytes]", text.buffer), layout)
        if kind == "text":
            return plain_text.read(text)
        return parse_rows(text) if kind == "jsonl" else dataframe.unpacked(parse_rows(text), layout)

    def _read_table(self, text: io.TextIOWrapper) -> Iterator[Row]:
        text.reconfigure(newline="")  # a cell can hold a line end
        if self._header is None:
            self._header = header = delimited.find_header(text, self._layout)
            text.seek(0)
            if header.line > 1 and not self._layout.header_line:
                _log.warning("warning: the header of %s is on line %d; no row is read above it", self.name, header.line)
        return delimited.read(text, self._header, self._layout)

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


@contextmanager
def open_source(path: FilePath, layout: Layout = _JSON_LINES) -> Iterator[Source]:
    name = "standard input" if str(path) == "-" else str(path)
    with ExitStack() as stack:
        try:
            file: IO[bytes] = sys.stdin.buffer if str(path) == "-" else stack.enter_context(open(path, "rb"))
            if str(path) == "-" or not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.flush()
        except OSError as error:
            raise BulkError(f"cannot read {name}: {error.strerror}") from None
        yield Source(name, file, layout)
