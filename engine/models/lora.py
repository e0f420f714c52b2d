"""A LoRA adapter that requests choose, which is kept apart from the weights."""

import logging
import os
import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from engine.errors import ModelLoadError
from engine.models.adapter import Adapter
from engine.models.architecture import Architecture, Experts
from engine.models.files import ADAPTER_WEIGHTS, find_folder, is_local, reading
from engine.models.linear import FLOATS, read_checked, require_finite
from engine.models.shard import Shard

logger = logging.getLogger(__name__)

_IN_LAYER = re.compile(r"(model\.)?(language_model\.)?(model\.)?layers\.(?P<index>\d+)\.(?P<module>.+)")
_READS_IMAGES = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_MERGE_INSTEAD = "which cannot change from request to request; the option `adapter` can merge it"


class Factors(NamedTuple):
    """A linear layer's result gains `cat(ups) @ down @ x`, in float32."""

    down: torch.Tensor  # [rank, inputs]
    ups: list[torch.Tensor]  # [outputs, rank], for each part of the layer


class _Role(NamedTuple):
    """One of the decoder's matrices. A dimension is a name as `Shard.share` takes it, or None, with a size."""

    modules: list[str]  # one for each part, and then any that stands for all parts
    outputs: list[tuple[str | None, int]]
    inputs: tuple[str | None, int]


class Lora:
    """Holds its own copy of the tensors, so its files may change. It can be pickled."""

    def __init__(self, source: str | os.PathLike[str], most_bytes: int) -> None:
        adapter, self.name = Adapter(find_folder(source, ADAPTER_WEIGHTS)), f"the adapter {os.fspath(source)}"
        if setting := adapter.unsupported_setting(honoured=("rank_pattern", "alpha_pattern")):
            raise ModelLoadError(f"{self.name} has the setting {setting}, {_MERGE_INSTEAD}")
        self.bytes, self._base_name = 0, str(adapter.settings.get("base_model_name_or_path") or "")
        self._layers: dict[int, dict[str, Factors]] = {}
        for module, parts in adapter.modules.items():
            if _READS_IMAGES.match(module):
                continue
            if not (place := _IN_LAYER.fullmatch(module)) or parts.keys() != {"down", "up"}:
                raise ModelLoadError(f"{self.name} has the tensor {min(parts.values())}, {_MERGE_INSTEAD}")
            down, up = (read_checked(adapter.tensors, parts[part], FLOATS) for part in ("down", "up"))
            self.bytes += 4 * (down.numel() + up.numel())
            self.require_room(most_bytes)
            self._layers.setdefault(int(place["index"]), {})[place["module"]] = self._scaled(adapter, module, down, up)
        if not self._layers:
            raise ModelLoadError(f"{self.name} adapts no layer of a language model")
        self._adapts_every_layer = _targets_every_layer(adapter.settings) and any(
            module.startswith("self_attn.") for module in self._layers[max(self._layers)]
        )

    def require_room(self, free_bytes: int) -> None:
        if self.bytes > free_bytes:
            raise ModelLoadError(f"{self.name} needs more than the {free_bytes} bytes left of max_adapter_bytes")

    def warn_if_not_for(self, model: object) -> None:
        """Two models can have the same shapes. A name proves nothing, as a copy or a quantization has another."""
        if isinstance(model, str) and not is_local(model) and not is_local(self._base_name):
            ours, theirs = (name.rpartition("/")[2].lower() for name in (model, self._base_name))
            if ours != theirs:
                logger.warning("Loaded %s on %s, although it was trained on %s", self.name, model, self._base_name)

    def check_fit(self, shape: Architecture) -> None:
        deque(self.layers(shape, Shard()), maxlen=0)

    def layers(self, shape: Architecture, shard: Shard) -> Iterator[dict[str, Factors]]:
        """Each layer's factors by role, of which the shard gets its part. Refuses a model that they do not fit."""
        if (last := max(self._layers)) >= len(shape.layers):
            raise self._misfit(f"it adapts layer {last}, and this model has {len(shape.layers)} layers")
        if self._adapts_every_layer and last + 1 < len(shape.layers):
            raise self._misfit(f"that had {last + 1} layers, and this model has {len(shape.layers)}")
        for index in range(len(shape.layers)):
            own, roles = self._layers.get(index, {}), _roles(shape, index)
            if others := own.keys() - {module for role in roles.values() for module in role.modules}:
                raise ModelLoadError(f"{self.name} adapts {min(others)} in layer {index}, {_MERGE_INSTEAD}")
            yield {name: self._join(index, role, shard) for name, role in roles.items() if own.keys() & role.modules}

    def _scaled(self, adapter: Adapter, module: str, down: torch.Tensor, up: torch.Tensor) -> Factors:
        def setting(name: str, patterns: str) -> float:
            own = (adapter.settings.get(patterns) or {}).items()
            return next(
                (value for key, value in own if re.fullmatch(rf"(.*\.)?({key})", module)), adapter.settings[name]
            )

        with reading(self.name):
            rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
            if down.ndim != 2 or up.ndim != 2 or not len(down) == up.shape[1] == rank:
                shapes = f"{tuple(down.shape)} and {tuple(up.shape)}"
                raise ModelLoadError(f"{self.name} states the rank {rank}, but {module} has the shapes {shapes}")
            scale = alpha / (rank**0.5 if adapter.settings.get("use_rslora") else rank)
            factors = Factors(down.to(torch.float32, copy=True), [up.float() * scale])
        for matrix in (factors.down, *factors.ups):
            require_finite(f"{module} in {self.name}", matrix, torch.float16)  # the narrowest that a backend keeps
        return factors

    def _join(self, index: int, role: _Role, shard: Shard) -> Factors:
        """The ranks of a role's modules follow each other, and a part is zero in those of the others."""
        sizes, downs, ups = [size for _, size in role.outputs], [], []
        for place, module in enumerate(role.modules):
            if (factors := self._layers[index].get(module)) is None:
                continue
            down, (up,) = factors
            before, outputs = (sum(sizes[:place]), sizes[place]) if place < len(sizes) else (0, sum(sizes))
            if (found := (len(up), down.shape[1])) != (expected := (outputs, role.inputs[1])):
                raise self._misfit(
                    f"its {module} in layer {index} has the shape {found}, and this model's has {expected}"
                )
            downs.append(down)
            ups.append(torch.nn.functional.pad(up, (0, 0, before, sum(sizes) - before - outputs)))

        def own(dimension: str | None, size: int) -> slice:
            share = range(size) if dimension is None else shard.share(dimension, size)
            return slice(share.start, share.stop)

        parts = zip(torch.cat(ups, 1).split(sizes), role.outputs, strict=True)
        return Factors(torch.cat(downs)[:, own(*role.inputs)], [part[own(*outputs)] for part, outputs in parts])

    def _misfit(self, difference: str) -> ModelLoadError:
        return ModelLoadError(f"{self.name} was made for another base model: {difference}")


def _targets_every_layer(settings: dict[str, Any]) -> bool:
    """False also where a pattern leaves that open."""
    if settings.get("layers_to_transform") is not None or settings.get("exclude_modules"):
        return False
    targets = settings.get("target_modules")
    return isinstance(targets, list) and not re.search(r"\d", str(targets))


def _roles(shape: Architecture, index: int) -> dict[str, _Role]:
    hidden, mlp = (None, shape.hidden_size), shape.layers[index].mlp
    queries, keys = ("queries", shape.num_heads * shape.head_size), ("keys", shape.num_kv_heads * shape.head_size)
    roles = {
        "qkv": _Role([f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")], [queries, keys, keys], hidden),
        "output": _Role(["self_attn.o_proj"], [hidden], queries),
    }
    if not isinstance(mlp, Experts):
        neurons = ("mlp", mlp.size)
        roles["gate_up"] = _Role([f"mlp.{name}_proj" for name in ("gate", "up", "gate_up")], [neurons] * 2, hidden)
        roles["down"] = _Role(["mlp.down_proj"], [hidden], neurons)
    return roles
