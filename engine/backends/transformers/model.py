"""Calls a transformers model, whichever of the usual arguments its `forward` takes."""

import inspect
from typing import Any

import numpy as np
import torch

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
_RECURRENT_LAYERS = {"linear_attention", "conv", "mamba", "hybrid", "hybrid_sliding"}


class Model:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.dtype
        self.text_config = module.config.get_text_config(decoder=True)
        self.layer_types = set(getattr(self.text_config, "layer_types", None) or ())
        self.is_recurrent = bool(self.layer_types & _RECURRENT_LAYERS) or getattr(module, "_is_stateful", False)
        self.arguments = inspect.signature(module.forward).parameters
        self._cache_name = next((name for name in _CACHE_ARGUMENTS if name in self.arguments), "past_key_values")

    def indices(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def run(self, tokens: np.ndarray, rows: np.ndarray, **inputs: Any) -> Any:
        """`tokens` is [sequences, tokens]. The output has the logits of `rows` alone."""
        ids, kept = self.indices(tokens), self.indices(rows)
        if "logits_to_keep" in self.arguments:
            return self.module(input_ids=ids, logits_to_keep=kept, return_dict=True, **inputs)
        output = self.module(input_ids=ids, return_dict=True, **inputs)
        output.logits = output.logits[:, kept]
        return output

    def run_cached(
        self, tokens: np.ndarray, rows: np.ndarray, starts: np.ndarray, cache: Any
    ) -> tuple[torch.Tensor, Any]:
        """Each sequence goes on from its own start. Their cache is padded on the left."""
        offsets, longest = np.arange(tokens.shape[1]), starts.max()
        mask = np.arange(longest + len(offsets)) >= longest - starts[:, None]
        optional = {"position_ids": starts[:, None] + offsets, "cache_position": longest + offsets}
        # A purely recurrent model would apply the mask to the new tokens, and its state has no padding to hide.
        if not self.is_recurrent or "position_ids" in self.arguments:
            optional["attention_mask"] = mask
        inputs = {name: self.indices(value) for name, value in optional.items() if name in self.arguments}
        output = self.run(tokens, rows, use_cache=True, **inputs, **{self._cache_name: cache})
        return output.logits, output.get(self._cache_name)
