"""Request metadata as tensor columns, with one row per active request. The sampler reads them."""

import time
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from engine.coerce import field_checks
from engine.errors import InvalidRequestError
from engine.execution.megatron_context import MegatronContext
from engine.params import SamplingParams
from engine.request import Request
from engine.result import EngineStats, EventType, RequestId
from engine.sampling.draws import draw_key

COLUMNS: dict[str, type[np.generic]] = {
    "temperature": np.float32,
    "top_k": np.int32,
    "top_p": np.float32,
    "termination_id": np.int64,
    "return_log_probs": np.bool_,
    "skip_prompt_log_probs": np.bool_,
    "top_n_logprobs": np.int32,
}
_SMALLEST_FLOAT32 = float(np.finfo(np.float32).tiny)


def coerce(column: str, value: Any) -> Any:
    """A plain value that the column holds unchanged, apart from float32 rounding."""
    if column not in COLUMNS:
        raise InvalidRequestError(column, f"is not a metadata column; they are {', '.join(COLUMNS)}")
    value = field_checks(SamplingParams)[column](column, value)
    if 0 < value < _SMALLEST_FLOAT32:
        raise InvalidRequestError(column, f"is too small for float32, got {value}")
    return value


class _Column(torch.Tensor):
    """A tensor whose item assignment coerces and checks, where torch would truncate or refuse."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    column: str

    def __setitem__(self, index: Any, value: Any) -> None:
        values = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(values, list | tuple):
            checked = [coerce(self.column, item) for item in values]
        else:
            checked = coerce(self.column, values)
        super().__setitem__(index, torch.tensor(checked, dtype=self.dtype))


class InferenceContext(MegatronContext):
    """Rows move as requests end, so use this on the engine thread: see `run_on_engine_thread`."""

    def __init__(self, capacity: int, max_seq_len: int, stats: Callable[[], EngineStats]) -> None:
        super().__init__(capacity, max_seq_len, stats)
        self.capacity = capacity
        # NumPy arrays that the tensors view: a step reads them without paying for torch's dispatch.
        self.columns = {name: np.zeros(capacity, dtype) for name, dtype in COLUMNS.items()}
        # What else a step needs of each row, which no caller can write.
        self.min_p = np.zeros(capacity, np.float32)
        self.draw_keys = np.zeros(capacity, np.uint64)
        self.has_rules = np.zeros(capacity, np.bool_)
        self._arrays: list[np.ndarray] = [*self.columns.values(), self.min_p, self.draw_keys, self.has_rules]
        self._requests: list[Request] = []

    def __len__(self) -> int:
        return len(self._requests)

    @property
    def request_metadata(self) -> Mapping[str, torch.Tensor]:
        tensors = {}
        for name, values in self.columns.items():
            tensors[name] = torch.from_numpy(values[: len(self._requests)]).as_subclass(_Column)
            tensors[name].column = name
        return MappingProxyType(tensors)

    @property
    def request_ids(self) -> list[RequestId]:
        """The active requests, in row order."""
        return [request.id for request in self._requests]

    def row_of(self, request_id: RequestId) -> int:
        try:
            return self.request_ids.index(request_id)
        except ValueError:
            raise InvalidRequestError("request_id", f"{request_id!r} is not active") from None

    def write_row(self, row: int, **values: Any) -> None:
        """Writes all of the values, or none if one is refused."""
        if not 0 <= row < len(self._requests):
            raise IndexError(f"row {row} is not one of the {len(self._requests)} active rows")
        for name, value in {name: coerce(name, value) for name, value in values.items()}.items():
            self.columns[name][row] = value

    def add(self, request: Request) -> None:
        row = request.row = len(self._requests)
        self._requests.append(request)
        self.min_p[row], self.draw_keys[row] = request.params.min_p, draw_key(request.seed)
        self.has_rules[row] = request.has_rules
        self.load(request)
        request.batch_changes.append((time.monotonic(), EventType.ADD_CONTEXT))

    def load(self, request: Request) -> None:
        """Fills an active request's row from its parameters and metadata."""
        for name, column in self.columns.items():
            value = request.metadata.get(name, getattr(request.params, name))
            # Rounding to zero would turn the strictest top_p into none at all.
            column[request.row] = _SMALLEST_FLOAT32 if 0 < value < _SMALLEST_FLOAT32 else value

    def read(self, request: Request) -> dict[str, Any]:
        return {name: column.item(request.row) for name, column in self.columns.items()}

    def evict(self, request: Request) -> None:
        self.remove(request)
        request.batch_changes.append((time.monotonic(), EventType.EVICT))

    def remove(self, request: Request) -> None:
        """Moves the last row into the gap. The request keeps its values, in case it comes back."""
        row, last = request.row, self._requests.pop()
        request.metadata = self.read(request)
        for column in self._arrays:
            column[row] = column[last.row]
        if last is not request:
            self._requests[row] = last
            last.row = row
        request.row = -1
