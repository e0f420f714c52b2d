"""Whether a server should be sent new requests."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine import InferenceEngine

STALL_TIMEOUT_S = 120.0


class Health:
    """The one answer behind every ready route. Set `draining` to turn new requests away."""

    def __init__(self, engine: "InferenceEngine", stall_timeout: float = STALL_TIMEOUT_S) -> None:
        self.draining = False
        # Why one of the servers on this engine is down. The others go on serving.
        self.server_outage: Callable[[], str | None] = lambda: None
        self._engine = engine
        self._stall_timeout = stall_timeout

    def unready_reason(self) -> str | None:
        """Why a load balancer should send requests elsewhere, or None."""
        return self.problem() or self.server_outage()

    def problem(self) -> str | None:
        """Why new requests are refused, or None. Never waits, and works from any thread."""
        if (failure := self._engine.failure) is not None:
            return str(failure)
        if self.draining:
            return "the server is shutting down"
        if (outage := self._engine.outage) is not None:
            return outage
        if self._engine.is_sleeping():
            return "the engine is asleep"
        if self._engine.stalled_seconds > self._stall_timeout:
            return f"the engine has made no progress for over {self._stall_timeout:g} s"
        return None
