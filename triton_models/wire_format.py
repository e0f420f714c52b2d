"""What a wire format is, and the decoding that all of them share."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pytriton.model_config import Tensor

from engine import InferenceEngine, InferenceRequest, InvalidRequestError, SamplingParams, StreamOutput
from engine.chat import ChatPrompt
from engine.errors import UnknownAdapterError
from triton_models.deployable import Call, Tensors
from triton_models.errors import ErrorCode, TritonError

NO_TOKEN = -1  # pads a tensor of token ids


@dataclass(frozen=True)
class Row:
    """One prompt of a call, and what is wanted of it."""

    prompt: bytes | list[int]
    params: SamplingParams
    # What the client calls "prompt" and each field of `params`, for error messages.
    names: Mapping[str, str]
    is_chat: bool = False
    echoes: bool = False
    streams: bool = False
    # The optional outputs to fill, and for those that list likely tokens, how many.
    outputs: frozenset[str] = frozenset()
    top_n: Mapping[str, int] = field(default_factory=dict)
    num_sequences: int = 1


@dataclass
class SequenceState:
    """One sequence on its way through the engine."""

    row: Row
    prompt: str | list[int]
    echo: str
    text: str = ""
    log_prob_sum: float = 0.0
    # What came since the previous reply.
    new: StreamOutput = field(default_factory=lambda: StreamOutput("", [], [], [], None))
    chat: ChatPrompt | None = None  # reads the reply, where it is wanted as a message

    @property
    def result(self) -> InferenceRequest:
        assert self.new.result is not None, "the sequence is still running"
        return self.new.result


@dataclass(frozen=True)
class WireFormat:
    """`decode` takes a call and the server's timeout. `encode` makes one reply."""

    suffix: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    decode: Callable[[Call, float | None], list[Row]]
    encode: Callable[[Sequence[SequenceState], InferenceEngine], Tensors]
    decoupled: bool = False
    batched: bool = True


def optional_inputs(dtype: type, *names: str, shape: tuple[int, ...] = (-1,)) -> tuple[Tensor, ...]:
    return tuple(Tensor(name=name, shape=shape, dtype=dtype, optional=True) for name in names)


def check_one_prompt_input(inputs: Tensors, text_name: str) -> None:
    if (text_name in inputs) == ("input_ids" in inputs):
        raise TritonError(f"a request needs exactly one of the inputs {text_name} and input_ids")


def token_list(padded_ids: np.ndarray) -> list[int]:
    (present,) = np.nonzero(padded_ids != NO_TOKEN)
    return padded_ids[present[0] : present[-1] + 1].tolist() if len(present) else []


def padded(rows: Sequence[np.ndarray | None], padding: float | bytes) -> np.ndarray:
    """Stacks rows of unequal length, padded on the right. None is a row that did not ask for the output."""
    present = [row for row in rows if row is not None]
    # At least one position, as PyTriton cannot carry an empty tensor.
    length = max(1, *map(len, present))
    stacked = np.full((len(rows), length, *present[0].shape[1:]), padding, dtype=present[0].dtype)
    for index, row in enumerate(rows):
        if row is not None:
            stacked[index, : len(row)] = row
    return stacked


def token_tensor(rows: Sequence[Sequence[int]]) -> np.ndarray:
    return padded([np.array(row, dtype=np.int32) for row in rows], NO_TOKEN)


def decode_text(name: str, data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise TritonError(f"{name} is not valid UTF-8 at byte {error.start}") from None


def decode_json(text: str, expectation: str) -> Any:
    try:
        value = json.loads(text)
        # JSON escapes can spell half a surrogate pair, which is not text that a tokenizer takes.
        json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise TritonError(f"{expectation}: {error}") from None
    return value


def sampling_params(fields: Mapping[str, Any], names: Mapping[str, str]) -> SamplingParams:
    try:
        return SamplingParams(**fields)
    except InvalidRequestError as error:
        raise refusal(error, names) from None


def refusal(error: InvalidRequestError, names: Mapping[str, str]) -> TritonError:
    """The engine's complaint, under the client's name for the input."""
    if error.field in names:
        return TritonError(f"{names[error.field]} {error.problem}", refusal_code(error))
    return TritonError(f"{names['prompt']}: {error}")


def refusal_code(error: InvalidRequestError) -> ErrorCode:
    return ErrorCode.NOT_FOUND if isinstance(error, UnknownAdapterError) else ErrorCode.INVALID_ARG


def text_tensor(texts: Sequence[str]) -> np.ndarray:
    # An object array, because NumPy's fixed-width strings drop trailing NULs.
    return np.array([text.encode() for text in texts], dtype=object)
