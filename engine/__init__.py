"""An inference engine that plain code, any thread and any event loop can call."""

import gc
import importlib
from typing import TYPE_CHECKING, Any

from engine.errors import (
    EngineError,
    EngineSuspendedError,
    EngineUnavailableError,
    InvalidRequestError,
    ModelLoadError,
    QueueFullError,
    RequestTimeoutError,
    StepError,
    UnknownAdapterError,
)
from engine.params import SamplingParams
from engine.pooling.params import Pair, PoolingParams, PoolingResult, RankedDocument
from engine.result import EngineStats, InferenceRequest, Status, StreamOutput

if TYPE_CHECKING:
    from engine.api.base import InferenceEngine
    from engine.api.dynamic import DynamicInferenceEngine
    from engine.api.megatron_llm import MegatronAsyncLLM, MegatronLLM
    from engine.api.static import StaticInferenceEngine
    from engine.api.stream import Stream

# Imported on first use, so that a process that only relays messages or checks parameters does not load torch.
_LAZY = {
    "DynamicInferenceEngine": "engine.api.dynamic",
    "InferenceEngine": "engine.api.base",
    "MegatronAsyncLLM": "engine.api.megatron_llm",
    "MegatronLLM": "engine.api.megatron_llm",
    "StaticInferenceEngine": "engine.api.static",
    "Stream": "engine.api.stream",
}

__all__ = [
    "DynamicInferenceEngine",
    "EngineError",
    "EngineStats",
    "EngineSuspendedError",
    "EngineUnavailableError",
    "InferenceEngine",
    "InferenceRequest",
    "InvalidRequestError",
    "MegatronAsyncLLM",
    "MegatronLLM",
    "ModelLoadError",
    "Pair",
    "PoolingParams",
    "PoolingResult",
    "QueueFullError",
    "RankedDocument",
    "RequestTimeoutError",
    "SamplingParams",
    "StaticInferenceEngine",
    "Status",
    "StepError",
    "Stream",
    "StreamOutput",
    "UnknownAdapterError",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Importing torch makes many objects and little garbage, and each collection would walk them all.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return getattr(importlib.import_module(_LAZY[name]), name)
    finally:
        if was_collecting:
            gc.enable()
