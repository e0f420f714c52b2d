"""What the core needs from whoever runs its requests: the model in this process, or replicas."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from engine.concurrency.engine_thread import EngineThread
from engine.errors import EngineError, ModelLoadError
from engine.execution.context import InferenceContext
from engine.execution.prepare import Preparer
from engine.models.lora import Lora
from engine.models.versions import Update, WeightVersion
from engine.request import Request
from engine.result import EngineStats, FinishReason

# Sleep levels: what has been freed.
AWAKE, CACHE_LEVEL, WEIGHTS_LEVEL = range(3)
_CANNOT_UPDATE = "update_weights needs a model that generates text"


@dataclass(slots=True)
class Outcome:
    """What a step did to one request."""

    request: Request
    tokens: list[int]  # its new ones: none in mid-prompt, and several if drafts were accepted
    finish_reason: FinishReason | None = None
    exception: EngineError | None = None


Deliver = Callable[[list[Outcome]], None]


def with_adapter(adapters: Mapping[int, Lora], adapter: int, lora: Lora | None) -> Mapping[int, Lora]:
    return {key: value for key, value in {**adapters, adapter: lora}.items() if value is not None}


class Executor(Protocol):
    """Any thread may read the attributes and call `stats`. The rest is for the engine thread."""

    preparer: Preparer
    description: str
    context: InferenceContext
    task: str = "generate"  # or "embed" or "rerank"
    sleep_level: int = AWAKE
    outage: str | None = None  # why it can take no request for now
    version: WeightVersion | None = None  # None if its weights cannot be updated
    adapters: Mapping[int, Lora] = {}  # by id; replaced and never changed

    @property
    def weights_version(self) -> int:
        return 0 if self.version is None else self.version.number

    def read_update(self, weights: Any) -> Update:
        """For any thread."""
        if self.version is None:
            raise ModelLoadError(_CANNOT_UPDATE)
        return self.version.read_update(weights)

    def attach(self, thread: EngineThread, deliver: Deliver) -> None:
        """`deliver` gets the outcomes of every step but those that `step` returns."""

    def warm_up(self) -> None:
        """Before the first request, sets up what the device keeps for each thread."""
        return

    def call_after_launch(self, function: Callable[[], None]) -> bool:
        """If a GPU waits for the next step's launch, promises to call `function` between that and the step's end."""
        return False

    def add(self, request: Request) -> None:
        """Takes a prepared request."""

    def remove(self, request: Request, *, tainted: bool) -> None:
        """Called once for each request that was added, however it ended."""

    def keep_stepping(self, wanted: bool) -> None:
        """Whether steps run by themselves. Called after every change."""

    def preparing(self) -> Iterable[Request]:
        """Added requests that a step would still leave out. `deliver` is called when one is ready."""
        return ()

    def step(self) -> list[Outcome]:
        """Runs one step, which gives each request one token at most, and waits for it."""

    def apply_context(self) -> None:
        """A caller may have written to the context. A local sampler reads it in place."""
        return

    def set_sleep_level(self, level: int) -> None:
        """Frees memory, which preempts every request, or takes it back. If this raises, it can be tried again."""

    def change_adapter(self, adapter: int, lora: Lora | None) -> None:
        """Loads one, or unloads one that no request has. If this raises, nothing has changed."""
        raise ModelLoadError("lora_adapters need a model that generates text")

    def use_weights(self, version: WeightVersion) -> None:
        """While it has no request. If this raises, the old ones stay."""
        raise ModelLoadError(_CANNOT_UPDATE)

    def forget_prefixes(self) -> None: ...

    def stats(self) -> EngineStats:
        """The core fills in `waiting`."""

    def close(self, *, crashed: bool) -> None:
        """After a crash, it must trust none of its state."""
