"""Calls an inference function as PyTriton would: with a list of requests, whether it is sync, async or a generator."""

import asyncio
import contextlib
import contextvars
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import greenback

from triton_models.deployable import Call, ITritonDeployable, NonBlockingModel, Tensors
from triton_models.pytriton_internals import as_pytriton_request

_EXHAUSTED = object()


class BoundFunction:
    """A model's `answer` that calls `function`, which is what a server gives to `Triton.bind`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    async def _replies(
        self, calls: Sequence[Call], thread: Executor, context: contextvars.Context
    ) -> AsyncGenerator[list[Tensors], None]:
        """Each list of replies that the function returns or yields. What is not async runs on `thread`."""

        def on_thread(function: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
            return asyncio.wrap_future(thread.submit(context.run, _with_plain_errors, function, *arguments))

        result = await on_thread(self.function, [as_pytriton_request(call.inputs, call.parameters) for call in calls])
        # Through greenback, so that a blocking call on the engine can pause an async function too.
        if isinstance(result, AsyncIterator):
            while (replies := await greenback.with_portal_run(anext, result, _EXHAUSTED)) is not _EXHAUSTED:
                yield _checked(replies, len(calls))
        elif isinstance(result, Iterator):
            try:
                while (replies := await on_thread(next, result, _EXHAUSTED)) is not _EXHAUSTED:
                    yield _checked(replies, len(calls))
            finally:
                if inspect.isgenerator(result):
                    thread.submit(context.run, result.close)
        else:
            replies = await greenback.with_portal_run(lambda: result) if inspect.isawaitable(result) else result
            yield _checked(replies, len(calls))


class OnOneThread(BoundFunction):
    """For a plain deployable, which need not be safe to call from several threads. Streams take turns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._thread = ThreadPoolExecutor(1, "deployable")
        self._context = contextvars.Context()

    async def __call__(self, call: Call) -> AsyncGenerator[Tensors, None]:
        async with contextlib.aclosing(self._replies([call], self._thread, self._context)) as steps:
            async for (reply,) in steps:
                yield reply


class MergedCalls(OnOneThread):
    """Gives the function the requests that Triton's batcher has merged, which all start in one turn of the loop."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._arriving: list[tuple[Call, asyncio.Future[Tensors]]] = []
        self._batches: set[asyncio.Task[None]] = set()
        # Triton sends the next batch early if every client of this one has left.
        self._turn = asyncio.Lock()

    async def __call__(self, call: Call) -> AsyncGenerator[Tensors, None]:
        if not self._arriving:
            self._batches.add(batch := asyncio.create_task(self._run_arrivals()))
            batch.add_done_callback(self._batches.discard)
        self._arriving.append((call, reply := asyncio.get_running_loop().create_future()))
        yield await reply

    async def _run_arrivals(self) -> None:
        batch, self._arriving = self._arriving, []
        async with self._turn:
            await self._run(batch)

    async def _run(self, batch: Sequence[tuple[Call, asyncio.Future[Tensors]]]) -> None:
        if not (batch := [(call, reply) for call, reply in batch if not reply.done()]):
            return
        try:
            results = [each async for each in self._replies([call for call, _ in batch], self._thread, self._context)]
            if len(results) != 1:
                raise ValueError(f"triton_infer_fn gave {len(results)} answers; to stream, deploy with streaming=True")
        except (Exception, asyncio.CancelledError) as error:
            if any(task.cancelling() for task in self._batches):
                raise
            if len(batch) > 1:
                # One bad request must not fail those that it was merged with.
                for request in batch:
                    await self._run([request])
            elif not batch[0][1].done():
                batch[0][1].set_exception(error)
        else:
            for (_, reply), result in zip(batch, results[0], strict=True):
                if not reply.done():
                    reply.set_result(result)


def plain_model(deployable: ITritonDeployable, name: str, streaming: bool) -> NonBlockingModel:
    """Raises `TypeError` if the deployable lacks a part. It need not inherit from our class, so NeMo's will do."""
    function_name = "triton_infer_fn_streaming" if streaming else "triton_infer_fn"
    for part in ("get_triton_input", "get_triton_output", function_name):
        if not hasattr(deployable, part):
            raise TypeError(f"model must be an ITritonDeployable with {part}, got {deployable!r}")
    answer = (OnOneThread if streaming else MergedCalls)(getattr(deployable, function_name))
    return NonBlockingModel(name, deployable.get_triton_input, deployable.get_triton_output, answer, streaming)


def _with_plain_errors(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (StopIteration, SystemExit) as error:
        # A future cannot carry the first, and the second would end the server's loop.
        raise RuntimeError(f"the inference function raised {error!r}") from error


def _checked(replies: Any, count: int) -> list[Tensors]:
    if not isinstance(replies, list | tuple) or len(replies) != count:
        raise TypeError("the inference function must give a list with one reply for each request, as @batch does")
    return [dict(reply.items()) for reply in replies]
