"""A model in any format, with the adapter and the tokenizer that the options choose for it."""

import copy
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from engine.config import EngineConfig, is_revision
from engine.errors import ModelLoadError
from engine.models.adapter import ADAPTER_CONFIG, Adapter
from engine.models.configuration import require_causal
from engine.models.files import ADAPTER_WEIGHTS, MODEL_WEIGHTS, find_folder, first_file, is_local, reading
from engine.models.gguf.naming import choose, is_gguf, split_choice
from engine.models.huggingface import FolderReader, MemoryReader, read_tokenizer
from engine.models.megatron import is_megatron
from engine.models.reader import ModelReader
from engine.models.rope_scaling import dynamic_ropes, fix_dynamic_scaling, override_scaling
from engine.models.task import refuse_pooling_model
from engine.models.updates import SavedTensor, UpdatedTensors
from engine.text.lazy_tokenizer import as_transformers

ModelSource = str | os.PathLike[str] | torch.nn.Module

_SET_BY_TRAINING = re.compile("^_|version|dtype|architectures|use_cache|token_id|initializer|drop|loss|^output_")


class Checkpoint:
    def __init__(
        self,
        model: ModelSource,
        options: EngineConfig | None = None,
        paths: dict[str, Path] | None = None,
        updates: Mapping[str, SavedTensor] | None = None,
        *,
        may_be_adapter: bool = True,
    ) -> None:
        """With the `paths` of an earlier one, neither the hub nor the working directory is asked again."""
        self._may_be_adapter = may_be_adapter
        self.model, self.paths = model, paths or {}
        self.options = options = options or EngineConfig()
        self.max_seq_len = options.max_seq_len
        if options.revision and not paths:
            _require_hub_id(model)
        self.adapter: Adapter | None = None
        if options.adapter is not None:
            self.adapter = Adapter(self._locate(options.adapter, ADAPTER_WEIGHTS), options.dtype)
        if isinstance(model, str | os.PathLike):
            self.name, self.reader = os.fspath(model), self._open(os.fspath(model), options.revision)
        else:
            self.name, self.reader = type(model).__name__, MemoryReader(model, options.trust_remote_code)
        plain = getattr(self.reader, "plain_config", None)
        may_add_tokens = self.adapter is not None and self.adapter.changes_tables
        if may_add_tokens or options.rope_scaling is not None or dynamic_ropes(plain, options.max_seq_len):
            plain = None
        # These two have the values of `config` that the engine reads, if possible without importing transformers.
        self.model_config = plain or self.config
        require_causal(self.name, self.model_config, self.reader.has_own_code)
        self.text_config = plain or self.config.get_text_config(decoder=True)
        with reading(f"the configuration of {self.name}"):
            self.vocab_size: int = self.text_config.vocab_size
        self.unadapted_tensors = UpdatedTensors(self.reader.tensors, updates) if updates else self.reader.tensors
        self.tensors = self.unadapted_tensors
        if self.adapter is not None:
            is_tied = getattr(self.model_config, "tie_word_embeddings", False)
            self.tensors = self.adapter.apply(self.tensors, self.vocab_size, is_tied)

    @cached_property
    def config(self) -> Any:
        """Of transformers, with the adapter's vocabulary and the RoPE scaling that the options ask for."""
        config, scaling = copy.deepcopy(self.reader.config), self.options.rope_scaling
        text = config.get_text_config(decoder=True)
        if self.adapter is not None and self.adapter.changes_tables:
            text.vocab_size = self.adapter.vocab_size(text.vocab_size)
        if self.reader.has_own_code:
            if scaling is not None:
                raise ValueError("rope_scaling cannot apply to a model with its own code; edit its config.json")
            return config
        if scaling is not None:
            override_scaling(text, scaling)
        fix_dynamic_scaling(text, self.max_seq_len)
        return config

    def settings(self) -> dict[str, Any]:
        """Those that two versions of one model share."""
        settings = {"model_type": self.config.model_type} | self.config.get_text_config(decoder=True).to_dict()
        return {name: value for name, value in settings.items() if not _SET_BY_TRAINING.search(name)}

    def load_tokenizer(self) -> Any:
        """The one in the options, else the adapter's, else the model's, else None."""
        tokenizer = self._given_tokenizer
        if tokenizer is None and self.adapter is not None:
            tokenizer = read_tokenizer(self.adapter.folder, self.options.trust_remote_code, self.config)
        return self.reader.load_tokenizer() if tokenizer is None else tokenizer

    def eos_ids(self, tokenizer: Any) -> tuple[int, ...]:
        """Every id that ends a text, the tokenizer's own first."""
        ids = self.reader.generation_config.get("eos_token_id")
        for config in (self.model_config, self.text_config):
            ids = getattr(config, "eos_token_id", None) if ids is None else ids
        ids = [getattr(tokenizer, "eos_token_id", None), *(ids if isinstance(ids, list) else [ids])]
        return tuple(i for i in dict.fromkeys(ids) if isinstance(i, int) and 0 <= i < self.vocab_size)

    def _locate(
        self, source: str | os.PathLike[str], weights: tuple[str, ...] = (), revision: str | None = None
    ) -> Path:
        """Symbolic links are followed once for each opening, so that all its files come from one place."""
        name, trusted = os.fspath(source), self.options.trust_remote_code
        local = split_choice(name)[0] if MODEL_WEIGHTS[0] in weights else name
        path = self.paths.get(name) or Path(local).expanduser().absolute()
        if not (name and path.is_dir()) and not is_megatron(path) and not is_gguf(path):
            path = find_folder(self.paths.get(name, name), weights, revision=revision, with_code=trusted)
        self.paths[name] = path
        return path.resolve()

    def _open(self, name: str, revision: str | None = None) -> ModelReader:
        """The one place that tells the formats apart."""
        folder = self._locate(name, MODEL_WEIGHTS + ADAPTER_WEIGHTS, revision or self._trained_revision(name))
        if file := _gguf_file(name, self.paths[name]):
            from engine.models.gguf.reader import GgufReader  # slow to import

            return GgufReader(file)
        if is_megatron(self.paths[name]):
            from engine.models.megatron.checkpoint import MegatronCheckpoint  # slow to import

            return MegatronCheckpoint(folder, self._given_tokenizer)
        if not (folder / ADAPTER_CONFIG).is_file():
            refuse_pooling_model(name, folder)
            return FolderReader(name, folder, self.options.trust_remote_code)
        base = self._adopt_adapter(name, folder)
        try:
            return self._open(base)
        except ModelLoadError as error:
            raise ModelLoadError(f"cannot load the base model of the adapter {name}: {error}") from error

    def _trained_revision(self, name: str) -> str | None:
        """The revision that the adapter records for that model."""
        if self.adapter is None or self.adapter.settings.get("base_model_name_or_path") != name:
            return None
        if (revision := self.adapter.settings.get("revision")) and not is_revision(revision):
            raise ModelLoadError(f"the revision in {self.adapter.folder / ADAPTER_CONFIG} is not valid: {revision!r}")
        return None if revision == "unsloth" else revision  # that library once wrote its own name there

    def _adopt_adapter(self, name: str, folder: Path) -> str:
        """Returns the model that the adapter was trained on."""
        if first_file(folder, MODEL_WEIGHTS):
            raise ModelLoadError(
                f"{name} holds both a model and an adapter, which may or may not be merged into it already; "
                "move the adapter to a folder of its own"
            )
        if not self._may_be_adapter:
            raise ModelLoadError(f"{name} is an adapter, and not a whole model; load_adapter takes it")
        if self.adapter is not None:
            raise ModelLoadError(f"{name} is itself an adapter, and only one adapter can be merged")
        self.adapter = Adapter(folder, self.options.dtype)
        base = self.adapter.settings.get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise ModelLoadError(f"the adapter {name} names no base model; load that, and give this as adapter")
        return base

    @cached_property
    def _given_tokenizer(self) -> Any:
        given, trusted = as_transformers(self.options.tokenizer), self.options.trust_remote_code
        if given is None:
            return None

        from transformers import PreTrainedTokenizerBase

        if isinstance(given, PreTrainedTokenizerBase):
            return copy.deepcopy(given)  # using it resets its padding and truncation
        if not isinstance(given, str | os.PathLike):
            raise ValueError(f"tokenizer must be a hub id, a folder or a transformers tokenizer; got {type(given)}")
        try:
            folder = self._locate(given)
        except ModelLoadError as error:
            raise ModelLoadError(f"cannot find the tokenizer: {error}") from error
        if (tokenizer := read_tokenizer(folder, trusted)) is None:
            raise ModelLoadError(f"{given} has no tokenizer")
        return tokenizer


def _require_hub_id(model: ModelSource) -> None:
    is_named = isinstance(model, str | os.PathLike)
    if not is_named or is_local(split_choice(str(model))[0]):
        source = model if is_named else "a model that is already loaded"
        raise ValueError(f"revision cannot apply to {source}: it chooses among the versions of a hub id")


def _gguf_file(name: str, path: Path) -> Path | None:
    """Unless one is chosen, any other checkpoint in the same folder comes first."""
    source, choice = split_choice(name)
    if not path.is_dir():
        return path.parent.resolve() / path.name if is_gguf(path) else None
    if choice is None and (first_file(path, (*MODEL_WEIGHTS, ADAPTER_CONFIG)) or is_megatron(path)):
        return None
    with reading(folder := path.resolve()):
        files = [file.relative_to(folder).as_posix() for file in (*folder.glob("*"), *folder.glob("*/*"))]
    return next((folder / file for file in choose(source, files, choice)), None)
