"""A linear layer in the format that its checkpoint stores."""

from dataclasses import dataclass

import torch

from engine.errors import ModelLoadError
from engine.models.reader import Tensors


@dataclass(frozen=True)
class Linear:
    """A plain matrix. Another format is a subclass that overrides `format`, `widened` and `part`."""

    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None = None

    @property
    def format(self) -> str:
        return str(self.weight.dtype).removeprefix("torch.")

    def widened(self) -> "Linear":
        """As a plain matrix, for a backend with no kernel for this format."""
        return self

    def part(self, outputs: slice, inputs: slice) -> "Linear":
        """The results of parts that divide the inputs are summed, so only the first has the bias."""
        return Linear(self.weight[outputs, inputs], None if self.bias is None or inputs.start else self.bias[outputs])


def read_linear(tensors: Tensors, name: str, outputs: int, inputs: int) -> Linear:
    bias = read_floats(tensors, f"{name}.bias", outputs) if f"{name}.bias" in tensors.names else None
    return Linear(read_floats(tensors, f"{name}.weight", outputs, inputs), bias)


def read_floats(tensors: Tensors, name: str, *shape: int) -> torch.Tensor:
    if name not in tensors.names:
        raise ModelLoadError(f"the checkpoint lacks the tensor {name}")
    tensor = tensors.read(name).cpu().contiguous()
    if tensor.shape != shape:
        raise ModelLoadError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
    if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ModelLoadError(f"{name} is stored as {tensor.dtype}, which is not supported")
    return tensor
