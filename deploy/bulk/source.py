"""A file of rows as people save it, which can be read several times."""

import gzip
import io
import json
import os
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from deploy.bulk.errors import BulkError
from deploy.bulk.options import FilePath
from deploy.bulk.parsing import DocumentError, parse_rows
from deploy.bulk.rows import Row

_GZIP_MAGIC = b"\x1f\x8b"


class Source:
    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name = name
        self._file = file
        self._version = self._current_version()

    def rows(self) -> Iterator[Row]:
        """From the start. Only the latest of these iterators may be advanced."""
        try:
            with open(self._file.fileno(), "rb", closefd=False) as file:
                is_compressed = os.pread(file.fileno(), 2, 0) == _GZIP_MAGIC
                file.seek(0)
                data: Any = gzip.GzipFile(fileobj=file) if is_compressed else file
                encoding = json.detect_encoding(data.read(4))
                data.seek(0)
                with io.TextIOWrapper(data, encoding, errors="surrogateescape") as text:
                    yield from parse_rows(text)
        except DocumentError as error:
            raise BulkError(f"{self.name}, {error}") from None
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise BulkError(f"cannot read {self.name}: {error}") from None

    def has_changed(self) -> bool:
        return self._current_version() != self._version

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


@contextmanager
def open_source(path: FilePath) -> Iterator[Source]:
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
        yield Source(name, file)
