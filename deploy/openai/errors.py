"""Every failure in OpenAI's shape, with the status that tells a client whether to try again."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi.responses import JSONResponse
from pydantic import BaseModel

from engine import EngineError, EngineUnavailableError, InvalidRequestError, QueueFullError, RequestTimeoutError
from engine.errors import PromptTooLongError, UnknownAdapterError

MAX_MESSAGE_CHARACTERS = 1000
MAX_LOGGED_PARAM_CHARACTERS = 100
RETRY_AFTER_S = 1
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(BaseModel):
    error: ErrorDetail


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None, headers: Any = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {"Retry-After": str(RETRY_AFTER_S)} if status in (429, 503) else headers
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        # Both can quote the client, at any length.
        message, param = message[:MAX_MESSAGE_CHARACTERS], param and param[:MAX_MESSAGE_CHARACTERS]
        self.body = ErrorReply(error=ErrorDetail(message=message, type=kind, param=param, code=code)).model_dump()

    @property
    def summary(self) -> str:
        """For the log. It names the field, and leaves out the message, which can quote what the client sent."""
        param = self.body["error"]["param"]
        return f"error {self.status}" + (f" in {param[:MAX_LOGGED_PARAM_CHARACTERS]!a}" if param else "")

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, self.headers)


def invalid(param: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param} {problem}", param, code)


def from_engine(error: EngineError, names: Mapping[str, str]) -> ApiError:
    """`names` maps the engine's fields to the request's."""
    match error:
        case UnknownAdapterError():
            param = names.get(error.field, error.field)
            return ApiError(404, f"{param} {error.problem}", param, "model_not_found")
        case InvalidRequestError():
            code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
            return invalid(names.get(error.field.partition("[")[0], error.field), error.problem, code)
        case QueueFullError():
            return ApiError(429, str(error), code="queue_full")
        case RequestTimeoutError():
            return ApiError(504, str(error), code="timeout")
        case EngineUnavailableError():
            return ApiError(503, str(error))
    return ApiError(500, str(error))


def from_validation(errors: Sequence[Mapping[str, Any]], body: Any) -> ApiError:
    """Pydantic reports on each member of a union. The one that got furthest into the body is what was meant."""
    if errors[0]["loc"][0] == "query":
        return invalid(str(errors[0]["loc"][1]), _problem(errors[0]))
    if not isinstance(body, dict):
        return ApiError(400, "the body must be a JSON object, sent with Content-Type: application/json")
    # What a field holds says more than what it lacks: an image part also lacks `text`.
    ranked = sorted(errors, key=lambda error: error["type"] == "missing")
    paths = [_path(error, body) for error in ranked]
    path = max(paths, key=len)
    problems = dict.fromkeys(_problem(error) for error, own in zip(ranked, paths, strict=True) if own == path)
    problem = " or ".join(problems)
    return invalid("".join(path).removeprefix("."), problem) if path else ApiError(400, f"the body {problem}")


def _path(error: Mapping[str, Any], value: Any) -> list[str]:
    """The error's location, without the names that Pydantic gives to the members of a union."""
    path, keys = [], list(error["loc"][1:])
    missing = [f".{keys.pop()}"] if error["type"] == "missing" else []
    for key in keys:
        if isinstance(value, list) and isinstance(key, int):
            path.append(f"[{key}]")
            value = value[key]
        elif isinstance(value, dict) and key in value:
            path.append(f".{key}")
            value = value[key]
    return path + missing


def _problem(error: Mapping[str, Any]) -> str:
    match error["type"]:
        case "missing":
            return "is required"
        case "extra_forbidden" | "none_required":
            return "is not supported"
        case "literal_error":
            return f"can only be {error['ctx']['expected']}"
        case "model_type" | "model_attributes_type" | "dict_type":
            return "should be an object"
        case "value_error":
            return str(error["ctx"]["error"])
    return error["msg"].partition(" ")[2]  # "Input should be ...", "List should have ..."
