"""What callers get back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

if TYPE_CHECKING:  # a client that only checks parameters need not load it
    import numpy as np

from engine.errors import EngineError
from engine.params import SamplingParams

RequestId = str | int
FinishReason = Literal["stop", "length", "abort", "timeout", "error"]


class Status(IntEnum):
    WAITING_IN_QUEUE = 1
    ACTIVE_AND_GENERATING_TOKENS = 2
    ACTIVE_BUT_NOT_GENERATING_TOKENS = 3
    COMPLETED = 4
    FAILED = 5


class TokenList(list[int]):
    """A list. Megatron's tokens are tensors, so its programs call `tolist`."""

    def tolist(self) -> list[int]:
        return list(self)


class EventType(Enum):
    ADD_ENGINE = auto()
    ADD_CONTEXT = auto()  # it joined the batch
    GENERATED_TOKEN = auto()  # only the first
    EVICT = auto()  # it left the batch, and will be recomputed
    FINISH = auto()
    FAIL = auto()


class Event(NamedTuple):
    type: EventType
    timestamp: float  # as `time.time()`
    payload: dict[str, int] | None = None

    def serialize(self) -> dict[str, Any]:
        return {**self._asdict(), "type": self.type.name}


@dataclass
class InferenceRequest:
    """A request's result. Fields that were not asked for are None."""

    request_id: RequestId
    prompt: str | None
    prompt_tokens: list[int]
    sampling_params: SamplingParams
    status: Status
    generated_text: str = ""
    generated_tokens: list[int] = field(default_factory=list)
    generated_log_probs: list[float] | None = None
    prompt_log_probs: list[float] | None = None
    # Best first. Two tokens can have one text, so each list also comes keyed by token id.
    generated_top_n_logprobs: list[dict[str, float]] | None = None
    prompt_top_n_logprobs: list[dict[str, float]] | None = None
    generated_top_n_ids: list[dict[int, float]] | None = None
    prompt_top_n_ids: list[dict[int, float]] | None = None
    segments: list[str] | None = None
    finish_reason: FinishReason | None = None
    exception: EngineError | None = None
    cached_tokens: int = 0
    ttft: float | None = None
    latency: float | None = None
    token_times: list[float] = field(default_factory=list, repr=False)
    # Each is [tokens, vocabulary].
    generated_logits: "np.ndarray | None" = field(default=None, repr=False, compare=False)
    generated_scores: "np.ndarray | None" = field(default=None, repr=False, compare=False)
    prompt_logits: "np.ndarray | None" = field(default=None, repr=False, compare=False)
    events: list[Event] = field(default_factory=list, repr=False, compare=False)
    weights_version: int = 0

    @property
    def prompt_length(self) -> int:
        return len(self.prompt_tokens)

    @property
    def tpot(self) -> list[float]:
        """The seconds that each token took. The first is `ttft`."""
        return [] if self.ttft is None else [self.ttft, *(end - start for start, end in pairwise(self.token_times))]

    @property
    def generated_length(self) -> int:
        return len(self.generated_tokens)

    @property
    def error(self) -> str | None:
        return None if self.exception is None else str(self.exception)

    def merge(self, tokenizer: Any = None) -> Self:
        """Megatron returns records that callers merge into a request; ours are whole already."""
        return self


@dataclass(frozen=True)
class StreamOutput:
    """What is new since the stream's previous output."""

    text: str
    tokens: list[int]
    log_probs: list[float]
    top_n_ids: list[dict[int, float]]
    result: InferenceRequest | None
    # The request's pieces of text, and how many it had. Joined only on demand, or a stream would cost quadratic time.
    _text_so_far: tuple[Sequence[str], int] = field(default=((), 0), repr=False, compare=False)

    @property
    def generated_text(self) -> str:
        """All of the text so far."""
        pieces, count = self._text_so_far
        return "".join(pieces[:count])

    @property
    def finished(self) -> bool:
        return self.result is not None


@dataclass(frozen=True)
class EngineStats:
    running: int
    waiting: int
    used_kv_blocks: int
    cached_kv_blocks: int
    total_kv_blocks: int
    kv_block_bytes: int
    preemptions: int
    prefix_hit_tokens: int
    steps: int
    backend: str
    replicas: int = 1  # that are up
    replica_deaths: int = 0
    prefill_tokens: int = 0  # prompt tokens that were computed, and what preemption made it compute again
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those
    drafters: tuple[str, ...] = ()  # that may be used: some of "lookup", "self" and "model"
