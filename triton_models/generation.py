"""Runs a call's rows on the engine. However the call ends, none of them is left running."""

import contextlib
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence

from engine import (
    EngineError,
    EngineUnavailableError,
    InferenceEngine,
    InferenceRequest,
    InvalidRequestError,
    QueueFullError,
    RequestTimeoutError,
    Status,
    Stream,
    StreamOutput,
)
from engine.api.merge import merge_streams
from triton_models.errors import ErrorCode, TritonError
from triton_models.wire_format import SequenceState, refusal, refusal_code


def complete(engine: InferenceEngine, sequences: Sequence[SequenceState]) -> None:
    """Blocks until every row has ended. It works inside a running event loop, such as PyTriton's."""
    prompts, params = [sequence.prompt for sequence in sequences], [sequence.row.params for sequence in sequences]
    with as_triton_errors():
        results = engine.generate(prompts, params, wait_for_room=False, abort_on_failure=True)
    record_results(sequences, results)


async def async_complete(engine: InferenceEngine, sequences: Sequence[SequenceState]) -> None:
    prompts, params = [sequence.prompt for sequence in sequences], [sequence.row.params for sequence in sequences]
    with as_triton_errors():
        results = await engine.async_generate(prompts, params, wait_for_room=False, abort_on_failure=True)
    record_results(sequences, results)


def follow(engine: InferenceEngine, sequences: Sequence[SequenceState]) -> Generator[None, None, None]:
    """Yields each time that every unfinished row has moved on."""
    with _open_streams(engine, sequences) as streams:
        while unfinished := [index for index, sequence in enumerate(sequences) if not sequence.new.finished]:
            _record(sequences, {index: next(streams[index]) for index in unfinished})
            yield


async def async_follow(engine: InferenceEngine, sequences: Sequence[SequenceState]) -> AsyncGenerator[None, None]:
    """Yields each time that any row has moved on, so one that is still queued holds up no other."""
    with _open_streams(engine, sequences) as streams:
        async with contextlib.aclosing(merge_streams(streams)) as steps:
            async for outputs in steps:
                _record(sequences, outputs)
                yield


@contextlib.contextmanager
def _open_streams(engine: InferenceEngine, sequences: Sequence[SequenceState]) -> Iterator[list[Stream]]:
    with as_triton_errors(), contextlib.ExitStack() as stack:
        yield [stack.enter_context(engine.stream(sequence.prompt, sequence.row.params)) for sequence in sequences]


def record_results(sequences: Sequence[SequenceState], results: Sequence[InferenceRequest]) -> None:
    outputs = [
        StreamOutput(
            result.generated_text,
            result.generated_tokens,
            result.generated_log_probs or [],
            result.generated_top_n_ids or [],
            result,
        )
        for result in results
    ]
    _record(sequences, dict(enumerate(outputs)))


def _record(sequences: Sequence[SequenceState], outputs: Mapping[int, StreamOutput]) -> None:
    for index, sequence in enumerate(sequences):
        sequence.new = outputs.get(index) or StreamOutput("", [], [], [], sequence.new.result)
        sequence.text += sequence.new.text
        sequence.log_prob_sum += sum(sequence.new.log_probs)
    # A Triton reply is either tensors or one error, and a cut-off answer must not pass for a whole one.
    if failed := [
        sequence for sequence in sequences if sequence.new.finished and sequence.result.status is Status.FAILED
    ]:
        # Rows without an exception were aborted because of the one that has it.
        cause = next((sequence for sequence in failed if sequence.result.exception is not None), failed[0])
        error = cause.result.exception or EngineUnavailableError("the engine aborted the request")
        if isinstance(error, InvalidRequestError):
            raise refusal(error, cause.row.names)
        raise TritonError(f"{cause.row.names['prompt']}: {error}", _error_code(error))


@contextlib.contextmanager
def as_triton_errors() -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        raise TritonError(str(error), _error_code(error)) from None


def _error_code(error: EngineError) -> ErrorCode:
    if isinstance(error, InvalidRequestError):
        return refusal_code(error)
    if isinstance(error, QueueFullError | EngineUnavailableError | RequestTimeoutError):
        return ErrorCode.UNAVAILABLE
    return ErrorCode.INTERNAL
