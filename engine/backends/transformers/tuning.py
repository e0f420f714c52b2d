"""Swaps some of a model's layers for faster ones that compute the same."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from engine.errors import describe

logger = logging.getLogger(__name__)

MIN_PREPACKED_WEIGHTS = 2**18  # below this, a call costs more than its product


class _Prepacked(torch.nn.Module):
    """oneDNN's product, with the weight laid out once. Torch's default does that anew on each call."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self._is_transposed = isinstance(layer, Conv1D)
        weight = layer.weight.T.contiguous() if self._is_transposed else layer.weight
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight), layer.bias
        layer.weight = None  # or the model would be in memory twice

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")

    def give_back(self, layer: Any) -> None:
        weight = self._weight.to_dense()
        layer.weight = torch.nn.Parameter(weight.T if self._is_transposed else weight, requires_grad=False)


def tune(module: Any, check: Callable[[], None]) -> None:
    """Undoes it all if `check` raises, as when the model reads a layer's weight itself."""
    head = module.get_output_embeddings()  # left alone, since it may be the embedding too
    swapped = []
    try:
        for parent in list(module.modules()):
            for name, layer in list(parent.named_children()):
                if layer is not head and (faster := _faster(layer)) is not None:
                    swapped.append((parent, name, layer, faster))
                    setattr(parent, name, faster)
        if swapped:
            check()
    except Exception as error:
        logger.debug("Keeping the model's own layers: %s", describe(error))
        for parent, name, layer, faster in swapped:
            if isinstance(faster, _Prepacked):
                faster.give_back(layer)
            setattr(parent, name, layer)


def _faster(layer: Any) -> torch.nn.Module | None:
    if type(layer) is NewGELUActivation:  # eight passes over its input
        return torch.nn.GELU(approximate="tanh")
    if type(layer) in (torch.nn.Linear, Conv1D):
        weight, dtype = layer.weight, layer.weight.dtype
        suits = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
        if weight.is_cpu and suits and weight.numel() >= MIN_PREPACKED_WEIGHTS:
            return _Prepacked(layer)
    return None
