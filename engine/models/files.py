"""Finds a checkpoint's folder, on disk or on the Hugging Face hub, and says what a foreign one is."""

import ctypes
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import filter as matching
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engine.errors import ModelLoadError, describe

# Each in order of preference: a repository often has the same weights in several forms.
MODEL_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_FOREIGN_FORMATS = {
    ("*.nemo", "context/model.yaml", "latest_checkpointed_iteration.txt", "*.distcp"): (
        "a Megatron or NeMo checkpoint; download it, and give its path"
    ),
    ("*.engine", "rank0.safetensors"): (
        "built for TensorRT-LLM and cannot be converted back; use the Hugging Face checkpoint that it was built from"
    ),
    ("*.onnx", "openvino_model.xml"): (
        "an ONNX or OpenVINO export and cannot be converted back; use the Hugging Face checkpoint that it came from"
    ),
    ("consolidated*.pth", "consolidated*.safetensors"): (
        "in Meta's or Mistral's own format; convert it with transformers' "
        "convert_llama_weights_to_hf.py or convert_mistral_weights_to_hf.py"
    ),
}


@contextmanager
def reading(what: object) -> Iterator[None]:
    try:
        yield
    except ModelLoadError:
        raise
    except Exception as error:  # the hub, transformers, PEFT and safetensors each raise their own kinds
        raise ModelLoadError(f"cannot load {what}: {describe(error)}") from error


def first_file(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def stamp(path: Path) -> tuple[int, ...]:
    """Differs once the file is replaced or written to."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def mapped_bytes(path: Path, opened: tuple[int, ...], offset: int, size: int) -> np.ndarray:
    """They leave memory again as soon as they are dropped. `opened` is the file's stamp when `offset` was read."""
    with reading(path):
        if stamp(path) != opened:
            raise ModelLoadError(f"{path} changed while it was being loaded")
        # Unlike Python's, torch's mapping keeps no file open, and an export holds thousands.
        return torch.from_file(str(path), shared=False, size=offset + size, dtype=torch.uint8).numpy()[offset:]


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        settings = json.loads(path.read_bytes())  # from bytes, a byte order mark or UTF-16 is understood
    if not isinstance(settings, dict):
        raise ModelLoadError(f"cannot load {path}: it is not a JSON object")
    return settings


def shard_of_tensors(index: Path) -> dict[str, str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(file, str) for file in shards.values()):
        raise ModelLoadError(f"cannot load {index}: it needs a weight_map from tensors to files")
    return shards


def is_local(name: str) -> bool:
    return not name or name.startswith(("/", ".", "~")) or os.path.exists(name)


def find_folder(
    source: str | os.PathLike[str], weights: Sequence[str] = (), *, revision: str | None = None, with_code: bool = False
) -> Path:
    """From the hub come the small files, and the first of `weights` that the repository has.

    In place of a model's weights may come a GGUF model, and then the result is its file.
    """
    name = os.fspath(source)
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path.resolve()
    if is_local(name):
        if path.is_file():
            refuse_foreign(name, [path.name])
        raise ModelLoadError(f"{name!r} is not a folder")

    from engine.models.hub import download  # slow to import

    return download(name, revision, weights, with_code)


def refuse_foreign(name: object, files: Sequence[str]) -> None:
    for patterns, explanation in _FOREIGN_FORMATS.items():
        if any(matching(files, pattern) for pattern in patterns):
            raise ModelLoadError(f"{name} is not a Hugging Face checkpoint: it is {explanation}")


def trim_heap() -> None:
    """Returns what reading has freed to the system. glibc would keep it, which raises the peak while loading."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
