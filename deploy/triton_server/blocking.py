"""Serves a plain `ITritonDeployable`, whose function takes a list of requests and may block."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from triton_models.deployable import Call, ITritonDeployable, NonBlockingModel, Tensors
from triton_models.pytriton_internals import as_pytriton_request, give_triton_context

_EXHAUSTED = object()


def blocking_model(deployable: ITritonDeployable, name: str, streaming: bool, max_batch_size: int) -> NonBlockingModel:
    """Raises `TypeError` if the deployable lacks a part. It need not inherit from our class, so NeMo's will do."""
    function_name = "triton_infer_fn_streaming" if streaming else "triton_infer_fn"
    for part in ("get_triton_input", "get_triton_output", function_name):
        if not hasattr(deployable, part):
            raise TypeError(f"model must be an ITritonDeployable with {part}, got {deployable!r}")
    function = getattr(deployable, function_name)
    caller = _Caller(function, max_batch_size)
    answer = caller.stream if streaming else caller.answer
    model = NonBlockingModel(name, deployable.get_triton_input, deployable.get_triton_output, answer, streaming)
    give_triton_context(function, model, max_batch_size)
    return model


@dataclass(frozen=True)
class _Waiting:
    call: Call
    reply: asyncio.Future[Tensors]

    @property
    def rows(self) -> int:
        return len(next(iter(self.call.inputs.values()), ()))

    @property
    def row_shapes(self) -> Hashable:
        return frozenset((name, tensor.shape[1:]) for name, tensor in self.call.inputs.items())


class _Caller:
    """As under PyTriton, the function runs on one thread, and the requests that wait for it are merged."""

    def __init__(self, function: Callable[..., Any], max_batch_size: int) -> None:
        self._function = function
        self._max_batch_size = max_batch_size
        self._thread = ThreadPoolExecutor(1, "deployable")
        self._waiting: dict[int, _Waiting] = {}
        self._batcher: asyncio.Task[None] | None = None

    async def answer(self, call: Call) -> AsyncGenerator[Tensors, None]:
        self._waiting[id(call)] = waiting = _Waiting(call, asyncio.get_running_loop().create_future())
        if self._batcher is None or self._batcher.done():
            self._batcher = asyncio.create_task(self._run_batches())
        try:
            yield await waiting.reply
        finally:
            self._waiting.pop(id(call), None)

    async def stream(self, call: Call) -> AsyncGenerator[Tensors, None]:
        async for (reply,) in self._call([call]):
            yield reply

    async def _run_batches(self) -> None:
        while self._waiting:
            await self._run(self._take_batch())

    def _take_batch(self) -> list[_Waiting]:
        """The oldest request, and those right behind it that have its shapes and fit."""
        batch: list[_Waiting] = []
        rows = 0
        for waiting in self._waiting.values():
            rows += waiting.rows
            if batch and (rows > self._max_batch_size or waiting.row_shapes != batch[0].row_shapes):
                break
            batch.append(waiting)
        return [self._waiting.pop(id(waiting.call)) for waiting in batch]

    async def _run(self, batch: list[_Waiting]) -> None:
        try:
            results = [replies async for replies in self._call([waiting.call for waiting in batch])]
            if len(results) != 1:
                raise ValueError(f"triton_infer_fn gave {len(results)} answers; to stream, deploy with streaming=True")
        except (Exception, asyncio.CancelledError) as error:
            if self._batcher is not None and self._batcher.cancelling():
                raise
            for waiting in batch:
                if waiting.reply.done():
                    continue
                if len(batch) == 1:
                    waiting.reply.set_exception(error)
                else:
                    # One bad request must not fail those that it was merged with.
                    await self._run([waiting])
        else:
            for waiting, reply in zip(batch, results[0], strict=True):
                if not waiting.reply.done():
                    waiting.reply.set_result(reply)

    async def _call(self, calls: list[Call]) -> AsyncIterator[list[Tensors]]:
        """Each list of replies that the function returns or yields, whether it is sync or async."""
        result = await self._on_thread(self._function, [as_pytriton_request(call) for call in calls])
        if isinstance(result, AsyncIterator):
            async for replies in result:
                yield _checked(replies, len(calls))
        elif isinstance(result, Iterator):
            try:
                while (replies := await self._on_thread(next, result, _EXHAUSTED)) is not _EXHAUSTED:
                    yield _checked(replies, len(calls))
            finally:
                if inspect.isgenerator(result):
                    self._thread.submit(result.close)
        else:
            yield _checked(await result if inspect.isawaitable(result) else result, len(calls))

    def _on_thread(self, function: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._thread.submit(_with_plain_errors, function, *arguments))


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
