"""Runs the user's function on an answered row, within a time limit."""

import asyncio
import copy
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from deploy.bulk.errors import BulkError, RowError
from deploy.bulk.results import Result, failed
from deploy.bulk.rows import Row, has_failed

MAX_STUCK_CALLS = 256


class _Thread(threading.Thread):
    """A daemon, unlike an executor's threads, so that a call which never returns cannot keep the process alive."""

    def __init__(self, function: Callable[[Result], Any]) -> None:
        super().__init__(name="bulk-postprocess", daemon=True)
        self._function = function
        self.calls: SimpleQueue[tuple[Result, Future[Any]] | None] = SimpleQueue()
        self.start()

    def run(self) -> None:
        for result, future in iter(self.calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._function(result))
                except StopIteration as error:  # asyncio's futures cannot hold this one
                    future.set_exception(RuntimeError(repr(error)))
                except BaseException as error:
                    future.set_exception(error)


class Postprocessor:
    def __init__(self, function: Callable[[Result], Any], timeout: float) -> None:
        self._function = function
        self._timeout = timeout
        self._idle: list[_Thread] = []
        self._stuck: list[_Thread] = []

    async def apply(self, row: Row, result: Result) -> tuple[Result, str]:
        """The row to write, and its text."""
        self._stuck = [thread for thread in self._stuck if thread.is_alive()]
        if len(self._stuck) >= MAX_STUCK_CALLS:
            raise BulkError(f"{len(self._stuck)} calls of postprocess are still running after the timeout")
        try:
            async with asyncio.timeout(self._timeout) as limit:
                returned = await self._call(changed := copy.deepcopy(result))
            if not isinstance(returned, dict | None):
                raise TypeError(f"it must return a dict or None, not {type(returned).__name__}")
            # finish_reason stays, as it is what tells a resume that the row is done.
            changed = {**(changed if returned is None else returned)}
            changed.setdefault("finish_reason", result["finish_reason"])
            if has_failed(changed):
                changed.setdefault("error", f"{row.place}: postprocess set finish_reason to error")
            return changed, row.serialize(changed)
        except (Exception, SystemExit, asyncio.CancelledError) as error:  # the user's function can raise anything
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            late = f"it did not end within the timeout of {self._timeout:g} s"
            cause = late if limit.expired() else f"{type(error).__name__}: {error}"
            result = failed(row, RowError(f"postprocess failed: {cause}"), result)
            return result, row.serialize(result)

    def close(self) -> None:
        for thread in self._idle:
            thread.calls.put(None)

    async def _call(self, result: Result) -> Any:
        thread = self._idle.pop() if self._idle else _Thread(self._function)
        future: Future[Any] = Future()
        thread.calls.put((result, future))
        try:
            returned = await asyncio.wrap_future(future)
        finally:
            if future.done():
                self._idle.append(thread)
            else:  # nothing can stop a thread, so it ends once the call does
                thread.calls.put(None)
                self._stuck.append(thread)
        return await returned if inspect.isawaitable(returned) else returned
