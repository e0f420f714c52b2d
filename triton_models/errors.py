"""The error that a Triton client is shown."""

import enum


class ErrorCode(enum.StrEnum):
    """Triton's names for the codes that it turns into HTTP and gRPC statuses."""

    INVALID_ARG = "INVALID_ARG"
    NOT_FOUND = "NOT_FOUND"
    UNAVAILABLE = "UNAVAILABLE"
    INTERNAL = "INTERNAL"


class TritonError(Exception):
    """Fails one request. The client gets the message as it stands."""

    def __init__(self, message: str, code: ErrorCode = ErrorCode.INVALID_ARG) -> None:
        super().__init__(message)
        self.code = code
