"""What a caller can ask of an embedding or a score, and what comes back."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from engine.coerce import INT32_MAX, as_bool, as_text, check_fields, integer, number, one_of
from engine.params import MAX_TIMEOUT
from engine.result import InferenceRequest

if TYPE_CHECKING:
    import numpy as np

MAX_PROMPT_LENGTH = 2**14


def as_any_text(name: str, value: Any, max_length: int) -> str:
    """The empty text too, which has an embedding like any other."""
    return "" if isinstance(value, str) and not value else as_text(name, value, max_length)


_prompt = partial(as_any_text, max_length=MAX_PROMPT_LENGTH)


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """Immutable, and checked when built. `docs/embeddings.md` explains each field."""

    prompt_name: Annotated[str | None, _prompt] = None
    prompt: Annotated[str | None, _prompt] = None
    dimensions: Annotated[int | None, integer(1)] = None
    normalize: Annotated[bool | None, as_bool] = None
    truncate: bool = True
    max_tokens: Annotated[int | None, integer(1)] = None
    max_document_tokens: Annotated[int | None, integer(1)] = None
    truncation_side: Annotated[str | None, one_of("left", "right")] = None
    priority: Annotated[int, integer(-INT32_MAX)] = 0
    timeout: Annotated[float | None, number(0, MAX_TIMEOUT)] = None

    def __post_init__(self) -> None:
        check_fields(self, PoolingParams)


@dataclass(frozen=True)
class Pair:
    """A cross-encoder's input."""

    query: str
    document: str


@dataclass
class PoolingResult(InferenceRequest):
    """`output` is the embedding, or a vector that holds only the score. It is None if the request failed."""

    output: "np.ndarray | None" = field(default=None, repr=False, compare=False)


class RankedDocument(NamedTuple):
    position: int  # in the documents that were given
    score: float
