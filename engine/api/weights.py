"""Changes a running engine's adapters and weights. Files are read on the caller's thread, while requests go on."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from engine.concurrency.sync_async import run_blocking
from engine.errors import InvalidRequestError
from engine.models.lora import Lora
from engine.params import adapter_name
from engine.runtime.core import Core

NewWeights = str | os.PathLike[str] | Iterable[tuple[str, Any]] | Mapping[str, Any]


class WeightMethods:
    _core: Core

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names that `SamplingParams.lora_name` can have."""
        return tuple(self._core.adapters.ids)

    @property
    def weights_version(self) -> int:
        """0 at the start, and one more with each update."""
        return self._core.executor.weights_version

    def load_adapter(self, name: str, path: str | os.PathLike[str], *, replace: bool = False) -> None:
        """Takes a PEFT LoRA adapter's folder or hub id. If that raises `ModelLoadError`, nothing has changed.

        With `replace`, a name that is loaded means the new adapter from now on, and the old one is unloaded.
        """
        core, name = self._core, adapter_name("name", name)
        if not isinstance(path, str | os.PathLike):
            raise InvalidRequestError("path", f"must be a folder or a hub id, got {type(path).__name__}")
        run_blocking(core.thread.call(partial(core.adapters.check_new, name, replace)))
        lora = Lora(path, core.adapters.free_bytes)
        run_blocking(core.thread.ask(partial(core.load_adapter, name, lora, replace)))
        lora.warn_if_not_for(core.executor.version and core.executor.version.model)

    def unload_adapter(self, name: str) -> None:
        """New requests cannot name it from now on. Returns when those that did have ended."""
        run_blocking(self._core.thread.ask(partial(self._core.unload_adapter, adapter_name("name", name))))

    def update_weights(self, named_tensors: NewWeights) -> int:
        """Takes tensors under their Hugging Face names, or a checkpoint's path, and returns the new version.

        Requests that were accepted before it end on the old weights, and later ones wait for the new.
        If this raises `ModelLoadError`, the old ones go on serving.
        """
        core = self._core
        core.thread.check_usable()
        core.thread.check_may_wait()
        update = core.executor.read_update(named_tensors)
        return run_blocking(core.thread.ask(partial(core.update_weights, update)))

    def reset_prefix_cache(self) -> None:
        run_blocking(self._core.thread.call(self._core.executor.forget_prefixes))
