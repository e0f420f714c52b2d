"""A job's results: those of the side file, laid over those of a finished output."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import IO

from deploy.bulk.errors import BulkError
from deploy.bulk.formats import delimited, openai_batch
from deploy.bulk.formats.layout import Layout
from deploy.bulk.journal import Journal, open_journal
from deploy.bulk.options import Options
from deploy.bulk.rows import DIGEST_KEY, Row, to_bytes
from deploy.bulk.source import Source, open_source


class Store:
    def __init__(self, path: Path, journal: Journal, finished: Source | None, options: Options) -> None:
        self.path = path
        self.journal = journal
        self.finished = finished
        self._options = options

    def results(self) -> Iterator[str | None]:
        """Each position's latest row, or None, without end."""
        finished: Iterator[Row] = self.finished.rows() if self.finished else iter(())
        for position in count():
            earlier = next(finished, None)
            stored = openai_batch.stored_result(earlier) if earlier and not earlier.problem else None
            yield self.journal.get(position) or stored

    def publish(self, rows: int, inputs: Callable[[], Iterator[Row]], is_batch: bool) -> None:
        """Writes the output in order, puts it in place atomically, and removes the side file."""
        self.journal.update_index()
        draft = self.journal.path.with_name(self.journal.path.name + ".tmp")
        try:
            with open(draft, "wb") as file:
                if self.path.exists():
                    shutil.copymode(self.path, draft)
                self._write(file, partial(self._texts, rows), inputs, is_batch)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
        # After a power cut, the side file must not be gone unless the output is there.
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        self.journal.path.unlink(missing_ok=True)

    def _texts(self, rows: int) -> Iterator[str]:
        for position, text in enumerate(islice(self.results(), rows)):
            if text is None:
                raise BulkError(f"{self.journal.path} has no row at position {position}")
            yield text

    def _write(
        self, file: IO[bytes], texts: Callable[[], Iterator[str]], inputs: Callable[[], Iterator[Row]], is_batch: bool
    ) -> None:
        def results() -> Iterator[tuple[Row, str]]:
            return zip(inputs(), texts(), strict=True)

        match self._options.written_format:
            case "csv" | "tsv" as kind:
                delimited.write(file, results, "," if kind == "csv" else "\t")
            case "parquet":
                from deploy.bulk.formats import parquet  # slow to import

                parquet.write(file, results)
            case "json":
                file.write(b"[")
                file.writelines(to_bytes(f"{',' * bool(index)}\n{text}") for index, text in enumerate(texts()))
                file.write(b"\n]\n")
            case _ if is_batch:
                openai_batch.write(file, results, self._options.generation_key)
            case _:
                file.writelines(to_bytes(text + "\n") for text in texts())


@contextmanager
def open_store(options: Options) -> Iterator[Store]:
    """Locks the output. It changes no results, and sees earlier ones only with `skip_filled`."""
    if options.output_path.exists() and not options.output_path.is_file():
        raise BulkError(f"the output {options.output_path} is not a plain file")
    path = options.output_path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        journal = stack.enter_context(open_journal(path))
        earlier = [file for file in (path, journal.path) if file.exists() and file.stat().st_size]
        if os.path.exists(options.input_file) and any(file.samefile(options.input_file) for file in earlier):
            raise BulkError(f"the output would replace the input, {options.input_file}")
        if earlier and not (options.skip_filled or options.overwrite):
            raise BulkError(f"{earlier[0]} exists: resume with --skip_filled, or start again with --overwrite")
        if options.skip_filled:
            journal.update_index()
        layout = Layout("jsonl" if options.written_format == "json" else options.written_format, columns=(DIGEST_KEY,))
        finished = stack.enter_context(open_source(path, layout)) if options.skip_filled and path in earlier else None
        yield Store(path, journal, finished, options)
