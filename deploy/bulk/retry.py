"""When to try a request again, and when to give up on the server."""

import asyncio
import random
import uuid

from deploy.bulk.errors import BulkError, Cause, ServerFault
from deploy.bulk.generation import Generation
from deploy.bulk.options import Options
from deploy.bulk.plan import Work
from deploy.bulk.progress import Summary
from deploy.bulk.requests import Body
from deploy.bulk.targets import Target

FIRST_BACKOFF_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 30.0
MAX_RETRY_AFTER_SECONDS = 600.0


class Retrier:
    def __init__(self, target: Target, options: Options, summary: Summary) -> None:
        self._target = target
        self._options = options
        self._summary = summary
        self._run_id = uuid.uuid4().hex
        self._answers = 0
        self._consecutive_faults = 0
        self.fatal_error: BulkError | None = None  # stops the job, once the row that showed it is written

    async def ask(self, body: Body, work: Work) -> Generation:
        """Raises `RowError` for this row alone, or `BulkError` for the job."""
        request_id = f"{self._run_id}-{work.position}"
        attempt = 0
        answers_before = self._answers
        while True:
            try:
                return await self._attempt(body, request_id, is_retry=attempt > 0)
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

    async def _attempt(self, body: Body, request_id: str, is_retry: bool) -> Generation:
        try:
            async with asyncio.timeout(self._options.timeout):
                answer = await self._target(body, request_id, is_retry)
        except TimeoutError:
            raise ServerFault(f"no answer within the timeout of {self._options.timeout:g} s") from None
        if answer.finish_reason in ("error", "abort", "timeout"):
            raise ServerFault(f"the server gave up on the request (finish_reason {answer.finish_reason})")
        self._answers += 1
        self._consecutive_faults = 0
        return answer

    def _count(self, fault: ServerFault) -> None:
        self._consecutive_faults += 1
        if fault.cause is Cause.REFUSED and not self._answers:
            self.fatal_error = BulkError(f"the server refuses the key, the model or the URL: {fault}")
        elif (rows := self._consecutive_faults) >= self._options.max_consecutive_errors:
            self.fatal_error = BulkError(f"the server failed {rows} consecutive rows, the last with: {fault}")
