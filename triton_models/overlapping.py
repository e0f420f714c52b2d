"""Lets the calls of a blocking inference function overlap, and be cancelled, while they wait for the engine."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import greenback

from engine.concurrency.sync_async import Wait, block, pause_with, suspend
from triton_models.calling import BoundFunction
from triton_models.deployable import Call, Tensors
from triton_models.generation import as_triton_errors
from triton_models.pytriton_internals import as_pytriton_request

T = TypeVar("T")
U = TypeVar("U")

MAX_THREADS = 1024
_spare_threads = threading.Semaphore(MAX_THREADS)  # for the rows of calls that have a thread already


class OnTheLoop(BoundFunction):
    """For our own functions, which block only in the engine.

    Each call runs on the server's event loop, as under PyTriton, but in a greenlet. While it waits for the engine,
    the loop goes on. So thousands of calls can wait in the engine's queue without a thread each.
    """

    async def __call__(self, call: Call) -> AsyncGenerator[Tensors, None]:
        pause_with.set(_EnginePauses().pause)  # in the context of this request's task
        request = as_pytriton_request(call.inputs, call.parameters)
        (reply,) = await greenback.with_portal_run_sync(self.function, [request])
        yield reply


class OnThreads(BoundFunction):
    """For a subclass's functions, which may block anywhere. Each call has a thread, or waits for one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._threads = asyncio.Semaphore(MAX_THREADS)

    async def __call__(self, call: Call) -> AsyncGenerator[Tensors, None]:
        await self._threads.acquire()
        thread, pauses = ThreadPoolExecutor(1, "override"), _EnginePauses()
        pause_with.set(pauses.pause)
        try:
            with as_triton_errors():
                async with contextlib.aclosing(self._replies([call], thread, contextvars.copy_context())) as steps:
                    async for (reply,) in steps:
                        yield reply
        finally:
            pauses.cancel()
            # The function may run on after a cancel, and keeps its place until it returns.
            try:
                asyncio.wrap_future(thread.submit(int)).add_done_callback(lambda _: self._threads.release())
            except RuntimeError:  # the thread could not be started
                self._threads.release()
            thread.shutdown(wait=False)


class _EnginePauses:
    """How one call waits for the engine. After `cancel`, a wait raises, which aborts what it was waiting for."""

    def __init__(self, outer_pause: Callable[[Wait], None] = block) -> None:
        self._outer_pause = outer_pause
        self._cancelled = False
        self._waits: set[Wait] = set()

    def pause(self, wait: Wait) -> None:
        if greenback.has_portal():
            greenback.await_(suspend(wait))
            return
        self._waits.add(wait)
        self._outer_pause(wait._replace(ready=lambda: self._cancelled or wait.ready()))
        self._waits.discard(wait)
        if self._cancelled:
            raise asyncio.CancelledError

    def cancel(self) -> None:
        self._cancelled = True
        for wait in list(self._waits):
            wait.signal.notify_now()


def side_by_side(function: Callable[[U], T], items: Sequence[U]) -> list[T]:
    """`map` on threads, or in turn when there are none to spare. The first error cancels the other calls."""
    with contextlib.ExitStack() as cleanup:
        spare = sum(_spare_threads.acquire(blocking=False) for _ in items) if len(items) > 1 else 0
        if not spare:
            return list(map(function, items))
        cleanup.callback(_spare_threads.release, spare)
        threads, pauses = ThreadPoolExecutor(spare, "override"), _EnginePauses(pause_with.get())
        cleanup.callback(off_the_loop, partial(threads.shutdown, cancel_futures=True))
        cleanup.callback(pauses.cancel)
        context = contextvars.copy_context()
        context.run(pause_with.set, pauses.pause)
        calls = [threads.submit(context.copy().run, function, item) for item in items]
        done, _ = off_the_loop(partial(futures.wait, calls, return_when=futures.FIRST_EXCEPTION))
        for call in calls:
            if call in done:
                call.result()  # raises now, and not once those before it have ended
        return [call.result() for call in calls]


def off_the_loop(function: Callable[..., T], *arguments: Any) -> T:
    """For slow work in a function that `OnTheLoop` may be running."""
    if greenback.has_portal():
        return greenback.await_(asyncio.to_thread(function, *arguments))
    return function(*arguments)


def is_overridden(instance: object, name: str) -> bool:
    """Whether code from outside this project defines the attribute."""
    if name in vars(instance):
        return True
    owner = next(each for each in inspect.getmro(type(instance)) if name in vars(each))
    return not owner.__module__.startswith(("engine.", "triton_models."))
