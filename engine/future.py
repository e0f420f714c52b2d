"""The handle on a request that waits for step calls."""

import concurrent.futures
import contextlib
import math
import time
from collections.abc import Generator
from typing import Any

from engine.channel import Channel
from engine.core import Core
from engine.request import Request
from engine.result import InferenceRequest
from engine.waiting import Procedure, run_async, run_blocking

# A request that is waited for while nobody steps for this long runs by itself.
PATIENCE = 1.0


class SteppedChannel(Channel):
    """A request from `add_request`. It waits for step calls, unless that would hang its reader."""

    def __init__(self, core: Core, request: Request) -> None:
        super().__init__(request, streams=True, automatic=False)
        self.core = core

    def wait(self, past: float = math.inf, until: float = math.inf) -> Procedure[bool]:
        while not self.automatic and (check_at := time.monotonic() + PATIENCE) < until:
            steps = self.core.runner.steps
            if (yield from super().wait(past, check_at)):
                return True
            if self.core.runner.steps == steps:
                self.core.thread.post(self.core.drive, self)
                break
        return (yield from super().wait(past, until))


class RequestFuture(concurrent.futures.Future[InferenceRequest]):
    """Any loop can await it, and any thread can ask for its `result()`. Cancelling aborts the request."""

    def __init__(self, channel: SteppedChannel) -> None:
        super().__init__()
        self._channel = channel

    def cancel(self) -> bool:
        self._channel.core.thread.post(self._channel.core.abort, self._channel)
        return super().cancel()

    def result(self, timeout: float | None = None) -> InferenceRequest:
        return run_blocking(self._wait(math.inf if timeout is None else time.monotonic() + timeout))

    def exception(self, timeout: float | None = None) -> None:
        """A failed request is a result with an `error`, never an exception."""
        self.result(timeout)

    def __await__(self) -> Generator[Any, None, InferenceRequest]:
        return run_async(self._wait(math.inf)).__await__()

    def settle(self, result: InferenceRequest) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.set_result(result)

    def _wait(self, until: float) -> Procedure[InferenceRequest]:
        if not self.done():
            self._channel.core.thread.check_may_wait()
            try:
                finished = yield from self._channel.wait(until=until)
            except BaseException:
                self.cancel()
                raise
            if not finished:
                raise TimeoutError("the request has not finished yet")
            self.settle((yield from self._channel.wait_for_result()))
        return super().result()
