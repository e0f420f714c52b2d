"""Waiting that works from any thread and any event loop.

Anything that waits is written once, as a generator that yields a `Wait` whenever it must pause.
`run_blocking` drives such a procedure on a thread, and `run_async` drives it on whichever loop
awaits it. Nothing is bound to a loop for longer than one pause.
"""

import asyncio
import contextlib
import threading
import time
from _thread import LockType
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator
from contextvars import ContextVar
from typing import NamedTuple, Self, TypeVar

T = TypeVar("T")

LONGEST_PAUSE = 86400.0  # a lock refuses a huge timeout
# A signal that lands on another thread, or just before the pause, does not end it. Ctrl-C must not be lost.
LONGEST_MAIN_THREAD_PAUSE = 0.2


class Wakeups:
    """Collects the waiters to wake, so that each event loop is disturbed once per step."""

    def __init__(self) -> None:
        self._waiters: list[Waiter] = []
        self.add = self._waiters.append

    def send(self) -> None:
        if not self._waiters:
            return
        by_loop: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
        waiters, self._waiters[:] = self._waiters[:], ()
        for waiter in waiters:
            if isinstance(waiter, LockType):
                waiter.release()
            else:
                by_loop[waiter.get_loop()].append(waiter)
        for loop, futures in by_loop.items():
            with contextlib.suppress(RuntimeError):  # that loop is closed
                loop.call_soon_threadsafe(_resolve, *futures)


def _resolve(*futures: "asyncio.Future[None]") -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


Waiter = LockType | asyncio.Future[None]


class Signal:
    """Tells waiters to look again. It takes no lock, as a finalizer may use it at any moment."""

    def __init__(self) -> None:
        self.waiters: set[Waiter] = set()

    def notify(self, wakeups: Wakeups) -> bool:
        """Returns whether anybody was waiting."""
        waiters, found = self.waiters, False
        while waiters:
            try:
                wakeups.add(waiters.pop())
                found = True
            except KeyError:  # the last waiter has just left
                pass
        return found

    def notify_now(self) -> None:
        wakeups = Wakeups()
        self.notify(wakeups)
        wakeups.send()


class Wait(NamedTuple):
    """Pause until the signal is notified or the deadline passes, unless `ready()` holds already."""

    signal: Signal
    ready: Callable[[], bool]
    deadline: float | None = None


# Yielding None only lets an event loop's other tasks run.
Procedure = Generator[Wait | None, None, T]


def wait_until(signal: Signal, ready: Callable[[], bool], deadline: float | None = None) -> Procedure[bool]:
    """Returns False if the deadline came first."""
    while not ready():
        if deadline is not None and time.monotonic() >= deadline:
            return False
        yield Wait(signal, ready, deadline)
    return True


def run_blocking(procedure: Procedure[T]) -> T:
    with contextlib.closing(procedure):  # on Ctrl-C, this runs the procedure's clean-up
        while True:
            try:
                wait = next(procedure)
            except StopIteration as stop:
                return stop.value
            if wait is not None:
                pause_with.get()(wait)


def block(wait: Wait) -> None:
    # Not an Event: Ctrl-C can leave its inner lock held, and the engine thread would hang on waking it.
    lock = threading.Lock()
    lock.acquire()
    wait.signal.waiters.add(lock)
    try:
        if not wait.ready():
            on_main_thread = threading.get_ident() == threading.main_thread().ident
            pause = LONGEST_MAIN_THREAD_PAUSE if on_main_thread else LONGEST_PAUSE
            if wait.deadline is not None:
                pause = min(pause, max(0.0, wait.deadline - time.monotonic()))
            lock.acquire(timeout=pause)
    finally:
        wait.signal.waiters.discard(lock)


# A server sets this, so that a blocking call pauses only its own request, and can be cancelled.
pause_with: ContextVar[Callable[[Wait], None]] = ContextVar("pause_with", default=block)


async def run_async(procedure: Procedure[T]) -> T:
    with contextlib.closing(procedure):  # on cancellation, this runs the procedure's clean-up
        while True:
            try:
                wait = next(procedure)
            except StopIteration as stop:
                return stop.value
            await (asyncio.sleep(0) if wait is None else suspend(wait))


async def suspend(wait: Wait) -> None:
    # A bare future and timer: before Python 3.12, `wait_for` can swallow a cancellation.
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    timer = None
    wait.signal.waiters.add(future)
    try:
        if not wait.ready():
            if wait.deadline is not None:
                timer = loop.call_later(wait.deadline - time.monotonic(), _resolve, future)
            await future
    finally:
        wait.signal.waiters.discard(future)
        if timer is not None:
            timer.cancel()


class Closeable(ABC):
    @abstractmethod
    def close(self) -> None: ...

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
