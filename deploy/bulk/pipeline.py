"""Rows flow from the reader to a pool of requests, then to post-processing, then to one writer.

Each stage is bounded, so a slow one holds back those before it.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from deploy.bulk.errors import RowError
from deploy.bulk.journal import Journal
from deploy.bulk.options import Options
from deploy.bulk.plan import Work
from deploy.bulk.postprocess import Postprocessor
from deploy.bulk.progress import ProgressBar, Summary
from deploy.bulk.requests import RequestBuilder
from deploy.bulk.results import Result, answered, failed
from deploy.bulk.retry import Retrier
from deploy.bulk.rows import has_failed
from deploy.bulk.targets import Target

_TICK_SECONDS = 0.1
_BATCH_SECONDS = 0.02
_ROWS_PER_TURN = 256  # that the reader takes before other tasks get the loop


class Pipeline:
    def __init__(
        self, options: Options, builder: RequestBuilder, target: Target, journal: Journal, summary: Summary
    ) -> None:
        self._options = options
        self._builder = builder
        self._retrier = Retrier(target, options, summary)
        self._journal = journal
        self._summary = summary
        self._slots = asyncio.Semaphore(options.max_concurrent_requests)
        self._answered: asyncio.Queue[tuple[Work, Result]] = asyncio.Queue(options.max_concurrent_requests)
        self._unwritten: asyncio.Queue[tuple[int, str]] = asyncio.Queue(max(options.max_concurrent_requests, 256))
        self._writer = ThreadPoolExecutor(1, "bulk-writer")
        self._postprocessor = Postprocessor(options.postprocess, options.timeout) if options.postprocess else None

    async def run(self, rows: Iterable[Work], check_stop: Callable[[], None]) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                services = [group.create_task(self._write()), group.create_task(self._watch(check_stop))]
                if self._postprocessor:
                    workers = range(self._options.postprocess_workers)
                    services += [group.create_task(self._postprocess(self._postprocessor)) for _ in workers]
                await self._feed(rows, group)
                await self._answered.join()
                await self._unwritten.join()
                for service in services:
                    service.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            if self._postprocessor:
                self._postprocessor.close()
            self._writer.shutdown()
            if not self._unwritten.empty():
                with suppress(OSError):  # the error that stopped the job is the one to report
                    self._journal.append(self._take_unwritten())

    async def _feed(self, rows: Iterable[Work], group: asyncio.TaskGroup) -> None:
        limit, interval = self._options.max_concurrent_requests, 1 / self._options.ramp_rate_per_sec
        started, first_start = 0, 0.0
        for work in rows:
            if work.position % _ROWS_PER_TURN == 0:
                await asyncio.sleep(0)
            if work.is_done:
                continue
            first_start = first_start or time.monotonic()
            if started < limit and (early := first_start + started * interval - time.monotonic()) > 0:
                await asyncio.sleep(early)
            await self._slots.acquire()
            group.create_task(self._generate(work))
            started += 1
        for _ in range(limit):
            await self._slots.acquire()

    async def _generate(self, work: Work) -> None:
        started = time.time()
        try:
            request = self._builder.build(work.row)
            answer = await self._retrier.ask(request, work)
            result = answered(work.row, request, answer, started, self._options)
            tokens = (answer.usage or {}).get("completion_tokens")
            self._summary.generated_tokens += tokens if isinstance(tokens, int) else 0
        except RowError as error:
            result = failed(work.row, error, {self._options.generation_key: None})
        if self._options.postprocess and not has_failed(result):
            await self._answered.put((work, result))
        else:
            await self._record(work, result, work.row.serialize(result))
        if self._retrier.fatal_error:
            raise self._retrier.fatal_error
        self._slots.release()

    async def _postprocess(self, postprocessor: Postprocessor) -> None:
        while True:
            work, result = await self._answered.get()
            await self._record(work, *await postprocessor.apply(work.row, result))
            self._answered.task_done()

    async def _record(self, work: Work, result: Result, text: str) -> None:
        await self._unwritten.put((work.position, text))
        if has_failed(result):
            self._summary.failed += 1
            self._summary.first_error = self._summary.first_error or result.get("error")
        else:
            self._summary.answered += 1
            self._summary.cut_short += result["finish_reason"] == "length"

    async def _write(self) -> None:
        while True:
            batch = [await self._unwritten.get(), *self._take_unwritten()]
            await asyncio.shield(asyncio.wrap_future(self._writer.submit(self._journal.append, batch)))
            for _ in batch:
                self._unwritten.task_done()
            if not self._unwritten.full():
                await asyncio.sleep(_BATCH_SECONDS)

    def _take_unwritten(self) -> list[tuple[int, str]]:
        return [self._unwritten.get_nowait() for _ in range(self._unwritten.qsize())]

    async def _watch(self, check_stop: Callable[[], None]) -> None:
        with closing(ProgressBar(self._summary, self._options.progress)) as bar:
            while True:
                await asyncio.sleep(_TICK_SECONDS)
                check_stop()
                bar.update()
