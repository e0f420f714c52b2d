"""The engine thread and its event loop, whose queue of callbacks is the engine's inbox."""

import asyncio
import atexit
import contextlib
import logging
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from engine.concurrency.sync_async import Procedure, Signal, wait_until
from engine.errors import EngineUnavailableError, describe

logger = logging.getLogger(__name__)

T = TypeVar("T")

EXIT_TIMEOUT = 60.0


class Reply(Generic[T]):
    """The answer to a call that the engine thread runs."""

    value: T

    def __init__(self, signal: Signal) -> None:
        self.done = False
        self.error: Exception | None = None
        self._signal = signal

    def settle(self, function: Callable[[], T]) -> None:
        try:
            self.value = function()
        except Exception as error:
            self.error = error
        self.done = True
        self._signal.notify_now()

    def fail(self, error: Exception) -> None:
        self.error, self.done = error, True
        self._signal.notify_now()


class WorkerThread(threading.Thread):
    """Runs slow work that needs no engine state. Posting None ends it."""

    def __init__(self, name: str, guard: Callable[[Callable[[], None]], None]) -> None:
        super().__init__(name=name, daemon=True)
        self._guard = guard
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.post = self._queue.put

    def run(self) -> None:
        while (task := self._queue.get()) is not None:
            self._guard(task)
            del task  # it holds prompts


class EngineThread:
    """Runs posted callbacks in order. If one raises, the engine is dead and everybody is told."""

    def __init__(self, on_exit: Callable[[], None]) -> None:
        self.failure: EngineUnavailableError | None = None  # set once it is closed or dead
        self.crashed = False
        self.exited = False
        self.changed = Signal()
        # Not `new_event_loop`: the application's loop policy is none of our business.
        self.loop = asyncio.SelectorEventLoop()
        self.loop.set_debug(False)  # under `-X dev`, it would report every step as a slow callback
        self._on_exit: Callable[[], None] | None = on_exit
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="tideloop-engine", daemon=True)
        # Apart, so that no plain prompt waits for a schema, and no ordinary schema for a slow one.
        self.tokenizing = WorkerThread("tideloop-tokenizer", self.guard)
        self.quick_compiling = WorkerThread("tideloop-grammar", self.guard)
        self.slow_compiling = WorkerThread("tideloop-slow-grammar", self.guard)
        self._helpers = (self.tokenizing, self.quick_compiling, self.slow_compiling)

    def start(self) -> None:
        # A daemon thread that is inside native code when the interpreter ends would crash it.
        atexit.register(self.stop_and_join)
        for helper in self._helpers:
            helper.start()
        self._thread.start()

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    def check_process(self) -> None:
        if self.forked:
            raise EngineUnavailableError("an engine cannot be used after fork; build a new one in this process")

    def check_usable(self) -> None:
        self.check_process()
        if self.failure is not None:
            raise EngineUnavailableError(str(self.failure)) from self.failure.__cause__

    def check_may_wait(self) -> None:
        self.check_process()
        if threading.current_thread() is self._thread:
            raise EngineUnavailableError("waiting for the engine on the engine's own thread would deadlock")

    def post(self, function: Callable[..., None], *arguments: Any) -> None:
        """Takes no lock and never raises, so finalizers can call it."""
        if not self.forked:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and told everybody
                self.loop.call_soon_threadsafe(self.guard, function, *arguments)

    def guard(self, function: Callable[..., None], *arguments: Any) -> None:
        if self.failure is None:
            try:
                function(*arguments)
            except BaseException as cause:
                self.crash(cause)

    def ask(self, function: Callable[[Reply[T]], None]) -> Procedure[T]:
        """Posts a function that settles the reply, at once or later, and waits for that."""
        self.check_usable()
        self.check_may_wait()
        reply: Reply[T] = Reply(self.changed)
        self.post(function, reply)
        yield from wait_until(self.changed, lambda: reply.done or self.failure is not None)
        if not reply.done:
            self.check_usable()
        if reply.error is not None:
            raise reply.error
        return reply.value

    def call(self, function: Callable[[], T]) -> Procedure[T]:
        """Runs a function between steps. What it raises goes to the caller."""
        return self.ask(lambda reply: reply.settle(function))

    def stop(self) -> None:
        """Returns at once; the thread ends after its current step."""
        if self.failure is None:
            self.failure = EngineUnavailableError("the engine is closed")
        if not self.forked:
            with contextlib.suppress(RuntimeError):
                self.loop.call_soon_threadsafe(self.loop.stop)

    def stop_and_join(self) -> None:
        self.stop()
        if not self.forked and threading.current_thread() not in (self._thread, *self._helpers):
            self._thread.join(EXIT_TIMEOUT)

    def crash(self, cause: BaseException) -> None:
        logger.error("The engine thread died", exc_info=cause)
        failure = EngineUnavailableError(f"the engine died: {describe(cause)}")
        failure.__cause__ = cause
        self.crashed, self.failure = True, failure
        self.stop()

    def _run(self) -> None:
        try:
            self.loop.run_forever()
            if self.failure is None:
                raise RuntimeError("its event loop was stopped")
        except BaseException as cause:
            self.crash(cause)
        on_exit, self._on_exit = self._on_exit, None
        try:
            assert on_exit is not None
            on_exit()
        finally:
            self.loop.close()
            for helper in self._helpers:
                helper.post(None)
                helper.join(EXIT_TIMEOUT)
            atexit.unregister(self.stop_and_join)
            self.exited = True
            self.changed.notify_now()
