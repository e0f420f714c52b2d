"""Files in a folder or in a tar archive. An archive is read in place, so its paths never reach the file system."""

import io
import os
import posixpath
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from engine.errors import ModelLoadError
from engine.models.files import reading

MAX_SETTINGS_BYTES = 16 * 2**20


@dataclass(frozen=True, slots=True)
class Span:
    """A range of bytes on disk: a whole file, a member of an archive, or a part of either."""

    label: str
    path: Path
    start: int
    size: int

    def __str__(self) -> str:
        return self.label

    def part(self, start: int, size: int) -> "Span":
        if start + size > self.size:
            raise ModelLoadError(f"{self} is cut short: it has {self.size:,} bytes, and needs {start + size:,} or more")
        return Span(self.label, self.path, self.start + start, size)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Any error in the block is reported as this file's."""
        with reading(self), self.path.open("rb", buffering=0) as file:
            yield io.BufferedReader(_SpanReader(file, self))

    def read_settings(self) -> bytes:
        if self.size > MAX_SETTINGS_BYTES:
            raise ModelLoadError(f"{self} has {self.size:,} bytes, and the limit is {MAX_SETTINGS_BYTES:,}")
        with self.open() as file:
            return file.read()


class _SpanReader(io.RawIOBase):
    def __init__(self, file: io.FileIO, span: Span) -> None:
        self._file, self._span, self._position = file, span, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._span.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._span.start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(0, self._span.size - self._position)])
        self._position += count
        return count


@dataclass(frozen=True)
class Folder:
    path: Path  # inside an archive, it continues the archive's own path
    members: Mapping[Path, Span] | None = None  # all the archive's files

    @classmethod
    def from_archive(cls, path: Path) -> "Folder":
        with reading(path), path.open("rb") as file:
            if file.read(2) == b"\x1f\x8b":
                raise ModelLoadError(f"{path} is compressed; unpack it with `tar xf`, and give that folder")
            file.seek(0)
            try:
                entries = tarfile.open(fileobj=file, mode="r:").getmembers()  # noqa: SIM115
            except tarfile.ReadError as error:
                raise ModelLoadError(f"{path} is cut short or is not a tar archive: {error}") from error
        members = {}
        for entry in entries:
            name = posixpath.normpath(entry.name)
            if name.split("/")[0] in ("", ".."):
                raise ModelLoadError(f"{path} holds {entry.name!r}, a path that leads out of the archive")
            if entry.isfile() and not entry.issparse():
                members[path / name] = Span(str(path / name), path, entry.offset_data, entry.size)
            elif not entry.isdir():
                raise ModelLoadError(f"{path} holds {entry.name!r}, which is a link or another special file")
        return cls(path, members)

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, path=self.path / name)

    def names(self) -> list[str]:
        if self.members is not None:
            depth = len(self.path.parts)
            return sorted({path.parts[depth] for path in self.members if self.path in path.parents})
        with reading(self):
            return sorted(os.listdir(self.path)) if self.path.is_dir() else []

    def file(self, name: str) -> Span | None:
        """`name` may come from the checkpoint, so only a file directly in this folder is found."""
        if "/" in name:
            raise ModelLoadError(f"the checkpoint refers to {name!r}, which is not a file in {self}")
        path = self.path / name
        if self.members is not None:
            return self.members.get(path)
        with reading(path):
            return Span(str(path), path, 0, path.stat().st_size) if path.is_file() else None
