"""Carries one request's progress from the engine thread to whoever reads it."""

import asyncio
import math
import threading
from collections.abc import Callable

from engine.concurrency.sync_async import Procedure, Signal, Wakeups, wait_until
from engine.errors import EngineError, RequestTimeoutError
from engine.request import Request
from engine.result import FinishReason, InferenceRequest

# The engine ends a late request between steps. Past this, the reader stops waiting for a long step.
DEADLINE_GRACE = 0.05


def current_task() -> "asyncio.Task[object] | None":
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


def timeout_error(request: Request) -> RequestTimeoutError:
    return RequestTimeoutError(f"timeout: the request did not finish within {request.params.timeout:g} s")


class Channel:
    """Holds no copy of the outputs, only a count, so a slow reader costs nothing."""

    def __init__(self, request: Request, *, streams: bool = False, automatic: bool = True) -> None:
        self.request = request
        self.streams = streams
        self.automatic = automatic  # False if only step calls may drive it
        self.runnable_since = request.arrival  # infinite while its grammar compiles, which is no stall of the engine
        self.published = 0
        self._interval = request.params.streaming_interval
        self.abort_wanted = False
        self.result: InferenceRequest | None = None
        self.report: Callable[[InferenceRequest], None] | None = None
        self.on_finish: Callable[[InferenceRequest], None] | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.changed = Signal()
        self._reader: list[asyncio.Task[object]] = []  # at most one
        self._finishing = threading.Lock()

    def watch_reader(self, task: "asyncio.Task[object] | None") -> None:
        self._reader = [] if task is None else [task]

    def is_abandoned(self) -> bool:
        """Whether the task that last read it was cancelled, or was left behind in a closed loop."""
        reader = self._reader
        if not reader:
            return False
        if not reader[0].done():
            return reader[0].get_loop().is_closed()
        # Held until now, or a cancelled task could vanish unseen. No longer, as it may hold the stream.
        return reader.pop().cancelled()

    def publish(self, wakeups: Wakeups) -> bool:
        """Returns whether that woke a reader."""
        count = len(self.request.pieces)
        if self.result is not None or count - self.published < self._interval:
            return False
        self.published = count
        return self.changed.notify(wakeups)

    def finish(self, reason: FinishReason, exception: EngineError | None, wakeups: Wakeups) -> None:
        """Only the first call counts."""
        with self._finishing:
            if self.result is not None:
                return
            result = self.request.snapshot(reason, exception)
            if self.report is not None:
                self.report(result)  # before any reader can see that it has finished
            self.result = result
        self._reader = []
        self.changed.notify(wakeups)
        if (on_finish := self.on_finish) is not None:  # last, as it runs the caller's callbacks
            on_finish(result)

    def finish_now(self, reason: FinishReason, exception: EngineError | None) -> None:
        wakeups = Wakeups()
        self.finish(reason, exception, wakeups)
        wakeups.send()

    def wait(self, past: float = math.inf, until: float = math.inf) -> Procedure[bool]:
        """Waits for the end, or for more than `past` published tokens. False if `until` came first."""

        def ready() -> bool:
            return self.result is not None or self.published > past

        deadline = (self.request.deadline or math.inf) + DEADLINE_GRACE
        limit = min(deadline, until)
        if (yield from wait_until(self.changed, ready, None if limit == math.inf else limit)):
            return True
        if until < deadline:
            return False
        self.finish_now("timeout", timeout_error(self.request))
        return True

    def wait_for_result(self) -> Procedure[InferenceRequest]:
        yield from self.wait()
        assert self.result is not None
        return self.result
