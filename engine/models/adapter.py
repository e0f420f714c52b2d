"""A PEFT LoRA adapter, merged into the weights as they load."""

import math
import re
from pathlib import Path
from typing import Any

import torch

from engine.errors import ModelLoadError
from engine.models.files import ADAPTER_WEIGHTS, first_file, read_json, reading
from engine.models.linear import GroupedLinear, QuantizedTensors, read_floats
from engine.models.reader import Tensors
from engine.models.tensor_files import FileTensors

ADAPTER_CONFIG = "adapter_config.json"
# The settings that this file honours or that cannot change its result. Any other that is on is left to PEFT.
_PLAIN_SETTINGS = {
    *("r", "lora_alpha", "use_rslora", "lora_dropout", "bias", "qalora_group_size", "megatron_core"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    *("peft_type", "peft_version", "task_type", "inference_mode", "auto_mapping"),
    *("base_model_name_or_path", "revision"),
}
# What the adapter may hold for a module, by how the tensor's name ends. The first that fits counts.
_PARTS = {
    "down": r"lora_A\.weight",
    "up": r"lora_B\.weight",
    "embedding_down": "lora_embedding_A",
    "embedding_up": "lora_embedding_B",
    "tokens": r"token_adapter\.trainable_tokens_delta",  # despite the name, whole rows
    "original": r"(token_adapter\.base_layer|base_layer|original_module)\.weight",
    "weight": r"(modules_to_save\.)?weight",
    "bias": r"(modules_to_save\.|base_layer\.)?bias",
}
_TENSOR_NAME = re.compile(r"base_model\.model\.(.+?)\.(?:" + "|".join(f"(?P<{p}>{e})" for p, e in _PARTS.items()) + ")")
_FACTORS = {"down", "up", "embedding_down", "embedding_up", "tokens"}
_LINEAR = re.compile(r"(.*\.)?(\w+_proj|w[123]|gate|router|shared_expert_gate|lm_head|embed_tokens)")
_TABLE = re.compile(r"(.*\.)?(embed_tokens|lm_head|wte|embed_in|embed_out|word_embeddings)")  # a row for each token
_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"


class Adapter:
    def __init__(self, folder: Path, dtype: str = "auto") -> None:
        """Merged weights are rounded once, to `dtype`. With "auto" that is the type of the weights they replace."""
        self.folder, weights = folder, first_file(folder, ADAPTER_WEIGHTS)
        if weights is None or not (folder / ADAPTER_CONFIG).is_file():
            raise ModelLoadError(f"{folder} is not a PEFT adapter: it needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS[0]}")
        self.settings: dict[str, Any] = read_json(folder / ADAPTER_CONFIG)
        if (kind := self.settings.get("peft_type")) != "LORA":
            raise ModelLoadError(f"{folder} is a {kind} adapter, and only LoRA adapters can be merged")
        for name in ("r", "lora_alpha"):
            if not isinstance(value := self.settings.get(name), int | float) or not value > 0:
                raise ModelLoadError(f"{name} in {folder / ADAPTER_CONFIG} must be above 0; got {value!r}")
        self.tensors, self.dtype = FileTensors(weights), getattr(torch, dtype, None)
        self.modules: dict[str, dict[str, str]] = {}  # for each, the tensor of each part
        for name in sorted(self.tensors.names):
            match = _TENSOR_NAME.fullmatch(name)
            self.modules.setdefault(match[1] if match else name, {})[str(match and match.lastgroup)] = name
        self.changes_tables = any(map(_TABLE.fullmatch, self.modules))

    def vocab_size(self, stated: int) -> int:
        """Of a model that states that size, once the adapter's tokens are added."""
        tables = {module: parts for module, parts in self.modules.items() if _TABLE.fullmatch(module)}
        with reading(f"the adapter {self.folder}"):
            saved = [len(self.tensors.read(name)) for parts in tables.values() if (name := _saved_weight(parts))]
            trained = [max(self._token_ids(module)) + 1 for module, parts in tables.items() if "tokens" in parts]
        return max(saved or [stated, *trained])

    def apply(self, tensors: Tensors, vocab_size: int, is_tied: bool) -> Tensors:
        """With the tensors that the adapter saved whole, and with `vocab_size` tokens. `merge` does the rest."""
        if not self.changes_tables and all(parts.keys() <= _FACTORS for parts in self.modules.values()):
            return tensors
        if self.unsupported_feature(tensors.names):
            return tensors
        if is_tied and "tokens" in (embedding := self.modules.get(_EMBEDDING, {})):
            self.modules.setdefault(_HEAD, {}).setdefault("tokens", embedding["tokens"])
        kind = _AdaptedQuantized if isinstance(tensors, QuantizedTensors) else _Adapted
        return kind(self, tensors, vocab_size, is_tied)

    def unsupported_setting(self, honoured: tuple[str, ...] = ()) -> str | None:
        for name, value in self.settings.items():
            is_plain_start = name == "init_lora_weights" and value in (True, "gaussian")
            if value and name not in (*_PLAIN_SETTINGS, *honoured) and not is_plain_start:
                return name
        return None

    def unsupported_feature(self, model_tensors: frozenset[str]) -> str | None:
        """What keeps `apply` and `merge` from doing the whole job."""
        if setting := self.unsupported_setting():
            return f"the adapter setting {setting}"
        known = {name.rpartition(".")[0] for name in model_tensors}
        known |= {_EMBEDDING, _HEAD} if _EMBEDDING in known else set()
        quantized = {name.rpartition(".")[0] for name in model_tensors if not name.endswith((".weight", ".bias"))}
        for module, parts in self.modules.items():
            if (
                module not in known
                or (_TABLE.fullmatch(module) and not (module in (_EMBEDDING, _HEAD) and _EMBEDDING in known))
                or (parts.keys() & _FACTORS and not _LINEAR.fullmatch(module))
                or (_saved_weight(parts) and module in quantized)
            ):
                return f"the adapter tensor {min(parts.values())}"
        return None

    def adapts(self, name: str) -> bool:
        """Whether `merge` changes that weight."""
        return name.endswith(".weight") and bool(self.modules.get(name.removesuffix(".weight"), {}).keys() & _FACTORS)

    def merge(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        module = name.removesuffix(".weight")
        if self.adapts(name):
            weight = self._merged(module, weight.to(torch.float32, copy=True)).to(self.dtype or weight.dtype)
        if self.changes_tables and module in (_EMBEDDING, _HEAD):
            self.require_all_tokens(module, weight)
        return weight

    def require_all_tokens(self, module: str, table: torch.Tensor) -> None:
        """Added rows start as NaN."""
        if (missing := table[:, 0].isnan()).any():
            raise ModelLoadError(
                f"the adapter {self.folder} adds the token {int(missing.int().argmax())}, but has no row for it in "
                f"{module}; both the embedding and the head must be saved with it"
            )

    def _merged(self, module: str, weight: torch.Tensor) -> torch.Tensor:
        parts, rank, (rows, columns) = self.modules[module], self.settings["r"], weight.shape
        scale = self.settings["lora_alpha"] / (rank**0.5 if self.settings.get("use_rslora") else rank)

        def read(part: str, *shape: int) -> torch.Tensor:
            if part not in parts:
                raise ModelLoadError(f"the adapter {self.folder} has only one of the two LoRA matrices of {module}")
            return read_floats(self.tensors, parts[part], *shape).float()

        if "tokens" in parts:
            with reading(f"trainable_token_indices in {self.folder / ADAPTER_CONFIG}"):
                ids = self._token_ids(module)
                weight.index_copy_(0, torch.tensor(ids), read("tokens", len(ids), columns))
        if parts.keys() & {"down", "up"}:
            weight.addmm_(read("up", rows, rank), read("down", rank, columns), alpha=scale)
        if parts.keys() & {"embedding_down", "embedding_up"}:
            weight.addmm_(read("embedding_down", rank, rows).T, read("embedding_up", columns, rank).T, alpha=scale)
        return weight

    def _token_ids(self, module: str) -> list[int]:
        """A tied head that lists none has the embedding's."""
        ids = self.settings["trainable_token_indices"]
        if not isinstance(ids, dict):
            return ids
        return next(own for each in (module, _EMBEDDING) for name, own in ids.items() if each.endswith(name))


def _saved_weight(parts: dict[str, str]) -> str | None:
    return parts.get("weight") or parts.get("original")


class _Adapted:
    def __init__(self, adapter: Adapter, base: Tensors, vocab_size: int, is_tied: bool) -> None:
        self._adapter, self._base, self._vocab_size = adapter, base, vocab_size
        self._saved = {
            f"{module}.{kind}": name
            for module, parts in adapter.modules.items()
            for kind, name in (("weight", _saved_weight(parts)), ("bias", parts.get("bias")))
            if name
        }
        self._tables = [f"{_EMBEDDING}.weight", f"{_HEAD}.weight"] if adapter.changes_tables else []
        # A tied pair starts as one matrix, which the adapter may have saved resized, and is then adapted as two.
        for module in (_EMBEDDING, _HEAD) if is_tied else ():
            if original := adapter.modules.get(module, {}).get("original"):
                self._saved = dict.fromkeys(self._tables, original) | self._saved
        self.names = base.names | self._saved.keys() | set(self._tables if is_tied else ())

    def read(self, name: str) -> torch.Tensor:
        stored = self._base.read(name if name in self._base.names else f"{_EMBEDDING}.weight")
        if name in self._saved:
            return self._adapter.tensors.read(self._saved[name]).to(self._adapter.dtype or stored.dtype)
        if name in self._tables and len(stored) != self._vocab_size:
            return torch.nn.functional.pad(stored, (0, 0, 0, self._vocab_size - len(stored)), value=math.nan)
        return stored


class _AdaptedQuantized(_Adapted):
    _base: QuantizedTensors

    @property
    def scheme(self) -> str:
        return self._base.scheme

    def read_quantized(self, name: str, outputs: int, inputs: int) -> GroupedLinear | None:
        is_replaced = f"{name}.weight" in (*self._saved, *self._tables)
        return None if is_replaced else self._base.read_quantized(name, outputs, inputs)
