"""An engine as a Triton deployable."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from pytriton.decorators import batch
from pytriton.model_config import Tensor

from engine import InferenceEngine, SamplingParams
from triton_models import generation, nemo, nemo_vllm, vllm_backend
from triton_models.admission import admit, is_quick, is_small
from triton_models.deployable import Call, NonBlockingDeployable, NonBlockingModel, Tensors
from triton_models.overlapping import OnTheLoop, OnThreads, is_overridden, off_the_loop, side_by_side
from triton_models.pytriton_internals import as_pytriton_request
from triton_models.wire_format import Row, SequenceState, WireFormat

T = TypeVar("T")
Requests = Sequence[Mapping[str, np.ndarray]]

_UNARY, _STREAMING = "triton_infer_fn", "triton_infer_fn_streaming"
FORMATS = {
    "nemo": nemo.UNARY,
    "nemo_stream": nemo.STREAM,
    "nemo_vllm": nemo_vllm.FORMAT,
    "vllm_backend": vllm_backend.FORMAT,
}


class LLMDeployable(NonBlockingDeployable):
    """Serves either engine in every wire format. The caller keeps ownership of the engine.

    `request_timeout` is the longest that a prompt may take in seconds, queueing included.
    `primary_format` gets the server's bare name, and is the one that a stock PyTriton serves.
    """

    def __init__(
        self, engine: InferenceEngine, request_timeout: float | None = 600.0, primary_format: str = "nemo"
    ) -> None:
        # A bad timeout should fail here, not in every request.
        SamplingParams(timeout=request_timeout)
        if primary_format not in FORMATS:
            raise ValueError(f"primary_format must be one of {', '.join(FORMATS)}; got {primary_format!r}")
        self.engine = engine
        self.request_timeout = request_timeout
        self._primary = FORMATS[primary_format]

    @property
    def get_triton_input(self) -> tuple[Tensor, ...]:
        return self._primary.inputs

    @property
    def get_triton_output(self) -> tuple[Tensor, ...]:
        return self._primary.outputs

    @property
    def failure(self) -> BaseException | None:
        return self.engine.failure

    def non_blocking_models(self, name: str, streaming: bool = False) -> Sequence[NonBlockingModel]:
        primary = self._streaming_format() if streaming else self._primary
        formats = {name: primary, **{name + wire.suffix: wire for wire in FORMATS.values()}}
        if primary is nemo.UNARY:
            del formats[name + primary.suffix]
        return [self._model(each_name, wire) for each_name, wire in formats.items()]

    def triton_infer_fn(self, requests: Requests) -> list[Tensors]:  # type: ignore[override]
        """Answers the unary model, under our server and under a stock PyTriton.

        It hands each request to a `@batch` callable by itself, since `@batch` would give the stop words and the
        optional outputs of one request to all those merged with it. The engine batches across the calls.
        """
        return self._infer(self._primary, requests)

    def triton_infer_fn_streaming(self, requests: Requests) -> Iterator[list[Tensors]]:
        """The blocking form for a decoupled model."""
        wire = self._streaming_format()
        calls = [self._admit(wire.decode(_as_call(request), self.request_timeout)) for request in requests]
        if self._overrides_generate() or not calls[0][0].row.streams:
            self._complete(list(chain(*calls)))
            yield [wire.encode(sequences, self.engine) for sequences in calls]
            return
        with contextlib.closing(generation.follow(self.engine, list(chain(*calls)))) as steps:
            for _ in steps:
                yield [wire.encode(sequences, self.engine) for sequences in calls]

    def _model(self, name: str, wire: WireFormat) -> NonBlockingModel:
        """A subclass's functions take the primary format's tensors, so they answer each model that has those."""
        overrides = [function for function in (_STREAMING, _UNARY) if is_overridden(self, function)]
        is_primary = wire.inputs is self._primary.inputs
        usable = [function for function in overrides if is_primary and (wire.decoupled or function == _UNARY)]
        answer: Callable[[Call], AsyncGenerator[Tensors, None]]
        if usable:
            answer = OnThreads(getattr(self, usable[0]))
        elif wire.decoupled and not self._overrides_generate():
            answer = partial(self._stream, wire)
        else:
            may_block = self._overrides_generate() or is_overridden(self.engine, "generate")
            function = self.triton_infer_fn if is_primary else partial(self._infer, wire)
            answer = (OnThreads if may_block else OnTheLoop)(function)
        inputs, outputs = (self.get_triton_input, self.get_triton_output) if is_primary else (wire.inputs, wire.outputs)
        return NonBlockingModel(
            name, inputs, outputs, answer, wire.decoupled, wire.batched, () if usable else overrides
        )

    def _infer(self, wire: WireFormat, requests: Requests) -> list[Tensors]:
        def infer_one(request: Mapping[str, np.ndarray]) -> Tensors:
            call = _as_call(request)
            if not wire.batched:
                return self._answer(wire, call)
            (reply,) = self._answer_batch([as_pytriton_request(call.inputs, call.parameters)], wire, call.parameters)
            return reply

        # A stock PyTriton merges requests, and they must run together.
        return side_by_side(infer_one, requests)

    @batch
    def _answer_batch(self, wire: WireFormat, parameters: Mapping[str, Any], /, **inputs: np.ndarray) -> Tensors:
        return self._answer(wire, Call(inputs, parameters))

    def _answer(self, wire: WireFormat, call: Call) -> Tensors:
        rows = (_directly if is_small(call) else off_the_loop)(wire.decode, call, self.request_timeout)
        run = _directly if is_quick(rows) else off_the_loop
        sequences = run(self._admit, rows)
        self._complete(sequences)
        return run(wire.encode, sequences, self.engine)

    async def _stream(self, wire: WireFormat, call: Call) -> AsyncGenerator[Tensors, None]:
        # This loop serves every other request too.
        rows = await (_here if is_small(call) else asyncio.to_thread)(wire.decode, call, self.request_timeout)
        run = _here if is_quick(rows) else asyncio.to_thread
        sequences = await run(self._admit, rows)
        if not rows[0].streams:
            await generation.async_complete(self.engine, sequences)
            yield await run(wire.encode, sequences, self.engine)
            return
        async with contextlib.aclosing(generation.async_follow(self.engine, sequences)) as steps:
            async for _ in steps:
                is_last = all(sequence.new.finished for sequence in sequences)
                yield await (run if is_last else _here)(wire.encode, sequences, self.engine)

    def _admit(self, rows: Sequence[Row]) -> list[SequenceState]:
        return admit(self.engine, rows)

    def _complete(self, sequences: Sequence[SequenceState]) -> None:
        generation.complete(self.engine, sequences)

    def _overrides_generate(self) -> bool:
        """Whether `_complete` runs a subclass's code, which no model may then bypass."""
        return False

    def _streaming_format(self) -> WireFormat:
        if self._primary is nemo_vllm.FORMAT:
            raise ValueError("streaming cannot be used with primary_format nemo_vllm, which has no streamed form")
        return nemo.STREAM if self._primary is nemo.UNARY else self._primary


def _as_call(request: Mapping[str, np.ndarray]) -> Call:
    return Call(dict(request.items()), getattr(request, "parameters", None) or {})


def _directly(function: Callable[..., T], /, *arguments: Any) -> T:
    return function(*arguments)


async def _here(function: Callable[..., T], /, *arguments: Any) -> T:
    return function(*arguments)
