"""An inference engine that plain code, any thread and any event loop can call."""

from engine.base import InferenceEngine
from engine.dynamic import DynamicInferenceEngine
from engine.errors import (
    EngineError,
    EngineUnavailableError,
    InvalidRequestError,
    ModelLoadError,
    QueueFullError,
    RequestTimeoutError,
    StepError,
)
from engine.params import SamplingParams
from engine.result import EngineStats, InferenceRequest, Status, StreamOutput
from engine.static import StaticInferenceEngine
from engine.stream import Stream

__all__ = [
    "DynamicInferenceEngine",
    "EngineError",
    "EngineStats",
    "EngineUnavailableError",
    "InferenceEngine",
    "InferenceRequest",
    "InvalidRequestError",
    "ModelLoadError",
    "QueueFullError",
    "RequestTimeoutError",
    "SamplingParams",
    "StaticInferenceEngine",
    "Status",
    "StepError",
    "Stream",
    "StreamOutput",
]
