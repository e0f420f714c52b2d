"""Keeps the paths that clients give, and all that the files there lead to, inside one folder."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from deploy.openai.errors import ApiError, invalid
from engine.models.files import read_json, shard_of_tensors

MAX_ENTRIES = 100_000


class AdminFolder:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._root = Path(root).resolve()

    def checked(self, field: str, given: str) -> Path:
        """An absolute path that exists, which the engine cannot take for a hub id. Raises `ApiError`."""
        try:
            path = Path(os.path.realpath(self._root / given))
            # Before anything else, so that no answer tells what exists outside.
            if not path.is_relative_to(self._root):
                raise ApiError(403, f"{field} must be inside the server's --admin_folder", field)
            if not path.exists():
                raise invalid(field, f"{given!r} is not in the server's --admin_folder, and nothing is downloaded")
            entries = list(islice(self._entries(field, path), MAX_ENTRIES + 1))
        except (OSError, ValueError) as error:
            raise invalid(field, f"cannot be read: {getattr(error, 'strerror', error)}") from None
        if len(entries) > MAX_ENTRIES:
            raise invalid(field, f"leads to over {MAX_ENTRIES} files")
        return path

    def _entries(self, field: str, path: Path) -> Iterator[Path]:
        """Each file and folder that a reader could open from there, once it is known to be inside."""
        pending, seen = [path, *_read_beside(path)], set()
        while pending:
            if (entry := pending.pop()) in seen:
                continue
            seen.add(entry)
            real, shown = Path(os.path.realpath(entry)), os.path.relpath(entry, self._root)
            if not real.is_relative_to(self._root):
                raise ApiError(403, f"{field} leads out of the server's --admin_folder, through {shown}", field)
            if real.is_dir():
                pending += real.iterdir()
            elif not real.exists():
                continue
            elif not real.is_file():  # reading a pipe would never end
                raise invalid(field, f"holds {shown}, which is not a regular file")
            elif entry.name.endswith(".index.json"):  # its shards' names are paths
                pending += (entry.parent.resolve() / shard for shard in set(shard_of_tensors(entry).values()))
            elif entry.name == "config.json" and "--" in str(read_json(entry).get("auto_map")):
                raise ApiError(403, f"{field} leads to code on the hub, through auto_map in {shown}", field)
            yield entry


def _read_beside(path: Path) -> list[Path]:
    """A GGUF file's other parts, and the settings that NeMo keeps beside a folder of weights."""
    if path.suffix == ".gguf":
        return list(path.parent.glob("*.gguf"))
    is_nemos = any(os.path.lexists(path.parent / name) for name in ("context", "model_config.yaml"))
    return [path.parent] if is_nemos and path.name in ("weights", "model_weights") else []
