"""Writes a folder that transformers loads, holding one shard of the weights in memory at a time."""

import copy
import json
import logging
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tqdm import tqdm

from deploy.export.destination import ExportError
from engine.backends.transformers.loading import load_module
from engine.config import EngineConfig
from engine.models.checkpoint import Checkpoint, ModelSource
from engine.models.gguf.stacking import for_transformers
from engine.models.huggingface import FolderReader, MemoryReader, read_tokenizer
from engine.models.quantized import quantization_settings
from engine.text.lazy_tokenizer import as_transformers

logger = logging.getLogger(__name__)

SHARD_BYTES = 2 * 2**30
_TOKENIZER_TRIAL = "It's 12345 o'clock, café — 你好!\n\n    x += 1"


def write_huggingface(model: ModelSource, folder: Path, *, progress: bool = True, **loading: Any) -> None:
    """`loading` has the engine's options that choose the model. A `dtype` is that of an adapter's merged weights."""
    options = EngineConfig(**loading)
    checkpoint, trust_remote_code = Checkpoint(model, options), options.trust_remote_code
    if checkpoint.adapter is not None and quantization_settings(checkpoint):
        raise ExportError(
            f"an adapter cannot be exported into the quantized weights of {checkpoint.name}; "
            "export it with the unquantized model, or give it to the engine as adapter"
        )
    pretrained = as_transformers(checkpoint.load_tokenizer())
    config = copy.deepcopy(checkpoint.config)
    if checkpoint.adapter is not None and checkpoint.adapter.changes_tables:  # both are written, and may differ
        config.tie_word_embeddings = False
    config.save_pretrained(folder)
    _copy_other_files(checkpoint, folder, trust_remote_code)
    if pretrained is not None:
        _write_tokenizer(pretrained, folder, trust_remote_code)
    try:
        _write_weights(checkpoint, options, folder, progress)
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from error
    for shard in folder.glob("*.safetensors"):  # which only their owner could read
        shutil.copymode(folder / "config.json", shard)
    generation = dict(checkpoint.reader.generation_config)
    if eos_ids := checkpoint.eos_ids(pretrained):
        generation["eos_token_id"] = list(eos_ids)
    _write_json(folder / "generation_config.json", generation)


def _copy_other_files(checkpoint: Checkpoint, folder: Path, with_code: bool) -> None:
    if isinstance(checkpoint.reader, FolderReader):
        for pattern in ("*processor_config.json", "LICENSE*", "NOTICE*", *["*.py"] * with_code):
            for file in filter(Path.is_file, checkpoint.reader.folder.glob(pattern)):
                shutil.copyfile(file, folder / file.name)


def _write_tokenizer(tokenizer: Any, folder: Path, trust_remote_code: bool) -> None:
    tokenizer.save_pretrained(folder)
    reloaded = read_tokenizer(folder, trust_remote_code)
    if reloaded.encode(_TOKENIZER_TRIAL) != tokenizer.encode(_TOKENIZER_TRIAL):
        logger.warning(
            "For this model type, AutoTokenizer chooses %s, which splits text differently; load the tokenizer with %s",
            type(reloaded).__name__,
            type(tokenizer).__name__,
        )


def _write_weights(checkpoint: Checkpoint, options: EngineConfig, folder: Path, progress: bool) -> None:
    adapter = checkpoint.adapter
    if isinstance(checkpoint.reader, MemoryReader) or (
        adapter and adapter.unsupported_feature(checkpoint.tensors.names)
    ):
        # Only transformers knows which of a live model's tensors are tied, and only PEFT can merge this adapter.
        if options.dtype == "auto" or adapter is None:
            options = replace(options, dtype=checkpoint.config.dtype or "float32")
        load_module(checkpoint, torch.device("cpu"), options).save_pretrained(folder, max_shard_size=SHARD_BYTES)
        return

    shards: list[list[str]] = []
    total_size = 0
    for shard in _shards(checkpoint, progress):
        save_file(shard, folder / f"{len(shards)}.safetensors", metadata={"format": "pt"})
        shards.append(list(shard))
        total_size += sum(tensor.nbytes for tensor in shard.values())
    if len(shards) == 1:
        (folder / "0.safetensors").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file_name = f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / f"{number}.safetensors").rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    _write_json(folder / "model.safetensors.index.json", index)


def _shards(checkpoint: Checkpoint, progress: bool) -> Iterator[dict[str, torch.Tensor]]:
    """Each is emptied when the next is asked for."""
    shard: dict[str, torch.Tensor] = {}
    tensors, size = for_transformers(checkpoint.tensors, checkpoint.config.model_type), 0
    for name in tqdm(sorted(tensors.names), "Exporting", unit=" tensors", disable=not progress, mininterval=1):
        tensor = tensors.read(name)
        if checkpoint.adapter is not None:
            tensor = checkpoint.adapter.merge(name, tensor)
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor.contiguous()
        size += tensor.nbytes
    yield shard


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
