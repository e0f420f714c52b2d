"""Loads an embedding model or a cross-encoder into the fastest encoder that can run it here."""

import logging
import os
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engine.backends.select import choose_device
from engine.backends.torch.device import Device
from engine.config import DEFAULT_BATCH_SIZE, EngineConfig
from engine.errors import ModelLoadError, describe
from engine.models.configuration import UNSTATED_SEQ_LEN
from engine.models.files import MODEL_WEIGHTS, find_folder, first_file, is_local, read_json, reading, trim_heap
from engine.models.huggingface import FolderReader
from engine.models.tensor_files import FileTensors
from engine.pooling.bert import BertWeights, first_position, missing_from_encoder
from engine.pooling.encoders.protocol import Encoder
from engine.pooling.encoders.torch import TorchEncoder
from engine.pooling.head import Head
from engine.pooling.params import PoolingParams
from engine.pooling.pipeline import Pipeline, read_pipeline
from engine.pooling.request import PoolingPreparer
from engine.pooling.tokens import TextEncoder, Tokens
from engine.pooling.wordpiece import plain_wordpiece
from engine.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

STEP_TOKENS = {"cpu": 1024, "cuda": 16384}
STEP_TEXTS = {"cpu": DEFAULT_BATCH_SIZE, "cuda": 256}
# The other options are about generating, and are refused.
_OPTIONS = (
    *("revision", "trust_remote_code", "pooling", "device", "dtype", "backend", "quantization", "num_threads"),
    *("max_batch_size", "max_seq_len", "max_queued_requests", "max_step_tokens"),
    *("gpu_memory_utilization", "kv_cache_memory_share"),  # they bound a cache, and an encoder keeps none
)
_HARMLESS = (("speculation", "off"), ("engine_process", "same"), ("engine_process", "auto"))


class PoolingModel:
    def __init__(self, model: Any, options: EngineConfig, folder: Path | None = None) -> None:
        """`folder` is where the model has been found already."""
        _refuse_options(model, options)
        self._name, self._options = os.fspath(model), options
        self._folder = folder or find_folder(
            model, MODEL_WEIGHTS, revision=options.revision, with_code=options.trust_remote_code
        )
        self._device = Device(choose_device(options))
        self.max_step_tokens = options.max_step_tokens or STEP_TOKENS[self._device.where.type]
        self.max_batch_size = options.max_batch_size or STEP_TEXTS[self._device.where.type]
        config, pipeline = self._open()
        if pipeline.task == "rerank" and options.pooling is not None:
            raise ValueError(f"pooling cannot apply to {self._name}, which is a cross-encoder")
        plain = plain_wordpiece(self._folder) if config.get("model_type") == "bert" else None
        pretrained = self._reader().load_tokenizer() if plain is None else plain
        texts = TextEncoder(pretrained, 2 if pipeline.task == "rerank" else 1, pipeline.lower_case)
        sizes = self._reader().config.get_text_config().to_dict() if missing_from_encoder(config) else config
        max_seq_len = _sequence_limit(sizes, pipeline.max_seq_length, pretrained.model_max_length, options.max_seq_len)
        if max_seq_len < texts.num_special + 2:
            raise ValueError(f"max_seq_len must be at least {texts.num_special + 2} for this model; got {max_seq_len}")
        self._encoder: Encoder | None
        self._encoder, self.head, output_size = self._load(config, pipeline, texts)
        self.backend_name, self.description = self._encoder.name, self._encoder.description
        self._settings = _lasting_settings(config, pipeline, output_size)
        self.preparer = PoolingPreparer(
            Tokenizer(pretrained),
            sizes["vocab_size"],
            max_seq_len,
            eos_ids=(),
            task=pipeline.task,
            texts=texts,
            output_size=output_size,
            prompts=pipeline.prompts,
            default_prompt=pipeline.default_prompt,
            pools_prompt=pipeline.pools_prompt,
        )

    def encode(self, batch: Sequence[Tokens]) -> list[np.ndarray]:
        assert self._encoder is not None
        if self.backend_name != "cpu" and self._options.num_threads not in (None, torch.get_num_threads()):
            torch.set_num_threads(self._options.num_threads or 1)  # here, as each thread has its own count
        return self._encoder.encode(batch)

    def release_weights(self) -> None:
        self._encoder = None
        self._device.return_memory()
        trim_heap()

    def reload_weights(self) -> None:
        """The weights may have changed since the start, but nothing that requests are prepared by."""
        config, pipeline = self._open()
        encoder, head, output_size = self._load(config, pipeline, self.preparer.texts)
        for name, value in _lasting_settings(config, pipeline, output_size).items():
            if value != self._settings[name]:
                raise ModelLoadError(f"{self._name} now holds another model, which needs a new engine: see {name}")
        self._encoder, self.head = encoder, head

    def _open(self) -> tuple[dict[str, Any], Pipeline]:
        config = read_json(path) if (path := self._folder / "config.json").is_file() else {}
        return config, read_pipeline(self._folder, config, self._options.pooling)

    def _reader(self) -> FolderReader:
        """It imports transformers, which takes seconds. It also explains a folder that is no checkpoint."""
        return FolderReader(self._name, self._folder, self._options.trust_remote_code)

    def _load(self, config: dict[str, Any], pipeline: Pipeline, texts: TextEncoder) -> tuple[Encoder, Head, int]:
        """Also the size of an output, from a trial that shows whether the parts fit together."""
        options, head = self._options, pipeline.head
        encoder: Encoder
        if (missing := missing_from_encoder(config)) or options.backend == "transformers":
            if options.backend not in ("auto", "transformers"):
                raise ValueError(f"backend={options.backend!r} needs our own encoder, which lacks {missing}")
            _refuse_quantization(options, f"this model runs on transformers{f', for {missing}' if missing else ''}")

            from engine.pooling.encoders.transformers import TransformersEncoder

            encoder = TransformersEncoder(self._reader(), self._device, options, pipeline.has_classifier)
        else:
            file = first_file(self._folder, MODEL_WEIGHTS) or self._reader().weights_file
            with reading(f"the configuration of {self._name}"):
                weights = BertWeights(config, FileTensors(file))
            encoder = _own_encoder(weights, self._device, options)
            head = replace(head, steps=(*weights.classifier(), *head.steps)) if pipeline.has_classifier else head
        with reading(f"{self._name}, whose parts do not fit together"):
            tokens = texts.encode(["a"] * texts.texts_per_input, UNSTATED_SEQ_LEN, PoolingParams())
            size = len(head(encoder.encode([tokens])[0], 0, PoolingParams()))
        if pipeline.task == "rerank" and size != 1:
            raise ModelLoadError(f"{self._name} gives {size} scores for a pair, and reranking needs one")
        return encoder, head, size


def _refuse_options(model: Any, options: EngineConfig) -> None:
    if not isinstance(model, str | os.PathLike):
        raise ValueError("pooling needs a checkpoint on disk: call save_pretrained, and pass that folder")
    if options.revision and is_local(os.fspath(model)):
        raise ValueError(f"revision cannot apply to {model}: it chooses among the versions of a hub id")
    default = EngineConfig()
    for name in (each.name for each in fields(options) if each.name not in _OPTIONS):
        if (value := getattr(options, name)) != getattr(default, name) and (name, value) not in _HARMLESS:
            raise ValueError(f"{name} cannot apply to {model}, which is an embedding model or a cross-encoder")


def _refuse_quantization(options: EngineConfig, reason: str) -> None:
    if options.quantization is not None:
        raise ValueError(f"quantization needs the cpu backend, and {reason}")


def _own_encoder(weights: BertWeights, device: Device, options: EngineConfig) -> Encoder:
    if options.backend == "cuda":
        raise ValueError("backend 'cuda' cannot run an encoder; with device='cuda', the torch backend does")
    if options.backend == "cpu" and device.is_gpu:
        raise ValueError(f"backend 'cpu' cannot run on device {device.where}")
    if options.backend != "torch" and not device.is_gpu:
        try:
            from engine.pooling.encoders.cpu import CpuEncoder
        except ImportError as error:
            reason = f"the native CPU extension is missing ({describe(error)}); run `make install`"
            if options.backend == "cpu":
                raise ModelLoadError(reason) from error
            logger.warning("FALLING BACK TO THE TORCH BACKEND, which is slower: %s", reason)
        else:
            dtype = weights.stored_dtype if options.dtype == "auto" else options.dtype
            return CpuEncoder(weights, options.quantization or dtype, options.num_threads)
    _refuse_quantization(options, "this model runs on torch")
    usual = weights.stored_dtype if device.is_gpu else "float32"
    return TorchEncoder(weights, device, usual if options.dtype == "auto" else options.dtype)


def _sequence_limit(config: dict[str, Any], stated: int | None, of_tokenizer: int, wanted: int | None) -> int:
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
    limit = positions - first_position(config) if positions > 0 else None
    if wanted and limit and wanted > limit:
        raise ValueError(f"max_seq_len is {wanted}, but this model's limit is {limit}")
    return wanted or int(min(stated or of_tokenizer, limit or stated or UNSTATED_SEQ_LEN))


def _lasting_settings(config: dict[str, Any], pipeline: Pipeline, output_size: int) -> dict[str, Any]:
    sizes = {name: config.get(name) for name in ("model_type", "vocab_size", "max_position_embeddings")}
    return sizes | vars(pipeline) | {"head": pipeline.head.modes, "the size of an embedding": output_size}
