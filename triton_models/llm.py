"""An engine as a Triton deployable."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from pytriton.model_config import Tensor

from engine import InferenceEngine, SamplingParams
from triton_models import generation, nemo, nemo_vllm, vllm_backend
from triton_models.admission import admit, is_quick
from triton_models.deployable import Call, NonBlockingDeployable, NonBlockingModel, Tensors
from triton_models.wire_format import Answer, WireFormat

T = TypeVar("T")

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
        return [
            NonBlockingModel(
                each_name, wire.inputs, wire.outputs, partial(self._answer, wire), wire.decoupled, wire.batched
            )
            for each_name, wire in formats.items()
        ]

    def triton_infer_fn(self, requests: Sequence[Mapping[str, np.ndarray]]) -> list[Tensors]:  # type: ignore[override]
        """The blocking form, which a stock PyTriton calls inside its own event loop.

        It is called like a `@batch` function, but does the batching itself: `@batch` would give the
        stop words and the optional outputs of one request to all those merged with it.
        """
        return self._complete(self._primary, self._admit_all(self._primary, requests))

    def triton_infer_fn_streaming(self, requests: Sequence[Mapping[str, np.ndarray]]) -> Iterator[list[Tensors]]:
        """The blocking form for a decoupled model."""
        wire = self._streaming_format()
        calls = self._admit_all(wire, requests)
        if not calls[0][0].row.streams:
            yield self._complete(wire, calls)
            return
        with contextlib.closing(generation.follow(self.engine, list(chain(*calls)))) as steps:
            for _ in steps:
                yield [wire.encode(answers, self.engine) for answers in calls]

    async def _answer(self, wire: WireFormat, call: Call) -> AsyncGenerator[Tensors, None]:
        rows = wire.decode(call, self.request_timeout)
        # This loop serves every other request too.
        run = _here if is_quick(rows) else asyncio.to_thread
        answers = await run(admit, self.engine, rows)
        if not rows[0].streams:
            await generation.async_complete(self.engine, answers)
            yield await run(wire.encode, answers, self.engine)
            return
        async with contextlib.aclosing(generation.async_follow(self.engine, answers)) as steps:
            async for _ in steps:
                is_last = all(answer.new.finished for answer in answers)
                yield await (run if is_last else _here)(wire.encode, answers, self.engine)

    def _admit_all(self, wire: WireFormat, requests: Sequence[Mapping[str, np.ndarray]]) -> list[list[Answer]]:
        calls = [Call(dict(request.items()), getattr(request, "parameters", None) or {}) for request in requests]
        return [admit(self.engine, wire.decode(call, self.request_timeout)) for call in calls]

    def _complete(self, wire: WireFormat, calls: Sequence[Sequence[Answer]]) -> list[Tensors]:
        generation.complete(self.engine, list(chain(*calls)))
        return [wire.encode(answers, self.engine) for answers in calls]

    def _streaming_format(self) -> WireFormat:
        if self._primary is nemo_vllm.FORMAT:
            raise ValueError("streaming cannot be used with primary_format nemo_vllm, which has no streamed form")
        return nemo.STREAM if self._primary is nemo.UNARY else self._primary


async def _here(function: Callable[..., T], /, *arguments: Any) -> T:
    return function(*arguments)
