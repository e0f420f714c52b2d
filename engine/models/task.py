"""Tells embedding models and cross-encoders from models that generate."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from engine.errors import ModelLoadError
from engine.models.files import read_json, reading

MODULES_FILE = "modules.json"


class PoolingModelError(ModelLoadError):
    """Says where the model is, so that a caller that can run it need not ask the hub again."""

    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name, folder)
        self.name, self.folder = name, folder

    def __str__(self) -> str:
        return f"{self.name} is an embedding model or a cross-encoder, not a causal language model"


def refuse_pooling_model(name: str, folder: Path) -> None:
    config = folder / "config.json"
    if (folder / MODULES_FILE).is_file() or (config.is_file() and is_cross_encoder(read_json(config))):
        raise PoolingModelError(name, folder)


def is_cross_encoder(config: dict[str, Any]) -> bool:
    """A classifier with a single label."""
    labels = config.get("id2label")
    count = len(labels) if isinstance(labels, dict) else config.get("num_labels")
    return count == 1 and "ForSequenceClassification" in str(config.get("architectures"))


def read_modules(folder: Path) -> list[dict[str, Any]]:
    """Those of a sentence-transformers checkpoint, in the order in which they run."""
    with reading(path := folder / MODULES_FILE):
        modules = json.loads(path.read_bytes())
    if not isinstance(modules, list) or not all(map(_is_module, modules)):
        raise ModelLoadError(f"cannot load {path}: it must list modules, each with a type and a path inside its folder")
    return modules


def _is_module(module: Any) -> bool:
    if not isinstance(module, dict) or not all(isinstance(module.get(name), str) for name in ("type", "path")):
        return False
    path = PurePosixPath(module["path"])
    return not path.is_absolute() and ".." not in path.parts
