"""The side file, `<output>-async`: rows in the order they finished. Holding it open locks the output."""

import fcntl
import json
import os
import re
import struct
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from deploy.bulk.errors import BulkError
from deploy.bulk.rows import DECODER, JOB_KEY, POSITION_KEY, select_members, to_bytes

FORMAT_VERSION = 1
_SYNC_SECONDS = 1.0
_MAX_POSITION = 2**36
_PLACE = struct.Struct("qq")  # a line's offset and length
_POSITION_LAST = re.compile(rf', "{POSITION_KEY}": \d+\}}\n')


class Journal:
    def __init__(self, path: Path, file: IO[bytes], index: IO[bytes]) -> None:
        self.path = path
        self.jobs: list[dict[str, Any]] = []  # what each run that wrote here said of itself
        self.positions = 0  # one more than the highest that is indexed
        self._file = file
        self._index = index  # on disk, so that memory does not grow with the rows
        self._indexed_bytes = 0
        self._unwritten_job: dict[str, Any] | None = None
        self._synced_at = time.monotonic()

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def update_index(self) -> None:
        """Notes where each position's latest line is. A damaged line counts as never written."""
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            lines.seek(self._indexed_bytes)
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                if (position := self._read_position(line)) is not None:
                    place = _PLACE.pack(self._indexed_bytes, len(line))
                    os.pwrite(self._index.fileno(), place, position * _PLACE.size)
                    self.positions = max(self.positions, position + 1)
                self._indexed_bytes += len(line)

    def get(self, position: int) -> str | None:
        """The row as it goes into the output."""
        if position >= self.positions:
            return None
        offset, length = _PLACE.unpack(os.pread(self._index.fileno(), _PLACE.size, position * _PLACE.size))
        if not length:
            return None
        line = os.pread(self._file.fileno(), length, offset).decode()
        head, comma, tail = line.rpartition(",")
        if _POSITION_LAST.fullmatch(comma + tail) and JOB_KEY not in head:
            return head + "}"
        return select_members(line.strip(), DECODER.decode(line).keys() - {POSITION_KEY, JOB_KEY})

    def begin(self, job: dict[str, Any]) -> None:
        """Cuts off whatever was not indexed, such as a torn last line. The next row will carry `job`."""
        self._file.truncate(self._indexed_bytes)
        self._unwritten_job = {"version": FORMAT_VERSION, **job}

    def append(self, rows: Sequence[tuple[int, str]]) -> None:
        lines = [f'{text[:-1]}, "{POSITION_KEY}": {position}}}\n' for position, text in rows]
        if self._unwritten_job:
            lines[0] = f'{lines[0][:-2]}, "{JOB_KEY}": {json.dumps(self._unwritten_job)}}}\n'
        data, size = memoryview(to_bytes("".join(lines))), self.size
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError:
            self._file.truncate(size)
            raise
        self._unwritten_job = None
        if time.monotonic() - self._synced_at > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced_at = time.monotonic()

    def _read_position(self, line: bytes) -> int | None:
        try:
            row = DECODER.decode(line.decode())
        except (ValueError, RecursionError):
            return None
        if not isinstance(row, dict):
            return None
        if JOB_KEY in row:
            version = row[JOB_KEY].get("version") if isinstance(row[JOB_KEY], dict) else None
            if version != FORMAT_VERSION:
                raise BulkError(f"{self.path} has format version {version}, which needs a newer tideloop")
            self.jobs.append(row[JOB_KEY])
        position = row.get(POSITION_KEY)
        return position if type(position) is int and 0 <= position < _MAX_POSITION else None


@contextmanager
def open_journal(output: Path) -> Iterator[Journal]:
    path = output.with_name(output.name + "-async")
    with open(path, "a+b", buffering=0) as file, tempfile.TemporaryFile() as index:
        try:
            # The kernel lets go of this however the process ends.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = _is_at(path, file)  # or else a job that just finished has removed it
        except BlockingIOError:
            is_ours = False
        if not is_ours:
            raise BulkError(f"another job is writing {output}")
        journal = Journal(path, file, index)
        try:
            yield journal
        finally:
            if journal.size == 0 and _is_at(path, file):
                path.unlink()


def _is_at(path: Path, file: IO[bytes]) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    return False
