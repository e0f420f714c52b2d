"""A PEFT LoRA adapter, merged into the weights as they load."""

from pathlib import Path
from typing import Any

import torch

from engine.errors import ModelLoadError
from engine.models.files import ADAPTER_WEIGHTS, first_file, read_json
from engine.models.huggingface import FileTensors
from engine.models.linear import read_floats

ADAPTER_CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."
# The settings that `merge` honours or that cannot change its result. Any other that is on is left to PEFT.
_PLAIN_SETTINGS = {
    *("r", "lora_alpha", "use_rslora", "lora_dropout", "bias", "qalora_group_size", "megatron_core"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("peft_type", "peft_version", "task_type", "inference_mode", "auto_mapping"),
    *("base_model_name_or_path", "revision"),
}


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder, weights = folder, first_file(folder, ADAPTER_WEIGHTS)
        if weights is None or not (folder / ADAPTER_CONFIG).is_file():
            raise ModelLoadError(f"{folder} is not a PEFT adapter: it needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS[0]}")
        self.settings: dict[str, Any] = read_json(folder / ADAPTER_CONFIG)
        if (kind := self.settings.get("peft_type")) != "LORA":
            raise ModelLoadError(f"{folder} is a {kind} adapter, and only LoRA adapters can be merged")
        for name in ("r", "lora_alpha"):
            if not isinstance(value := self.settings.get(name), int | float) or not value > 0:
                raise ModelLoadError(f"{name} in {folder / ADAPTER_CONFIG} must be above 0; got {value!r}")
        self._tensors = FileTensors(weights)

    def unsupported_feature(self, model_tensors: frozenset[str]) -> str | None:
        """What keeps `merge` from doing the whole job."""
        for name, value in self.settings.items():
            is_plain_start = name == "init_lora_weights" and value in (True, "gaussian")
            if value and name not in _PLAIN_SETTINGS and not is_plain_start:
                return f"the adapter setting {name}"
        in_layers = (name for name in model_tensors if name.endswith("_proj.weight"))
        others = self._tensors.names - {factor for name in in_layers for factor in _factors(name)}
        return f"the adapter tensor {min(others)}" if others else None

    def merge(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        down, up = _factors(name)
        if not self._tensors.names & {down, up}:
            return weight
        rank = self.settings["r"]
        scale = self.settings["lora_alpha"] / (rank**0.5 if self.settings.get("use_rslora") else rank)
        left = read_floats(self._tensors, up, len(weight), rank).float()
        right = read_floats(self._tensors, down, rank, weight.shape[-1]).float()
        return weight.float().addmm(left, right, alpha=scale).to(weight.dtype)


def _factors(name: str) -> tuple[str, str]:
    module = _PREFIX + name.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"
