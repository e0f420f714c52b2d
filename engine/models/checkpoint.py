"""A Hugging Face model, on disk or in memory: its configuration, tokenizer, tensors and adapter."""

import copy
import logging
import os
from pathlib import Path
from typing import Any

import torch

from engine.config import EngineConfig
from engine.errors import ModelLoadError
from engine.models.adapter import ADAPTER_CONFIG, Adapter
from engine.models.configuration import read_config, require_causal
from engine.models.files import ADAPTER_WEIGHTS, MODEL_WEIGHTS, find_folder, read_json, reading, refuse_foreign
from engine.models.tensors import MODEL_FILES, Tensors, first_file

logger = logging.getLogger(__name__)

ModelSource = str | os.PathLike[str] | torch.nn.Module

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


class Checkpoint:
    def __init__(self, model: ModelSource, options: EngineConfig | None = None) -> None:
        self._options = options = options or EngineConfig()
        self.adapter = None if options.adapter is None else Adapter(options.adapter)
        self.folder: Path | None = None
        self.in_memory: Any = None
        if isinstance(model, str | os.PathLike):
            self._open(model)
        else:
            self._borrow(model)
        require_causal(self.name, self.config, self.has_own_code)
        self.text_config = self.config.get_text_config(decoder=True)
        with reading(f"the configuration of {self.name}"):
            self.vocab_size: int = self.text_config.vocab_size

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer, PreTrainedTokenizerBase

        given, trusted = self._options.tokenizer, self._options.trust_remote_code
        if isinstance(given, PreTrainedTokenizerBase):
            return copy.deepcopy(given)  # using it resets its padding and truncation
        if given is not None and not isinstance(given, str | os.PathLike):
            raise ValueError(f"tokenizer must be a hub id, a folder or a transformers tokenizer; got {type(given)}")
        if (folder := self._tokenizer_folder()) is None:
            return None
        # The configuration helps to choose the tokenizer's class, but only this model's tokenizer's.
        hint = {} if given is not None else {"config": self.config}
        with reading(f"the tokenizer in {folder}"):
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted, **hint)

    def eos_ids(self, tokenizer: Any) -> tuple[int, ...]:
        """Every id that ends a text, the tokenizer's own first."""
        ids = self._generation.get("eos_token_id")
        for config in (self.config, self.text_config):
            ids = getattr(config, "eos_token_id", None) if ids is None else ids
        ids = [getattr(tokenizer, "eos_token_id", None), *(ids if isinstance(ids, list) else [ids])]
        return tuple(i for i in dict.fromkeys(ids) if isinstance(i, int) and 0 <= i < self.vocab_size)

    def _open(self, model: str | os.PathLike[str]) -> None:
        trusted = self._options.trust_remote_code
        self.name = os.fspath(model)
        self.folder = folder = find_folder(model, MODEL_WEIGHTS + ADAPTER_WEIGHTS, with_code=trusted)
        if (folder / ADAPTER_CONFIG).is_file():
            base = self._adopt_adapter(folder)
            try:
                self._open(base)
            except ModelLoadError as error:
                raise ModelLoadError(f"cannot load the base model of the adapter {model}: {error}") from error
            return
        weights = first_file(folder, MODEL_FILES)
        if weights is None or not (folder / "config.json").is_file():
            with reading(folder):
                files = [*folder.iterdir(), *folder.glob("context/*")]
            refuse_foreign(self.name, [str(file.relative_to(folder)) for file in files])
            missing = "config.json" if weights else f"weights ({', '.join(MODEL_FILES)})"
            raise ModelLoadError(f"{self.name} is not a Hugging Face checkpoint: it has no {missing}")
        self.config = read_config(folder, trusted)
        self.has_own_code = trusted and "AutoModelForCausalLM" in (getattr(self.config, "auto_map", None) or ())
        self.tensors = Tensors.from_file(weights)
        generation = folder / "generation_config.json"
        self._generation = read_json(generation) if generation.is_file() else {}

    def _adopt_adapter(self, folder: Path) -> str:
        """Returns the model that the adapter was trained on."""
        if first_file(folder, MODEL_FILES):
            raise ModelLoadError(
                f"{self.name} holds both a model and an adapter, which may or may not be merged into it already; "
                "move the adapter to a folder of its own"
            )
        if self.adapter is not None:
            raise ModelLoadError(f"{self.name} is itself an adapter, and only one adapter can be merged")
        self.adapter = Adapter(folder)
        base = self.adapter.settings.get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise ModelLoadError(f"the adapter {self.name} names no base model; load that, and give this as adapter")
        return base

    def _borrow(self, model: Any) -> None:
        """The caller's model is only ever read."""
        from transformers import PreTrainedModel

        if hasattr(type(model), "get_base_model"):  # a PeftModel
            with reading("the PEFT model"):
                model = copy.deepcopy(model).merge_and_unload()
        if not isinstance(model, PreTrainedModel):
            raise ValueError(f"model must be a hub id, a folder or a transformers model; got {type(model)}")
        self.name, self.in_memory = type(model).__name__, model
        state = model.state_dict()
        if any(tensor.is_meta for tensor in state.values()):
            raise ModelLoadError(f"some weights of this {self.name} are not in memory; give its folder instead")
        self.config = copy.deepcopy(model.config)
        self.config.architectures = [self.name]
        self.has_own_code = not type(model).__module__.startswith("transformers.models.")
        self.tensors = Tensors(self.name, state)
        self._generation = model.generation_config.to_dict() if model.can_generate() else {}

    def _tokenizer_folder(self) -> Path | None:
        given, trusted = self._options.tokenizer, self._options.trust_remote_code
        if given is None and self.adapter is not None and first_file(self.adapter.folder, _TOKENIZER_FILES):
            return self.adapter.folder
        source = given if given is not None else self.folder or self.in_memory.name_or_path or None
        if source is None:
            return None
        try:
            folder = find_folder(source, with_code=trusted)
        except ModelLoadError as error:
            if given is not None:
                raise ModelLoadError(f"cannot find the tokenizer: {error}") from error
            logger.warning("Prompts must be token ids, as no tokenizer was given and %s", error)
            return None
        if first_file(folder, _TOKENIZER_FILES):
            return folder
        if given is not None:
            raise ModelLoadError(f"{given} has no tokenizer")
        return None
