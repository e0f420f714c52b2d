"""What a job has to do: one pass over the input and the stored results, before anything is sent."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from typing import Any, NamedTuple

from deploy.bulk.errors import BulkError, RowError
from deploy.bulk.options import Options
from deploy.bulk.requests import RequestBuilder
from deploy.bulk.rows import DECODER, Row, has_failed
from deploy.bulk.source import Source
from deploy.bulk.store import Store

_WARNINGS = 5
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
        digest = hashlib.sha256()
        problems, unusable = [], 0
        for work in self._work(self._selection.stop):
            check_stop()
            digest.update(work.row.digest().encode())
            self.rows += 1
            self.done += work.is_done
            try:
                builder.build(work.row)
            except RowError as error:
                unusable += 1
                if unusable <= _WARNINGS:
                    problems.append(f"{source.name}, line {work.row.line}: {error}")
        self.job: dict[str, Any] = {"rows": self.rows, "input_sha256": digest.hexdigest(), "settings": builder.settings}
        self._check_stored_jobs()
        if problems and unusable == self.rows:
            raise BulkError(f"no row can be used: {problems[0]}")
        for problem in problems:
            _log.warning("warning: %s; this row will fail", problem)
        if unusable > _WARNINGS:
            _log.warning("warning: %d of %d rows will fail in all", unusable, self.rows)
        if not self.rows:
            _log.warning("warning: %s has no rows to run", source.name)

    def work(self) -> Iterator[Work]:
        """Ends early if the input is written to: an answer to another row would block every resume."""
        return takewhile(lambda _: not self._source.has_changed(), self._work(self._selection.start + self.rows))

    def _work(self, stop: int | None) -> Iterator[Work]:
        rows = islice(self._source.rows(), self._selection.start, stop)
        for position, (row, text) in enumerate(zip(rows, self._store.results(), strict=False)):
            result = None if text is None else DECODER.decode(text)
            if result is None and self._store.finished:
                raise self._changed(f"{self._store.path} has no row for line {row.line}")
            failed = result is not None and has_failed(result)
            # A failed row may have been repaired: it has no answer that could be paired with the wrong prompt.
            if result is not None and not failed and not row.is_source_of(result):
                raise self._changed(f"line {row.line} is not the row that was answered")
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
            if changed := [name for name in before if name in now and before[name] != now[name]]:
                _log.warning("warning: the rows that are kept were made with another %s", ", ".join(changed))

    def _changed(self, how: str) -> BulkError:
        return BulkError(
            f"the input has changed since {self._store.path} was begun: {how}. "
            "Use the same input, max_samples and chunks, another output, or --overwrite"
        )
