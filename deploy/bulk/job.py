"""A job from start to end, and the Python API."""

import asyncio
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any

import uvloop

from deploy.bulk.errors import BulkError, RowError
from deploy.bulk.options import Options
from deploy.bulk.pipeline import Pipeline
from deploy.bulk.plan import Plan, select_rows
from deploy.bulk.progress import FailedRowsError, Summary
from deploy.bulk.requests import RequestBuilder
from deploy.bulk.source import Source, open_source
from deploy.bulk.store import Store, open_store
from deploy.bulk.targets import Connect, prepare_target


def run(**options: Any) -> Summary:
    """Runs a job to its end. The keywords are the fields of `Options`.

    Raises `ValueError` for a bad option, `FailedRowsError` once the output is written if it has failed rows,
    and `BulkError` if the job cannot start or go on.
    """
    job = Job(Options(**options))
    if not _is_in_a_loop():
        return job.run()
    with ThreadPoolExecutor(1, "bulk") as thread:  # the job needs a loop of its own
        try:
            return thread.submit(job.run).result()
        finally:
            job.stop()


async def run_async(**options: Any) -> Summary:
    """`run` on another thread, so the caller's loop stays free. Cancelling leaves the job ready to resume."""
    job = Job(Options(**options))
    thread = ThreadPoolExecutor(1, "bulk")
    outcome = asyncio.wrap_future(thread.submit(job.run))
    thread.shutdown(wait=False)
    try:
        return await asyncio.shield(outcome)
    except asyncio.CancelledError:
        job.stop()
        with suppress(BulkError):
            await outcome  # until then, the output is locked
        raise


class Job:
    def __init__(self, options: Options, show: Callable[[str], None] = print) -> None:
        self.summary = Summary(options.output_path)
        self.has_begun = False  # to send requests
        self._options = options
        self._show = show  # a dry run's request
        self._builder = RequestBuilder(options)
        self._stopped = threading.Event()

    def stop(self) -> None:
        self._stopped.set()

    def run(self) -> Summary:
        started = time.monotonic()
        try:
            with open_source(self._options.input_file, self._builder.layout) as source:
                if self._options.dry_run:
                    self._show_first_request(source)
                else:
                    with open_store(self._options) as store:
                        self._fill(source, store)
        except OSError as error:
            where = f" ({error.filename})" if error.filename else ""
            message = f"cannot write {self._options.output_path}: {error.strerror or error}{where}"
            raise BulkError(self.with_resume_hint(message)) from error
        except BulkError as error:
            raise BulkError(self.with_resume_hint(str(error))) from None
        finally:
            self.summary.seconds = time.monotonic() - started
        if self.summary.failed:
            raise FailedRowsError(self.summary)
        return self.summary

    def with_resume_hint(self, message: str) -> str:
        hint = "Finished rows are kept: run again with --skip_filled to resume"
        return f"{message.rstrip('.')}. {hint}" if self.has_begun else message

    def _fill(self, source: Source, store: Store) -> None:
        plan = Plan(source, store, self._builder, self._options, self._check_stop)
        self.summary.rows, self.summary.kept = plan.rows, plan.done
        if plan.done < plan.rows:
            new_loop = uvloop.new_event_loop if self._options.uvloop else asyncio.SelectorEventLoop
            with (
                prepare_target(self._options, plan.rows - plan.done, plan.needs_model) as connect,
                asyncio.Runner(loop_factory=new_loop) as runner,
            ):
                runner.run(self._generate(connect, plan, store))
        plan.check_unchanged()
        if store.journal.size or not store.finished:
            store.publish(plan.rows, plan.inputs, plan.is_batch)

    async def _generate(self, connect: Connect, plan: Plan, store: Store) -> None:
        async with connect() as target:
            if self._options.overwrite:  # not sooner: a model that fails to load must not cost the old results
                store.path.unlink(missing_ok=True)
            store.journal.begin(plan.job)
            self.has_begun = True
            pipeline = Pipeline(self._options, self._builder, target, store.journal, self.summary)
            await pipeline.run(plan.work(), self._check_stop)

    def _check_stop(self) -> None:
        if self._stopped.is_set():
            raise BulkError("the job was cancelled")

    def _show_first_request(self, source: Source) -> None:
        selection = select_rows(source, self._options)
        row = next(islice(source.rows(), selection.start, selection.stop), None)
        if row is None:
            raise BulkError(f"{source.name} has no rows to run")
        try:
            request = self._builder.build(row)
        except RowError as error:
            raise BulkError(f"{source.name}, {row.place}: {error}") from None
        body = request.body | ({"lora_name": request.adapter} if request.adapter else {})
        try:
            self._show(json.dumps(body, indent=2, ensure_ascii=False, default=str))
        except UnicodeEncodeError:  # a narrow locale
            self._show(json.dumps(body, indent=2, default=str))


def _is_in_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
