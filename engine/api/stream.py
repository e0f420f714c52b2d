"""One request's outputs, readable from any thread or event loop."""

import threading
from collections.abc import AsyncIterator, Iterator

from engine.concurrency.sync_async import Closeable, Procedure, run_async, run_blocking
from engine.result import RequestId, StreamOutput
from engine.runtime.channel import Channel, current_task
from engine.runtime.core import Core


class Stream(Closeable, Iterator[StreamOutput], AsyncIterator[StreamOutput]):
    """Works with `for` and `async for`. A reader that falls behind gets several tokens in one output.

    Dropping it, leaving its `with` block, or cancelling the task that reads it aborts the request.
    """

    def __init__(self, engine: object, core: Core, channel: Channel) -> None:
        self._engine = engine  # keeps the engine from being collected under a live stream
        self._core = core
        self._channel = channel
        self._read = 0
        self._ended = False
        self._taking = threading.Lock()

    @property
    def request_id(self) -> RequestId:
        return self._channel.request.id

    def close(self) -> None:
        """Aborts the request. What it produced can still be read."""
        if self._channel.result is None:
            self._core.post_abort(self._channel)

    def __del__(self) -> None:
        self.close()

    def __next__(self) -> StreamOutput:
        try:
            self._channel.watch_reader(None)
            output = run_blocking(self._next())
        except KeyboardInterrupt:  # wherever it lands: its traceback keeps the stream from being dropped
            self.close()
            raise
        if output is None:
            raise StopIteration
        return output

    async def __anext__(self) -> StreamOutput:
        self._channel.watch_reader(current_task())
        if (output := await run_async(self._next())) is None:
            raise StopAsyncIteration
        return output

    def _next(self) -> Procedure[StreamOutput | None]:
        self._core.thread.check_may_wait()
        while not self._ended:
            try:
                yield from self._channel.wait(past=self._read)
            except BaseException:  # cancelled
                self.close()
                raise
            if (output := self._take()) is not None:
                return output
        return None

    def _take(self) -> StreamOutput | None:
        """None if another reader took it first."""
        channel, request = self._channel, self._channel.request
        with self._taking:
            published, result = channel.published, channel.result
            new = slice(self._read, published if result is None else result.generated_length)
            if self._ended or (result is None and new.start == new.stop):
                return None
            self._read, self._ended = new.stop, result is not None
        tokens = request.token_ids[request.prompt_length + new.start : request.prompt_length + new.stop]
        log_probs = request.log_probs
        text, so_far = "".join(request.pieces[new]), (request.pieces, new.stop)
        return StreamOutput(text, tokens, log_probs.chosen[new], log_probs.top_ids[new], result, so_far)
