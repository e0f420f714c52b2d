"""What the front and a replica say to each other. The front sends lists of commands; a replica, one message a step."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from engine.config import EngineConfig
from engine.errors import EngineError
from engine.params import SamplingParams
from engine.request import Request
from engine.result import EngineStats, FinishReason
from engine.scheduling.scheduler import Scheduler

if TYPE_CHECKING:
    from engine.models.lora import Lora
    from engine.models.versions import WeightVersion

NO_TOKEN = -1  # the step only read more of the prompt

_DEFAULTS = {each.name: each.default for each in fields(SamplingParams)}


class Start(NamedTuple):
    """The front's first message."""

    model: str
    config: EngineConfig
    scheduler_type: type[Scheduler[Any]]


class Add(NamedTuple):
    """A request, with what it has produced on replicas before this one."""

    key: int
    prompt: list[int]
    generated: list[int]
    detail_counts: list[int]
    max_new_tokens: int
    params: dict[str, Any]
    metadata: dict[str, Any]
    resumed: bool
    adapter: int

    @classmethod
    def of(cls, key: int, request: Request, *, resumed: bool) -> Self:
        # Plain values, as the caller's subclass of SamplingParams may not exist over there.
        params = {
            name: value for name, value in vars(request.params).items() if value is not _DEFAULTS.get(name, value)
        }
        tokens, start = request.token_ids, request.prompt_length
        return cls(
            key=key,
            prompt=tokens[:start],
            generated=tokens[start:],
            detail_counts=list(map(len, request.details)),
            max_new_tokens=request.max_new_tokens,
            params={**params, "seed": request.seed},
            metadata=dict(request.metadata),
            resumed=resumed,
            adapter=request.adapter,
        )


class Remove(NamedTuple):
    key: int


class WriteRow(NamedTuple):
    key: int
    values: dict[str, Any]


class KeepStepping(NamedTuple):
    wanted: bool


class Call(NamedTuple):
    """A method of the replica's `LocalExecutor`. The report that follows it is its answer."""

    method: str
    arguments: tuple[Any, ...] = ()


class CatchUp(NamedTuple):
    """Brings a new replica to where the others are. It is answered like a call, and if it fails the replica ends."""

    version: "WeightVersion"
    adapters: "Mapping[int, Lora]"
    sleep_level: int


Command = Add | Remove | WriteRow | KeepStepping | Call | CatchUp


class Ready(NamedTuple):
    """The replica has loaded its model."""

    description: str
    max_seq_len: int
    max_batch_size: int
    stats: EngineStats


class Received(NamedTuple):
    """Sent before it touches these resumed requests. If it dies without that, they had no part in it."""

    keys: list[int]


class Failed(NamedTuple):
    """The replica's last message, or its supervisor's if it died, hung or could not start."""

    error: Exception


@dataclass
class Report:
    """What one step did. It has a key and a piece of text for each token, so a request's key may repeat."""

    stats: EngineStats
    keys: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    cached_tokens: dict[int, int] = field(default_factory=dict)
    details: dict[int, list[list[Any]]] = field(default_factory=dict)  # the new end of each of `Request.details`
    endings: dict[int, tuple[FinishReason, EngineError | None]] = field(default_factory=dict)
    compiled: int | None = None  # the key of a guided request that has reached the scheduler
    answers_call: bool = False
    call_error: Exception | None = None
