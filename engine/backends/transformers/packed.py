"""All of a step's tokens in one row and one forward pass, over the paged KV cache."""

from collections.abc import Callable

import numpy as np
import torch

from engine.backends.protocol import BLOCK_SIZE
from engine.backends.transformers.attention import Gatherer, LayerCache, PagedPass
from engine.backends.transformers.model import Model
from engine.backends.transformers.spans import Span


def _empty_like(keys: torch.Tensor, values: torch.Tensor, num_blocks: int) -> LayerCache:
    slots = num_blocks * BLOCK_SIZE
    return keys.new_empty(slots, *keys.shape[1:]), values.new_empty(slots, *values.shape[1:])


class Packed:
    description = "packed batches"

    def __init__(self, model: Model) -> None:
        # These go wrong in ways that a check on a few tokens could miss.
        if model.is_recurrent or model.layer_types - {"full_attention", "sliding_attention"}:
            raise NotImplementedError("the model has layers other than full and sliding attention")
        if "position_ids" not in model.arguments:
            raise NotImplementedError("the model counts positions itself")
        self._model = model
        self._caches: list[LayerCache] = []
        self._gatherers = Gatherer(), Gatherer()

        def note_shape(key: torch.Tensor, value: torch.Tensor) -> LayerCache:
            self._caches.append(_empty_like(key, value, 1))
            return self._caches[-1]

        zero = np.zeros(1, np.int32)
        self._run([Span(zero, 0, zero, zero)], note_shape)
        if not self._caches:
            raise NotImplementedError("the model does not use transformers' attention interface")
        self.block_bytes = sum(keys.nbytes + values.nbytes for keys, values in self._caches)

    def allocate(self, num_blocks: int) -> None:
        self._caches = [_empty_like(keys, values, num_blocks) for keys, values in self._caches]
        self._gatherers = Gatherer(), Gatherer()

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
        mask = model.indices(np.ones_like(tokens))  # with none, transformers looks for packed sequences itself
        with PagedPass(spans, next_cache, self._gatherers, model.device).serving(model.text_config):
            output = model.run(
                tokens, rows, position_ids=model.indices(positions), attention_mask=mask, use_cache=False
            )
        return output.logits[0]
