"""What a job has to do: one pass over the input and the stored results, before anything is sent."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice, takewhile
from typing import Any, NamedTuple

from deploy.bulk.errors import BulkError
from deploy.bulk.options import Options
from deploy.bulk.requests import RequestBuilder
from deploy.bulk.rows import DECODER, Row, has_failed
from deploy.bulk.source import Source
from deploy.bulk.store import Store
from deploy.bulk.survey import Survey

_log = logging.getLogger(__name__)


class Work(NamedTuple):
    position: int
    row: Row
    is_done: bool
    failed_before: bool


def select_rows(source: Source, options: Options) -> slice:
    start, stop = 0, None
    if options.num_chunks is not None and options.chunk_id is not None:
        size, longer_chunks = divmod(sum(1 for _ in source.rows()), options.num_chunks)
        start, stop = (size * chunk + min(chunk, longer_chunks) for chunk in (options.chunk_id, options.chunk_id + 1))
    if options.max_samples > 0 and (stop is None or stop > start + options.max_samples):
        stop = start + options.max_samples
    return slice(start, stop)


class Plan:
    """Raises `BulkError` if the input is of no use, or is not the one that the stored results came from."""

    def __init__(
        self, source: Source, store: Store, builder: RequestBuilder, options: Options, check_stop: Callable[[], None]
    ) -> None:
        self._source = source
        self._store = store
        self._selection = select_rows(source, options)
        self.rows = self.done = 0
        survey = Survey(source.name, builder, options)
        digest = hashlib.sha256()
        with closing(survey):
            for work in self._work(self._selection.stop):
                check_stop()
                digest.update(work.row.digest().encode())
                self.rows += 1
                self.done += work.is_done
                survey.add(work.row)
        self.job: dict[str, Any] = {"rows": self.rows, "input_sha256": digest.hexdigest(), "settings": builder.settings}
        self.is_batch, self.needs_model = survey.is_batch, survey.needs_model
        self._check_stored_jobs()
        survey.report()

    def work(self) -> Iterator[Work]:
        """Ends early if the input is written to: an answer to another row would block every resume."""
        return takewhile(lambda _: not self._source.has_changed(), self._work(self._selection.start + self.rows))

    def inputs(self) -> Iterator[Row]:
        yield from islice(self._source.rows(), self._selection.start, self._selection.start + self.rows)
        self.check_unchanged()

    def check_unchanged(self) -> None:
        if self._source.has_changed():
            raise BulkError(f"{self._source.name} was written to while the job ran")

    def _work(self, stop: int | None) -> Iterator[Work]:
        rows = islice(self._source.rows(), self._selection.start, stop)
        for position, (row, text) in enumerate(zip(rows, self._store.results(), strict=False)):
            result = None if text is None else DECODER.decode(text)
            if result is None and self._store.finished:
                raise self._changed(f"{self._store.path} has no row for {row.place}")
            failed = result is not None and has_failed(result)
            # A failed row may have been repaired: it has no answer that could be paired with the wrong prompt.
            if result is not None and not failed and not row.is_source_of(result):
                raise self._changed(f"{row.place} is not the row that was answered")
            yield Work(position, row, result is not None and not failed, failed)

    def _check_stored_jobs(self) -> None:
        journal, finished = self._store.journal, self._store.finished
        stored_rows = max(journal.positions, sum(1 for _ in finished.rows()) if finished else 0)
        if stored_rows > self.rows:
            raise self._changed(f"it has {self.rows} rows, and had at least {stored_rows}")
        for job in journal.jobs:
            if job.get("rows") != self.rows:
                raise self._changed(f"it has {self.rows} rows, and had {job.get('rows')}")
            if job.get("input_sha256") != self.job["input_sha256"]:
                raise self._changed("a row that has no answer yet is different")
        if journal.jobs:
            before, now = journal.jobs[-1].get("settings", {}), self.job["settings"]
            if changed := [name for name in before | now if before and before.get(name) != now.get(name)]:
                _log.warning("warning: the rows that are kept were made with another %s", ", ".join(changed))

    def _changed(self, how: str) -> BulkError:
        return BulkError(
            f"the input has changed since {self._store.path} was begun: {how}. "
            "Use the same input, max_samples and chunks, another output, or --overwrite"
        )
