"""Readers for a Hugging Face folder and for a transformers model in memory."""

import copy
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from engine.errors import ModelLoadError
from engine.models.configuration import names_own_code, read_config
from engine.models.files import (
    MODEL_WEIGHTS,
    find_folder,
    first_file,
    read_json,
    reading,
    refuse_foreign,
)
from engine.models.plain_config import plain_config
from engine.models.plain_tokenizer import plain_tokenizer
from engine.models.tensor_files import FileTensors

logger = logging.getLogger(__name__)

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


class FolderReader:
    def __init__(self, name: str, folder: Path, trust_remote_code: bool) -> None:
        weights = first_file(folder, MODEL_WEIGHTS)
        if weights is None or not (folder / "config.json").is_file():
            with reading(folder):
                refuse_foreign(name, [file.name for file in folder.iterdir()])
            missing = "config.json" if weights else f"weights ({', '.join(MODEL_WEIGHTS)})"
            raise ModelLoadError(f"{name} is not a Hugging Face checkpoint: it has no {missing}")
        self.folder, self.weights_file, self._trusted = folder, weights, trust_remote_code
        self._settings = read_json(folder / "config.json")
        self.plain_config = plain_config(self._settings)
        config = self.plain_config or self.config  # now, so that whoever opens the folder can explain a bad one
        self.has_own_code = trust_remote_code and names_own_code(getattr(config, "auto_map", None))
        self.tensors = FileTensors(weights)
        generation = folder / "generation_config.json"
        self.generation_config = read_json(generation) if generation.is_file() else {}

    @cached_property
    def config(self) -> Any:
        return read_config(self.folder, self._settings, self._trusted)

    def load_tokenizer(self) -> Any:
        plain = self.plain_config and plain_tokenizer(self.folder, self.plain_config.model_type)
        if plain is not None or not first_file(self.folder, _TOKENIZER_FILES):
            return plain
        return read_tokenizer(self.folder, self._trusted, self.config)


class MemoryReader:
    """Also its own `Tensors`. The caller's model is only ever read."""

    def __init__(self, model: Any, trust_remote_code: bool) -> None:
        from transformers import PreTrainedModel

        if hasattr(type(model), "get_base_model"):  # a PeftModel
            with reading("the PEFT model"):
                model = copy.deepcopy(model).merge_and_unload()
        if not isinstance(model, PreTrainedModel):
            raise ValueError(f"model must be a hub id, a folder or a transformers model; got {type(model)}")
        self.model_class, self._trusted, self._state = type(model), trust_remote_code, model.state_dict()
        name = self.model_class.__name__
        if any(tensor.is_meta for tensor in self._state.values()):
            raise ModelLoadError(f"some weights of this {name} are not in memory; give its folder instead")
        self.config = copy.deepcopy(model.config)
        self.config.architectures = [name]
        self.has_own_code = not self.model_class.__module__.startswith("transformers.models.")
        self.tensors, self.names = self, frozenset(self._state)
        self.generation_config = model.generation_config.to_diff_dict() if model.can_generate() else {}

    def read(self, name: str) -> torch.Tensor:
        return self._state[name]

    def load_tokenizer(self) -> Any:
        if not self.config.name_or_path:
            return None
        try:
            folder = find_folder(self.config.name_or_path, with_code=self._trusted)
        except ModelLoadError as error:
            logger.warning("Prompts must be token ids, as no tokenizer was given and %s", error)
            return None
        return read_tokenizer(folder, self._trusted, self.config)


def read_tokenizer(folder: Path, trust_remote_code: bool, config: Any = None) -> Any:
    """None if the folder has none. The model's `config` helps to choose the class of that model's own tokenizer."""
    from transformers import AutoTokenizer

    if not first_file(folder, _TOKENIZER_FILES):
        return None
    with reading(f"the tokenizer in {folder}"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, config=config)
    # A multimodal model may have it only there, where transformers reads it for the image processor alone.
    if getattr(tokenizer, "chat_template", "") is None and (template := folder / "chat_template.json").is_file():
        tokenizer.chat_template = read_json(template).get("chat_template")
    return tokenizer
