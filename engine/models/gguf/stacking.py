"""gpt-oss's experts as transformers has them. A GGUF file gives them one by one, so that they can stay quantized."""

import re

import torch

from engine.models.reader import Tensors

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.\w+\.\w+")
_STACKS = ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")


def for_transformers(tensors: Tensors, model_type: str) -> Tensors:
    return _Stacked(tensors) if model_type == "gpt_oss" and any(map(_EXPERT.fullmatch, tensors.names)) else tensors


class _Stacked:
    def __init__(self, tensors: Tensors) -> None:
        experts = list(filter(None, map(_EXPERT.fullmatch, tensors.names)))
        self._tensors, self._count = tensors, 1 + max(int(match[2]) for match in experts)
        stacks = {f"{match[1]}.{stack}" for match in experts for stack in _STACKS}
        self.names = tensors.names - {match[0] for match in experts} | stacks

    def read(self, name: str) -> torch.Tensor:
        if name in self._tensors.names:
            return self._tensors.read(name)
        module, _, stack = name.rpartition(".")
        kind = "bias" if stack.endswith("_bias") else "weight"

        def expert(index: int) -> torch.Tensor:
            """Transposed, with the gate's and up's outputs taking turns."""
            parts = ("gate", "up") if stack.startswith("gate_up") else ("down",)
            each = [self._tensors.read(f"{module}.{index}.{part}_proj.{kind}").t() for part in parts]
            return torch.stack(each, -1).flatten(-2)

        return torch.stack(list(map(expert, range(self._count))))
