"""What a checkpoint format provides. Nothing past `Checkpoint` knows which format a model came in."""

from typing import Any, Protocol

import torch


class Tensors(Protocol):
    """Weights under their Hugging Face names. Those from files can be pickled, without transformers or their data."""

    names: frozenset[str]

    def read(self, name: str) -> torch.Tensor:
        """In its stored dtype, from any thread. It may be a view of a file, so callers copy what they keep."""


class ModelReader(Protocol):
    """Opening one reads no weights."""

    generation_config: dict[str, Any]  # only the settings that the checkpoint states
    has_own_code: bool

    @property
    def config(self) -> Any:
        """Of transformers."""

    @property
    def tensors(self) -> Tensors: ...

    def load_tokenizer(self) -> Any:
        """The checkpoint's own, or None."""
