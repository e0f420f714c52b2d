"""Finds the weights and settings under the path that a user gives, and names the layouts that cannot be read."""

import json
from dataclasses import dataclass
from fnmatch import filter as matching
from pathlib import Path

import yaml

from engine.errors import ModelLoadError
from engine.models.files import reading
from engine.models.megatron.storage import Folder

TRACKER = "latest_checkpointed_iteration.txt"
_ITERATIONS = "iter_[0-9]*"
_LEGACY_FILES = ("mp_rank_*", "tp_rank_*", "model_weights.ckpt", "model_optim_rng.pt")
_MARKERS = (
    *(TRACKER, _ITERATIONS, ".metadata", "*.distcp", "common.pt", "run_config.yaml"),
    *("context", "model_config.yaml", "*.nemo", *_LEGACY_FILES),
)
_CONVERT = "only torch_dist can be read, so load it in the framework that saved it, and save it in that format"


@dataclass(frozen=True)
class Layout:
    root: Folder  # has the settings and the tokenizer
    weights: Folder


def is_megatron(path: Path) -> bool:
    """Goes by file names alone. A Hugging Face checkpoint in the same folder comes first."""
    if not path.is_dir():
        return path.suffix == ".nemo" and path.is_file()
    names = Folder(path).names()
    if "config.json" in names and _any_match(names, "*.safetensors", "pytorch_model*.bin"):
        return False
    return _any_match(names, *_MARKERS)


def find_layout(path: Path) -> Layout:
    root = Folder(path) if path.is_dir() else _archive_root(path)
    names = root.names()
    if TRACKER in names or matching(names, _ITERATIONS):
        root = _newest_iteration(root)
    elif archives := matching(names, "*.nemo"):
        if len(archives) > 1 or not (path / archives[0]).is_file():
            raise ModelLoadError(f"{root} holds {', '.join(archives)}; give the path of the one to load")
        root = _archive_root(path / archives[0])
    names = root.names()
    weights = next((root / name for name in ("weights", "model_weights") if name in names), root)
    parent = Folder(root.path.parent, root.members)
    is_nemos = root.path.name in ("weights", "model_weights") and weights is root and "run_config.yaml" not in names
    if is_nemos and _any_match(parent.names(), "context", "model_config.yaml"):
        root = parent  # NeMo keeps the settings beside the weights' folder
    _require_finished(root, weights)
    return Layout(root, weights)


def _archive_root(path: Path) -> Folder:
    archive = Folder.from_archive(path)
    names = archive.names()
    is_wrapped = len(names) == 1 and (archive / names[0]).names() and not _any_match(names, *_MARKERS)
    return archive / names[0] if is_wrapped else archive


def _newest_iteration(run: Folder) -> Folder:
    found = matching(run.names(), _ITERATIONS)
    if (tracker := run.file(TRACKER)) is None:
        if len(found) > 1:
            raise ModelLoadError(f"{run} has no {TRACKER} to choose an iteration; give one, such as {run / found[-1]}")
        return run / found[0]
    with reading(tracker):
        text = str(yaml.load(tracker.read_settings(), yaml.BaseLoader) or "")  # this loader leaves numbers as text
    if not (text.isdecimal() and len(text) < 20) and text != "release":
        raise ModelLoadError(f"{tracker} must hold an iteration's number or the word release; it has {text[:40]!r}")
    name = text if text == "release" else f"iter_{int(text):07d}"
    if name not in run.names():
        advice = f"; the newest there is {found[-1]}" if found else ""
        raise ModelLoadError(f"{tracker} names {name}, which is missing{advice}")
    return run / name


def _require_finished(root: Folder, weights: Folder) -> None:
    names = weights.names()
    if legacy := [name for pattern in _LEGACY_FILES for name in matching(names, pattern)]:
        raise ModelLoadError(f"{weights / legacy[0]} is in Megatron's legacy format; {_CONVERT}")
    if (marker := root.path.with_name(f"{root.path.name}-unfinished")).exists():
        raise ModelLoadError(f"{root} is unfinished: NeMo's marker {marker.name} is still beside it")
    if not _any_match(names, "*.distcp", ".metadata", "metadata.json"):
        raise ModelLoadError(f"{weights} has no weights (*.distcp): the save did not finish, or they were not copied")
    if (description := weights.file("metadata.json")) is None:  # Megatron writes it last
        raise ModelLoadError(f"{weights / 'metadata.json'} is missing, so this checkpoint's save did not finish")
    with reading(description):
        stated = json.loads(description.read_settings())
        backend, version = stated["sharded_backend"], stated.get("sharded_backend_version", 1)
    if backend != "torch_dist":
        raise ModelLoadError(f"{description} names the legacy format {backend!r}; {_CONVERT}")
    if version != 1:
        raise ModelLoadError(f"{description} names version {version!r} of torch_dist, and only version 1 can be read")


def _any_match(names: list[str], *patterns: str) -> bool:
    return any(matching(names, pattern) for pattern in patterns)
