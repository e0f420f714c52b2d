"""Reads several streams as one."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from engine.result import StreamOutput


async def merge_streams(
    streams: Sequence[AsyncIterator[StreamOutput]],
) -> AsyncGenerator[dict[int, StreamOutput], None]:
    """Yields every output that is ready, by its stream's index, so a stream that is still queued holds up no other."""
    if len(streams) == 1:  # the usual case, which needs no task per token
        async for output in streams[0]:
            yield {0: output}
        return
    # Not with `asyncio.wait`, which goes through every stream each time that one has an output.
    reads: dict[asyncio.Future[StreamOutput], int] = {}
    done: asyncio.Queue[asyncio.Future[StreamOutput]] = asyncio.Queue()  # holds one read of a stream at most
    unread = list(range(len(streams)))
    try:
        while unread or reads:
            for index in unread:
                read: asyncio.Future[StreamOutput] = asyncio.ensure_future(anext(streams[index]))
                reads[read] = index
                read.add_done_callback(done.put_nowait)
            ready = [await done.get(), *(done.get_nowait() for _ in range(done.qsize()))]
            outputs = {reads.pop(read): read.result() for read in ready}
            unread = [index for index, output in outputs.items() if not output.finished]
            yield outputs
    finally:
        for read in reads:
            read.cancel()
