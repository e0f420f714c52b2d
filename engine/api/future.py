"""The handle on a request that waits for step calls."""

import asyncio
import concurrent.futures
import contextlib
import math
import time
from collections.abc import Callable, Generator
from typing import Any

from engine.concurrency.sync_async import Procedure, run_async, run_blocking
from engine.request import Request
from engine.result import InferenceRequest
from engine.runtime.channel import Channel, current_task
from engine.runtime.core import Core

# A request that is waited for while nobody steps for this long runs by itself.
UNSTEPPED_TIMEOUT = 1.0

Callback = Callable[[Any], object]


class SteppedChannel(Channel):
    """A request from `add_request`. It waits for step calls, unless that would hang its reader."""

    def __init__(self, core: Core, request: Request) -> None:
        super().__init__(request, streams=True, automatic=False)
        self.core = core

    def wait(self, past: float = math.inf, until: float = math.inf) -> Procedure[bool]:
        while not self.automatic and (check_at := time.monotonic() + UNSTEPPED_TIMEOUT) < until:
            if (yield from super().wait(past, check_at)):
                return True
            self.core.thread.post(self.core.drive_unless_stepped, self, check_at - UNSTEPPED_TIMEOUT)
        return (yield from super().wait(past, until))


class RequestFuture(concurrent.futures.Future[InferenceRequest]):
    """Any loop can await it, and any thread can ask for its `result()`. Cancelling aborts the request."""

    def __init__(self, channel: SteppedChannel) -> None:
        super().__init__()
        self._channel = channel
        self._loop_callbacks: list[tuple[Callback, asyncio.AbstractEventLoop]] = []
        super().add_done_callback(RequestFuture._announce)

    def cancel(self) -> bool:
        cancelled = super().cancel()
        self._channel.core.post_abort(self._channel)
        return cancelled

    def add_done_callback(self, fn: Callback) -> None:
        """Added inside an event loop, it runs on that loop, as `asyncio.wait` needs."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            super().add_done_callback(fn)
            return
        self._loop_callbacks.append((fn, loop))
        if self.done():
            self._call_back_loops()

    def remove_done_callback(self, fn: Callback) -> int:
        """Removes callbacks that were added inside an event loop, and counts them."""
        entries = [entry for entry in self._loop_callbacks[:] if entry[0] == fn]
        for entry in entries:
            with contextlib.suppress(ValueError):  # it has just been called
                self._loop_callbacks.remove(entry)
        return len(entries)

    def result(self, timeout: float | None = None) -> InferenceRequest:
        return run_blocking(self._wait(math.inf if timeout is None else time.monotonic() + timeout))

    def exception(self, timeout: float | None = None) -> None:
        """A failed request is a result with an `error`, never an exception."""
        self.result(timeout)

    def __await__(self) -> Generator[Any, None, InferenceRequest]:
        return self._await().__await__()

    def settle(self, result: InferenceRequest) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.set_result(result)

    def _announce(self: Any) -> None:
        if self.cancelled():
            self.set_running_or_notify_cancel()  # an executor's duty; `concurrent.futures.wait` needs it
        self._call_back_loops()

    def _call_back_loops(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                callback, loop = self._loop_callbacks.pop(0)
                with contextlib.suppress(RuntimeError):  # that loop is closed
                    loop.call_soon_threadsafe(callback, self)

    async def _await(self) -> InferenceRequest:
        if not self.done():
            self._channel.watch_reader(current_task())
        try:
            return await run_async(self._wait(math.inf))
        except concurrent.futures.CancelledError:
            raise asyncio.CancelledError from None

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
