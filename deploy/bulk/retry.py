"""When to try a request again, and when to give up on the server."""

import asyncio
import random
import uuid

from deploy.bulk.errors import BulkError, Cause, Rejection, ServerFault
from deploy.bulk.generation import Generation
from deploy.bulk.options import Options
from deploy.bulk.plan import Work
from deploy.bulk.progress import Summary
from deploy.bulk.requests import Request
from deploy.bulk.targets import Target

FIRST_BACKOFF_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 30.0
MAX_RETRY_AFTER_SECONDS = 600.0
EQUAL_REJECTIONS = 10  # of a run's first rows, which show that the fault lies in what all rows share


class Retrier:
    def __init__(self, target: Target, options: Options, summary: Summary) -> None:
        self._target = target
        self._options = options
        self._summary = summary
        self._run_id = uuid.uuid4().hex
        self._answers = 0
        self._consecutive_faults = 0
        self._new_rows = 0  # that were sent, and had not failed in an earlier run
        self._first_rejections: dict[int, str] = {}  # by their order among those
        self.fatal_error: BulkError | None = None  # stops the job, once the row that showed it is written

    async def ask(self, request: Request, work: Work) -> Generation:
        """Raises `RowError` for this row alone, or `BulkError` for the job."""
        request_id = f"{self._run_id}-{work.position}"
        attempt = 0
        answers_before = self._answers
        order = self._new_rows
        self._new_rows += not work.failed_before
        while True:
            try:
                return await self._attempt(request, request_id, is_retry=attempt > 0)
            except Rejection as rejection:
                if not work.failed_before:
                    self._count_rejection(order, str(rejection))
                raise
            except ServerFault as fault:
                is_last = attempt == self._options.max_retries or fault.retry_after > MAX_RETRY_AFTER_SECONDS
                if is_last or fault.cause is Cause.REFUSED:
                    if fault.cause is Cause.UNREACHABLE and self._answers == answers_before:
                        raise BulkError(f"the server is down: {fault}") from None
                    # Rows that failed in an earlier run do not count, or they could stop every resume.
                    if not work.failed_before:
                        self._count(fault)
                    raise
                backoff = min(FIRST_BACKOFF_SECONDS * 2**attempt, MAX_BACKOFF_SECONDS)
                wait = fault.retry_after + backoff * random.uniform(0.5, 1)
            answers_before = self._answers
            attempt += 1
            self._summary.retries += 1
            await asyncio.sleep(wait)

    async def _attempt(self, request: Request, request_id: str, is_retry: bool) -> Generation:
        try:
            async with asyncio.timeout(self._options.timeout):
                answer = await self._target(request, request_id, is_retry)
        except TimeoutError:
            raise ServerFault(f"no answer within the timeout of {self._options.timeout:g} s") from None
        for reason in answer.finish_reasons:
            if reason in ("error", "abort", "timeout"):
                raise ServerFault(f"the server gave up on the request (finish_reason {reason})")
        answer.request_id = request_id
        self._answers += 1
        self._consecutive_faults = 0
        return answer

    def _count_rejection(self, order: int, message: str) -> None:
        """Goes by the order of sending: rejections come sooner than answers, so their own order proves nothing."""
        seen, limit = self._first_rejections, self._options.max_consecutive_errors
        if self._answers or order >= max(limit, EQUAL_REJECTIONS):
            return
        seen[order] = message
        is_equal = all(seen.get(each) == message for each in range(EQUAL_REJECTIONS))
        rows = EQUAL_REJECTIONS if is_equal else len(seen)
        is_futile = is_equal or rows == max(limit, EQUAL_REJECTIONS)
        if is_futile and rows < self._summary.rows - self._summary.kept:
            self.fatal_error = BulkError(f"the first {rows} requests were all rejected, one with: {message}")

    def _count(self, fault: ServerFault) -> None:
        self._consecutive_faults += 1
        if fault.cause is Cause.REFUSED and not self._answers:
            self.fatal_error = BulkError(f"the server refuses the key, the model or the URL: {fault}")
        elif (rows := self._consecutive_faults) >= self._options.max_consecutive_errors:
            self.fatal_error = BulkError(f"the server failed {rows} consecutive rows, the last with: {fault}")
