"""All of a step's tokens in one row and one forward pass, over the paged KV cache."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from engine.backends.protocol import BLOCK_SIZE
from engine.backends.transformers.attention import IMPLEMENTATION, LayerCache, PagedPass
from engine.backends.transformers.model import Model
from engine.backends.transformers.spans import Span


def why_not_packed(model: Model) -> str | None:
    """What is known to go wrong, perhaps only at lengths that the check at load does not reach."""
    kinds = getattr(model.module.config.get_text_config(decoder=True), "layer_types", None) or ()
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        return f"it has {min(others)} layers"
    return "it has recurrent layers" if getattr(model.module, "_is_stateful", False) else None


class Packed:
    description = "packed batches"

    def __init__(self, model: Model) -> None:
        self._model = model
        self._caches: list[LayerCache] = []

        def note_shape(*parts: torch.Tensor) -> LayerCache:
            keys, values = (part.new_empty(BLOCK_SIZE, *part.shape[1:]) for part in parts)
            self._caches.append((keys, values))
            return keys, values

        zero = np.zeros(1, np.int32)
        self._run([Span(zero, 0, zero, zero)], note_shape)
        if not self._caches:
            raise NotImplementedError("the model does not use transformers' attention interface")
        self.block_bytes = sum(keys.nbytes + values.nbytes for keys, values in self._caches)

    def allocate(self, num_blocks: int) -> None:
        self._caches = [
            (keys.new_empty(slots, *keys.shape[1:]), values.new_empty(slots, *values.shape[1:]))
            for keys, values in self._caches
            for slots in [num_blocks * BLOCK_SIZE]
        ]

    def begin_step(self, spans: list[Span]) -> None:
        """The block pool knows what is in use."""

    def forward(self, spans: list[Span]) -> torch.Tensor:
        caches = iter(self._caches)
        return self._run(spans, lambda *_: next(caches))

    def _run(self, spans: list[Span], next_cache: Callable[..., LayerCache]) -> torch.Tensor:
        model = self._model
        first_rows = np.cumsum([0, *(len(span.tokens) for span in spans)])
        tokens = np.concatenate([span.tokens for span in spans])[None]
        positions = np.concatenate([np.arange(span.start, span.end) for span in spans])[None]
        rows = np.concatenate([span.logit_rows + first for span, first in zip(spans, first_rows, strict=False)])
        inputs: dict[str, Any] = {
            "position_ids": model.indices(positions),
            "attention_mask": model.indices(np.ones_like(tokens)),  # with none, transformers looks for sequences itself
            "paged_pass": PagedPass(spans, next_cache, model.device),
        }
        with model.attention(IMPLEMENTATION):
            return model.run(tokens, rows, use_cache=False, **inputs).logits[0]
