"""An embedding model or a cross-encoder as a Triton deployable."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pytriton.decorators import batch
from pytriton.model_config import Tensor

from engine import InferenceEngine, Pair, PoolingParams
from engine.api.pooling import outputs_of
from engine.api.submit import wrong_task
from triton_models.deployable import NonBlockingDeployable, NonBlockingModel, Tensors
from triton_models.errors import TritonError
from triton_models.generation import as_triton_errors
from triton_models.overlapping import OnTheLoop, OnThreads, is_overridden, side_by_side
from triton_models.pytriton_internals import as_pytriton_request
from triton_models.wire_format import check_one_prompt_input, decode_text, optional_inputs, token_list

# Each is the field of `PoolingParams` with that name.
_SETTINGS = (
    *optional_inputs(bytes, "prompt_name"),
    *optional_inputs(np.bool_, "normalize", "truncate"),
    *optional_inputs(np.int64, "max_tokens", "priority"),
)
_INPUTS = {
    "embed": (
        *optional_inputs(bytes, "texts"),
        *optional_inputs(np.int32, "input_ids"),
        *optional_inputs(np.int64, "dimensions"),
        *_SETTINGS,
    ),
    "rerank": (*(Tensor(name=name, shape=(-1,), dtype=bytes) for name in ("query", "documents")), *_SETTINGS),
}
_OUTPUT = {"embed": "embeddings", "rerank": "scores"}


class PoolingDeployable(NonBlockingDeployable):
    """Serves an engine that embeds or reranks. The caller keeps ownership of the engine.

    `request_timeout` is the longest that a request may take in seconds, queueing included.
    """

    def __init__(self, engine: InferenceEngine, request_timeout: float | None = 600.0) -> None:
        if engine.task not in _INPUTS:
            raise wrong_task(engine.task, "embed or rerank")
        self.engine = engine
        self.request_timeout = PoolingParams(timeout=request_timeout).timeout

    @property
    def get_triton_input(self) -> tuple[Tensor, ...]:
        return _INPUTS[self.engine.task]

    @property
    def get_triton_output(self) -> tuple[Tensor, ...]:
        output = Tensor(name=_OUTPUT[self.engine.task], shape=(-1,), dtype=np.float32)
        return output, Tensor(name="num_input_tokens", shape=(1,), dtype=np.int32)

    @property
    def failure(self) -> BaseException | None:
        return self.engine.failure

    def non_blocking_models(self, name: str, streaming: bool = False) -> Sequence[NonBlockingModel]:
        if streaming:
            raise ValueError("streaming cannot be used with an embedding model or a cross-encoder")
        answer = (OnThreads if is_overridden(self, "triton_infer_fn") else OnTheLoop)(self.triton_infer_fn)
        return [NonBlockingModel(name, self.get_triton_input, self.get_triton_output, answer)]

    def triton_infer_fn(self, requests: Sequence[Mapping[str, np.ndarray]]) -> list[Tensors]:  # type: ignore[override]
        """Each request goes to the `@batch` callable by itself, as their inputs may differ. The engine merges them."""

        def infer_one(request: Mapping[str, np.ndarray]) -> Tensors:
            if parameters := getattr(request, "parameters", None):  # on /generate, what a misspelt input becomes
                raise TritonError(f"this model takes no request parameters, and has no input {min(parameters)[:99]!r}")
            (reply,) = self._answer_batch([as_pytriton_request(dict(request.items()), {})])
            return reply

        return side_by_side(infer_one, requests)

    @batch
    def _answer_batch(self, **inputs: np.ndarray) -> Tensors:
        task = self.engine.task
        if task == "embed":
            check_one_prompt_input(inputs, "texts")
        source = "documents" if task == "rerank" else "texts" if "texts" in inputs else "input_ids"
        rows = [_row(inputs, index) for index in range(len(inputs[source]))]
        if not rows:
            raise TritonError(f"{source} must have at least one row")
        if len({row.get("dimensions") for row in rows}) > 1:
            raise TritonError("dimensions must be the same in every row")
        items = [Pair(row.pop("query"), row.pop(source)) if task == "rerank" else row.pop(source) for row in rows]
        with as_triton_errors():
            params = [PoolingParams(**row, timeout=self.request_timeout) for row in rows]
            results = self.engine.pool(items, params, wait_for_room=False, abort_on_failure=True)
            outputs = outputs_of(results, source)
        counts = np.array([[result.prompt_length] for result in results], np.int32)
        return {_OUTPUT[task]: outputs, "num_input_tokens": counts}


def _row(inputs: Tensors, index: int) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, tensor in inputs.items():
        if name == "input_ids":
            row[name] = token_list(tensor[index])
        elif tensor.shape[1:] != (1,):
            raise TritonError(f"{name} must have shape [batch, 1], got {list(tensor.shape)}")
        else:
            value = tensor[index, 0]
            row[name] = decode_text(f"{name}[{index}]", value) if isinstance(value, bytes) else value
    return row
