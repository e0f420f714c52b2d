"""An engine as a Triton deployable."""

import asyncio
from collections.abc import Sequence

import numpy as np
from pytriton.decorators import batch
from pytriton.model_config import Tensor

from engine import (
    EngineError,
    EngineUnavailableError,
    InferenceEngine,
    InferenceRequest,
    InvalidRequestError,
    QueueFullError,
    SamplingParams,
)
from triton_models import nemo
from triton_models.deployable import NonBlockingDeployable, NonBlockingModel, Tensors
from triton_models.errors import ErrorCode, TritonError


class LLMDeployable(NonBlockingDeployable):
    """Serves either engine in NeMo's format. The caller keeps ownership of the engine.

    `request_timeout` is the longest that a prompt may take in seconds, queueing included.
    """

    def __init__(self, engine: InferenceEngine, request_timeout: float | None = 600.0) -> None:
        # A bad timeout should fail here, not in every request.
        SamplingParams(timeout=request_timeout)
        self.engine = engine
        self._request_timeout = request_timeout

    @property
    def get_triton_input(self) -> tuple[Tensor, ...]:
        return nemo.INPUTS

    @property
    def get_triton_output(self) -> tuple[Tensor, ...]:
        return nemo.OUTPUTS

    @property
    def failure(self) -> BaseException | None:
        return self.engine.failure

    def non_blocking_models(self, name: str) -> Sequence[NonBlockingModel]:
        return [NonBlockingModel(name, nemo.INPUTS, nemo.OUTPUTS, self.async_infer)]

    @batch
    def triton_infer_fn(self, **inputs: np.ndarray) -> Tensors:
        """The blocking form, for a stock PyTriton, which calls it inside its own event loop."""
        rows = nemo.decode_rows(inputs, self._request_timeout)
        results = self.engine.generate(self._prompts(rows), [row.sampling_params for row in rows])
        return _encode_or_raise(results)

    async def async_infer(self, inputs: Tensors) -> Tensors:
        """The non-blocking form. Cancelling it aborts the request's prompts."""
        rows = nemo.decode_rows(inputs, self._request_timeout)
        # Rendering and tokenizing a chat blocks, and this loop serves every other request too.
        has_chat = any(not isinstance(row.prompt, str) for row in rows)
        prompts = await asyncio.to_thread(self._prompts, rows) if has_chat else self._prompts(rows)
        try:
            results = await self.engine.async_generate(
                prompts, [row.sampling_params for row in rows], wait_for_room=False
            )
        except EngineError as error:
            raise TritonError(str(error), _error_code(error)) from None
        return _encode_or_raise(results)

    def _prompts(self, rows: Sequence[nemo.Row]) -> list[str | list[int]]:
        prompts: list[str | list[int]] = []
        for index, row in enumerate(rows):
            if isinstance(row.prompt, str):
                prompts.append(row.prompt)
                continue
            try:
                prompts.append(self.engine.tokenizer.apply_chat_template(row.prompt))
            except InvalidRequestError as error:
                raise TritonError(f"prompts[{index}]: {error}") from None
        return prompts


def _encode_or_raise(results: Sequence[InferenceRequest]) -> Tensors:
    # A Triton reply is either tensors or one error, and a cut-off answer must not pass for a whole one.
    for index, result in enumerate(results):
        if result.finish_reason == "error":
            raise TritonError(f"prompts[{index}]: {result.error}", _error_code(result.exception))
        if result.finish_reason in ("timeout", "abort"):
            reason = result.error or "the engine aborted the request"
            raise TritonError(f"prompts[{index}]: {reason}", ErrorCode.UNAVAILABLE)
    return nemo.encode_results(results)


def _error_code(error: BaseException | None) -> ErrorCode:
    if isinstance(error, InvalidRequestError):
        return ErrorCode.INVALID_ARG
    if isinstance(error, QueueFullError | EngineUnavailableError):
        return ErrorCode.UNAVAILABLE
    return ErrorCode.INTERNAL
