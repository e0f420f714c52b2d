"""A GGUF model, presented as a Hugging Face one."""

import copy
from functools import cached_property
from pathlib import Path
from typing import Any

from engine.models.files import reading
from engine.models.gguf.header import read_model
from engine.models.gguf.settings import convert
from engine.models.gguf.tensors import FLOAT_TYPES, GgufTensors, QuantizedGgufTensors
from engine.models.gguf.tokenizer import Vocabulary
from engine.models.plain_config import plain_config

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GgufReader:
    has_own_code = False

    def __init__(self, path: Path) -> None:
        """`path` is the file, or any part of a split one."""
        self._path = path
        with reading(path):
            metadata, stored = read_model(path)
            self._settings, head_size = convert(path, metadata, stored)
            is_plain = all(each.type in FLOAT_TYPES for each in stored.values())
            self.tensors = (GgufTensors if is_plain else QuantizedGgufTensors)(stored, self._settings, head_size)
            self._vocabulary = Vocabulary(path, metadata)
            eos_ids = self._vocabulary.eos_ids()
        self._settings |= {"bos_token_id": self._vocabulary.token_id("bos"), "eos_token_id": eos_ids or None}
        self.plain_config = plain_config(copy.deepcopy(self._settings))
        sampling = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
        self.generation_config = {name: value for name, value in sampling.items() if value is not None}
        if self.generation_config:  # transformers refuses them without it, in an export
            self.generation_config["do_sample"] = True

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig  # seconds to import

        with reading(f"the settings of {self._path}"):
            return AutoConfig.for_model(**copy.deepcopy(self._settings))

    def load_tokenizer(self) -> Any:
        with reading(f"the tokenizer in {self._path}"):
            return self._vocabulary.tokenizer()
