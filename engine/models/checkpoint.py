"""A Hugging Face checkpoint on disk: its configuration, tokenizer and tensors."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm
from safetensors import safe_open

from engine.errors import ModelLoadError, describe

_INDEX = "model.safetensors.index.json"
_DOWNLOADS = ["*.json", "model*.safetensors", "*.model", "merges.txt", "vocab.txt", "*.jinja"]
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


class _PatientBar(tqdm):
    """Appears only after a second, so a model that is already downloaded loads in silence."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 1})


@contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except ModelLoadError:
        raise
    except Exception as error:  # the hub, transformers and safetensors each raise their own kinds
        raise ModelLoadError(f"cannot load {what}: {describe(error)}") from error


def _read_config(path: Path) -> Any:
    from transformers import CONFIG_MAPPING  # seconds to import, so not before it is needed

    with _reading(path):
        settings = json.loads(path.read_bytes())  # from bytes, a byte order mark or UTF-16 is understood
        if (model_type := settings.get("model_type")) not in CONFIG_MAPPING:
            raise ModelLoadError(f"cannot load {path}: the model type {model_type!r} is unknown")
        return CONFIG_MAPPING[model_type].from_dict(settings)


class Checkpoint:
    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.name = os.fspath(model)
        self.folder = self._find_folder()
        if not (self.folder / "config.json").is_file():
            raise ModelLoadError(f"{self.name} is not a Hugging Face checkpoint: it has no config.json")
        self.config = _read_config(self.folder / "config.json")
        self._file_of = self._index_tensors()

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        """Mapped from the file, which leaves memory again as soon as the tensor is dropped."""
        if name not in self._file_of:
            raise ModelLoadError(f"{self.name} lacks the tensor {name}")
        with _reading(self._file_of[name]), safe_open(self._file_of[name], "pt") as file:
            tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ModelLoadError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ModelLoadError(f"{name} is stored as {tensor.dtype}, which is not supported")
        return tensor

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if not any((self.folder / name).is_file() for name in _TOKENIZER_FILES):
            return None
        with _reading(f"the tokenizer of {self.name}"):
            return AutoTokenizer.from_pretrained(self.folder, config=self.config, trust_remote_code=False)

    def eos_ids(self, tokenizer: Any) -> tuple[int, ...]:
        """Every id that ends a text, the tokenizer's own first."""
        ids = getattr(self.config, "eos_token_id", None)
        if (path := self.folder / "generation_config.json").is_file():
            with _reading(path):
                ids = json.loads(path.read_bytes()).get("eos_token_id", ids)
        ids = [getattr(tokenizer, "eos_token_id", None), *(ids if isinstance(ids, list) else [ids])]
        return tuple(i for i in dict.fromkeys(ids) if isinstance(i, int) and 0 <= i < self.config.vocab_size)

    def _find_folder(self) -> Path:
        path = Path(self.name).expanduser()
        if path.is_dir():
            return path.resolve()
        if path.exists() or self.name.startswith(("/", ".", "~")):
            raise ModelLoadError(f"{self.name} is not a folder")
        with _reading(f"{self.name!r} as a folder or from the Hugging Face hub"):
            return Path(snapshot_download(self.name, allow_patterns=_DOWNLOADS, tqdm_class=_PatientBar))

    def _index_tensors(self) -> dict[str, Path]:
        files = ["model.safetensors"]
        if not (self.folder / files[0]).is_file():
            if not (self.folder / _INDEX).is_file():
                raise ModelLoadError(f"{self.name} has neither model.safetensors nor {_INDEX}")
            with _reading(self.folder / _INDEX):
                files = sorted(set(json.loads((self.folder / _INDEX).read_bytes())["weight_map"].values()))
        file_of: dict[str, Path] = {}
        for name in files:
            with _reading(self.folder / name), safe_open(self.folder / name, "pt") as file:
                file_of |= dict.fromkeys(file.keys(), self.folder / name)
        return file_of
