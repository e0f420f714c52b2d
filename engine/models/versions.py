"""Which weights an engine serves, in a form from which any of its processes can open the same ones."""

import hashlib
import os
import zlib
from collections import deque
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from engine.config import EngineConfig
from engine.errors import ModelLoadError
from engine.models.checkpoint import Checkpoint, ModelSource
from engine.models.files import is_local
from engine.models.huggingface import FolderReader
from engine.models.linear import QuantizedTensors, require_finite
from engine.models.reader import Tensors
from engine.models.updates import SavedTensor, save_updates
from engine.models.weights import DecoderWeights, missing_from_decoder

# Fewer in other formats than safetensors, where a tensor is read whole.
SAMPLED_SAFETENSORS, SAMPLED_TENSORS = 512, 12
SAMPLED_NUMBERS = 1024


@dataclass(frozen=True)
class WeightVersion:
    number: int
    model: ModelSource
    options: EngineConfig
    paths: dict[str, Path]  # as they were given
    resolved_paths: dict[str, Path]
    # Digests of the start of the tensors. They show that files were overwritten, without reading a whole model.
    fingerprint: dict[str, bytes]
    dtype: torch.dtype | None  # that the engine computes in, where that is known; it stays as at the start
    updates: dict[str, SavedTensor] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: Checkpoint, earlier: "WeightVersion | None" = None) -> "WeightVersion":
        paths = checkpoint.paths
        # A file may be a link into the hub's cache, where it has another name.
        resolved = {name: p.resolve() if p.is_dir() else p.parent.resolve() / p.name for name, p in paths.items()}
        number, dtype = (earlier.number, earlier.dtype) if earlier else (0, _compute_dtype(checkpoint))
        return cls(number, checkpoint.model, checkpoint.options, paths, resolved, _fingerprint(checkpoint), dtype)

    def open(self) -> Checkpoint:
        """Refuses files that hold other weights by now."""
        # A replica on another machine has its own copy of a hub id.
        paths = {name: path for name, path in self.resolved_paths.items() if path.exists() or is_local(name)}
        checkpoint = self._open(paths)
        if self.updates:  # a path may have replaced the checkpoint that they were checked against
            _require_unquantized(checkpoint)
            if unknown := self.updates.keys() - checkpoint.reader.tensors.names:
                raise ModelLoadError(f"{checkpoint.name} has no tensor {min(unknown)}")
        found = _fingerprint(checkpoint, self.updates)
        if any(found.get(name) != digest for name, digest in self.fingerprint.items() if name not in self.updates):
            raise ModelLoadError(
                f"{checkpoint.name} has changed since the engine read it; give update_weights all of the new weights"
            )
        return checkpoint

    def has_weights_of(self, other: "WeightVersion") -> bool:
        return (self.number, self.fingerprint) == (other.number, other.fingerprint)

    def reread(self) -> "WeightVersion":
        """What the paths hold now. Once tensors were given, those stay."""
        if self.updates:
            return self
        current = WeightVersion.of(checkpoint := self._open(self.paths), self)
        if current.fingerprint == self.fingerprint:
            return current
        self._check_tensors(checkpoint)
        return replace(current, number=self.number + 1)

    def read_update(self, weights: Any) -> "Update":
        """Checks a path or named tensors, for `updated`."""
        if isinstance(weights, str | os.PathLike):
            self._check_tensors(checkpoint := _open_other(weights, replace(self.options, revision=None), self.paths))
            return WeightVersion.of(checkpoint, self)
        weights = weights.state_dict() if isinstance(weights, torch.nn.Module) else weights
        if not isinstance(weights, Iterable):
            raise ModelLoadError(f"new weights are a path, or pairs of a name and a tensor; got {type(weights)}")
        _require_unquantized(base := self._open(self.resolved_paths))
        is_tied = bool(getattr(base.model_config, "tie_word_embeddings", False))
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        return save_updates(pairs, base.reader.tensors, is_tied, self.dtype)

    def updated(self, update: "Update") -> "WeightVersion":
        if isinstance(update, WeightVersion):
            return replace(update, number=self.number + 1)
        return replace(self, number=self.number + 1, updates=self.updates | update)

    def _check_tensors(self, checkpoint: Checkpoint) -> None:
        """Also their names and shapes, as an engine that sleeps without its weights would load them too late."""
        for name in sorted(checkpoint.tensors.names):
            require_finite(f"{name} in {checkpoint.name}", checkpoint.tensors.read(name), self.dtype)
        if missing_from_decoder(checkpoint) is None:
            _read_all(DecoderWeights(checkpoint))

    def _open(self, paths: dict[str, Path]) -> Checkpoint:
        try:
            return Checkpoint(self.model, self.options, dict(paths), self.updates)
        except ModelLoadError as error:
            name = self.model if isinstance(self.model, str | os.PathLike) else type(self.model).__name__
            raise ModelLoadError(f"cannot load {name} again: {error}") from error


Update = WeightVersion | dict[str, SavedTensor]


def _open_other(path: Any, options: EngineConfig, known: dict[str, Path]) -> Checkpoint:
    from_options = {
        os.fspath(each) for each in (options.adapter, options.tokenizer) if isinstance(each, str | os.PathLike)
    }
    paths = {name: known[name] for name in from_options & known.keys()}
    return Checkpoint(path, options, paths, may_be_adapter=False)


def _compute_dtype(checkpoint: Checkpoint) -> torch.dtype | None:
    options, reader = checkpoint.options, checkpoint.reader
    if options.dtype != "auto":
        return getattr(torch, options.dtype)
    if options.backend == "transformers" or not isinstance(reader, FolderReader) or missing_from_decoder(checkpoint):
        return None
    embedding = min((name for name in reader.tensors.names if name.endswith("embed_tokens.weight")), default=None)
    return None if embedding is None else reader.tensors.read(embedding).dtype


def _require_unquantized(base: Checkpoint) -> None:
    if isinstance(base.reader.tensors, QuantizedTensors) or getattr(base.model_config, "quantization_config", None):
        raise ModelLoadError(f"{base.name} is stored quantized, so new weights for it must be a checkpoint's path")


def _read_all(weights: DecoderWeights) -> None:
    weights.embedding()
    weights.final_norm()
    if not weights.architecture.tied_head:
        weights.head()
    for index in range(len(weights.architecture.layers)):
        deque(weights.layer(index).mlps, maxlen=0)


def _fingerprint(checkpoint: Checkpoint, without: Container[str] = ()) -> dict[str, bytes]:
    def digests(tensors: Tensors, prefix: str, is_mapped: bool) -> dict[str, bytes]:
        names = sorted(tensors.names, key=lambda name: (zlib.crc32(name.encode()), name))
        in_layers = [name for name in names if any(map(str.isdigit, name))]  # not the large tables
        sampled = names[:SAMPLED_SAFETENSORS] if is_mapped else in_layers[:SAMPLED_TENSORS]
        return {prefix + name: _digest(tensors.read(name)) for name in sampled if prefix + name not in without}

    reader, adapter = checkpoint.reader, checkpoint.adapter
    is_mapped = isinstance(reader, FolderReader) and ".safetensors" in reader.weights_file.suffixes
    return digests(reader.tensors, "", is_mapped) | (digests(adapter.tensors, "adapter:", False) if adapter else {})


def _digest(tensor: torch.Tensor) -> bytes:
    return hashlib.blake2b(tensor.flatten()[:SAMPLED_NUMBERS].cpu().float().numpy().tobytes()).digest()
