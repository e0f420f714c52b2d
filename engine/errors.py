"""The engine's errors. Each says whether trying again can help."""


class EngineError(Exception):
    retryable = False


class InvalidRequestError(EngineError, ValueError):
    """The request can never run. Front ends swap `field` for their own name of it."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field} {self.problem}"


class PromptTooLongError(InvalidRequestError):
    """The prompt does not fit in the context."""


class UnknownAdapterError(InvalidRequestError):
    """No adapter of that name is loaded."""


class QueueFullError(EngineError):
    """There is no room for the request now."""

    retryable = True


class RequestTimeoutError(EngineError, TimeoutError):
    """The request's deadline passed."""

    retryable = True


class StepError(EngineError):
    """The model failed while it ran this request."""


class EngineUnavailableError(EngineError, RuntimeError):
    """The engine is asleep, closed or dead, or cannot be used from here."""


class EngineSuspendedError(EngineUnavailableError):
    """The engine runs no step until `resume`."""

    retryable = True


class ModelLoadError(EngineError):
    """The checkpoint is missing, damaged or of a kind that we cannot run."""


def describe(error: BaseException) -> str:
    """One line for a message that wraps another error."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
