"""The failure of one attempt, of one row, and of the job."""

from enum import Enum, auto


class BulkError(RuntimeError):
    """The job did not start, stopped early, or has failed rows. The message is one line."""


class RowError(Exception):
    """This row cannot be answered. It is written with the message, and the job goes on."""


class Rejection(RowError):
    """The server or the engine found fault with the request itself, as with a 400."""


class Cause(Enum):
    TRANSIENT = auto()  # a reset, a timeout, 429 or 5xx
    UNREACHABLE = auto()  # no connection could be made
    REFUSED = auto()  # 403 or 404: nearly always the key or the model, but some gateways say it of one prompt


class ServerFault(RowError):
    """An attempt failed for a reason that may lie with the server rather than the row."""

    def __init__(self, message: str, cause: Cause = Cause.TRANSIENT, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.cause = cause
        self.retry_after = retry_after


class NotFound(ServerFault):
    """A 404: the URL or the model, which may be one row's own."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Cause.REFUSED)
