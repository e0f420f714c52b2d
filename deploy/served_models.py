"""The models that one server offers, and which of them a client means by a name."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from deploy.health import Health
from deploy.metrics import Metrics, render_labelled
from engine import InferenceEngine


class UnknownModelError(LookupError):
    """The message lists the names that there are."""


class ModelNotLoadedError(RuntimeError):
    """The model is configured, but could not be loaded."""


@dataclass(eq=False)
class ServedModel:
    label: str  # its name in metrics and logs
    names: Sequence[str]  # what OpenAI's clients may call it
    engine: InferenceEngine
    health: Health
    metrics: Metrics
    sampling_defaults: dict[str, Any] = field(default_factory=dict)

    def problem(self) -> str | None:
        return self.health.problem()

    def unready_reason(self) -> str | None:
        return self.health.unready_reason()


@dataclass(eq=False)
class FailedModel:
    """One that could not be loaded. It keeps its names, so that its clients learn why."""

    label: str
    names: Sequence[str]
    cause: str

    def problem(self) -> str:
        return f"the model could not be loaded: {self.cause}"

    def unready_reason(self) -> str:
        return self.problem()


class Selection(NamedTuple):
    """What a request's `model` stands for."""

    model: ServedModel
    name: str
    adapter: str | None = None


class ServedModels:
    """Any thread may call any method."""

    def __init__(self, models: Iterable[ServedModel | FailedModel]) -> None:
        self._models = list(models)
        self.loaded = [model for model in self._models if isinstance(model, ServedModel)]
        self._by_name = {name: model for model in reversed(self._models) for name in model.names}

    def __iter__(self) -> Iterator[ServedModel | FailedModel]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    def selections(self) -> list[Selection]:
        """One for each name that a request can use."""
        names = dict.fromkeys(name for model in self.loaded for name in model.names)
        bases = [Selection(model, name) for name in names if isinstance(model := self._by_name[name], ServedModel)]
        adapters = (Selection(model, name, name) for model in self.loaded for name in model.engine.adapters)
        return bases + [each for each in adapters if each.name not in self._by_name]

    def with_adapter(self, name: str) -> ServedModel | None:
        return next((model for model in self.loaded if name in model.engine.adapters), None)

    def named(self, name: str | None, task: str = "generate") -> ServedModel | FailedModel:
        """For an adapter its base model, and without a name the first for `task`. Raises `UnknownModelError`."""
        if name is None:
            # One that failed may be the one that is meant, and the next must not answer in its place.
            able = (each for each in self if isinstance(each, FailedModel) or each.engine.task == task)
            return next(able, self._models[0])
        if model := self._by_name.get(name) or self.with_adapter(name):
            return model
        names = ", ".join(each.name for each in self.selections())
        raise UnknownModelError(f"model {name[:200]!r} does not exist; this server has {names}")

    def find(self, name: str | None, task: str = "generate") -> Selection:
        """Raises `UnknownModelError` or `ModelNotLoadedError`."""
        model = self.named(name, task)
        if isinstance(model, FailedModel):
            raise ModelNotLoadedError(f"{model.label}: {model.problem()}")
        return Selection(model, name or model.names[0], None if name in self._by_name else name)

    def problem(self) -> str | None:
        """Why no model takes new requests, or None while one does."""
        return self._common_reason([model.problem() for model in self])

    def unready_reason(self) -> str | None:
        """Why no model is ready, or None while one is. One that fails must not take the server out of rotation."""
        return self._common_reason([model.unready_reason() for model in self])

    def failure(self) -> BaseException | None:
        """Why no model can ever serve again, or None."""
        failures = [model.engine.failure for model in self.loaded]
        if not all(failures):
            return None
        return failures[0] if len(self) == 1 else RuntimeError(self.problem())

    def drain(self) -> None:
        for model in self.loaded:
            model.health.draining = True

    def render_metrics(self) -> bytes:
        """A lone model's figures have no label."""
        if len(self) == 1:
            return self.loaded[0].metrics.render()
        return render_labelled({each.label: each.metrics if isinstance(each, ServedModel) else None for each in self})

    def _common_reason(self, reasons: Sequence[str | None]) -> str | None:
        if None in reasons:
            return None
        if len(set(reasons)) == 1:
            return reasons[0]
        return "; ".join(f"{model.label}: {reason}" for model, reason in zip(self, reasons, strict=True))
