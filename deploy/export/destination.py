"""An export appears under its name only when it is whole, and replaces nothing unasked."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

_EXPORT_MARKERS = ("config.json", "*/config.pbtxt")


class ExportError(RuntimeError):
    """The export could not be written. The message is one line."""


def check_destination(out: Path, overwrite: bool, sources: Iterable[object]) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise ExportError(f"{out} exists, and is not a folder")
    if out.is_mount() or Path.cwd().is_relative_to(out):
        raise ExportError(f"{out} is in use as a mount point or working folder; give a new folder inside it")
    if not any(out.iterdir()):
        return
    if not overwrite:
        raise ExportError(f"{out} exists already; give another folder, or replace it with --overwrite")
    for source in sources:
        if isinstance(source, str | os.PathLike) and Path(source).expanduser().resolve().is_relative_to(out):
            raise ExportError(f"{out} will not be replaced, as it holds {source}, which the export reads")
    if not any(any(out.glob(marker)) for marker in _EXPORT_MARKERS):
        raise ExportError(f"{out} will not be replaced, as it does not hold a model; remove it, or give another folder")


@contextmanager
def staged(out: Path, overwrite: bool) -> Iterator[Path]:
    """Gives an empty folder, which becomes `out` if the block ends well, and is removed if not."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name[:64]}.", suffix=".partial", dir=out.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()  # with the usual permissions, which a temporary folder lacks
        yield new
        for path in new.rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        try:
            if overwrite and out.exists():
                out.rename(old)
            new.rename(out)  # fails if something has filled `out` in the meantime
        except BaseException:
            if old.exists() and new.exists():
                old.rename(out)
            raise
