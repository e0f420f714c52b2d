"""Which files make up a GGUF model, and which of several models a name asks for."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from engine.errors import ModelLoadError
from engine.models.files import reading

MAGIC = b"GGUF"
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj|(^|/)\.|(^|/)imatrix[^/]*$|\.imatrix\.gguf$", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    """Also for a file without the suffix, as Ollama stores them."""
    if not path.is_file():
        return False
    with reading(path), path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(MAGIC)) == MAGIC


def split_choice(name: str) -> tuple[str, str | None]:
    """A hub id or a folder, and the file or the type that follows its colon."""
    source, colon, choice = name.rpartition(":")
    return (source, choice) if colon and source and choice and not os.path.exists(name) else (name, None)


def parts(file: str) -> list[str]:
    """All the files of the model that this one belongs to, in order."""
    if not (match := _PART.fullmatch(file)):
        return [file]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05d}-of-{count}{suffix}" for number in range(1, max(1, int(count)) + 1)]


def models_among(files: Sequence[str], choice: str | None = None) -> list[str]:
    """The first file of each that fits the choice."""
    if choice and choice in files and choice.lower().endswith(".gguf"):
        return parts(choice)[:1]
    models = {parts(file)[0] for file in files if file.lower().endswith(".gguf") and not _NO_MODEL.search(file)}
    word = re.compile(rf"(^|[-._/]){re.escape(choice)}([-./]|$)" if choice else "", re.IGNORECASE)
    return sorted(filter(word.search, models))


def choose(source: str, files: Sequence[str], choice: str | None) -> list[str]:
    """The parts of the one model that is asked for. There are none if the files hold no GGUF model."""
    models = models_among(files, choice)
    if len(models) > 1:
        raise ModelLoadError(
            f"{source} has several GGUF models; choose one by its type or file name, as in {source}:{models[0]}, "
            f"from {', '.join(models)}"
        )
    if choice is not None and not models:
        raise ModelLoadError(
            f"{source} has no GGUF model {choice!r}; it has {', '.join(models_among(files)) or 'none'}"
        )
    return parts(models[0]) if models else []
