"""The adapters that requests can name."""

import itertools
from collections.abc import Mapping

from engine.errors import ModelLoadError, UnknownAdapterError
from engine.execution.executor import Executor
from engine.models.lora import Lora
from engine.request import Request

MAX_ADAPTERS = 1024


class Adapters:
    """An id is never used twice, so a cached prefix cannot pass to a later adapter of the same name."""

    def __init__(self, executor: Executor, most_bytes: int) -> None:
        self.ids: Mapping[str, int] = {}  # replaced and never changed, so any thread may read it
        self._executor, self._most_bytes = executor, most_bytes
        self._next_id = itertools.count(1)

    @property
    def free_bytes(self) -> int:
        """One that is being unloaded still counts."""
        return self._most_bytes - sum(lora.bytes for lora in self._executor.adapters.values())

    def check_new(self, name: str, replace: bool) -> None:
        if name in self.ids and not replace:
            raise ModelLoadError(f"an adapter named {name!r} is loaded already; unload it first")
        if len(self._executor.adapters) >= MAX_ADAPTERS:
            raise ModelLoadError(f"{MAX_ADAPTERS} adapters are loaded, which is the limit")

    def load(self, name: str, lora: Lora, replace: bool) -> None:
        self.check_new(name, replace)
        lora.require_room(self.free_bytes)
        self._executor.change_adapter(adapter := next(self._next_id), lora)
        self.ids = {**self.ids, name: adapter}

    def find(self, name: str, field: str) -> int:
        if name not in (ids := self.ids):
            loaded = f"the loaded adapters are {', '.join(map(repr, ids))}" if ids else "no adapter is loaded"
            raise UnknownAdapterError(field, f"{name!r} is unknown; {loaded}")
        return ids[name]

    def assign(self, request: Request) -> None:
        if request.params.lora_name is not None:
            request.use_adapter(self.find(request.params.lora_name, "lora_name"))

    def forget_name(self, name: str) -> None:
        self.ids = {other: adapter for other, adapter in self.ids.items() if other != name}
