"""For the person waiting: a progress bar, and a summary at the end."""

import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from deploy.bulk.errors import BulkError

_LOG_INTERVAL_SECONDS = 30.0


@dataclass
class Summary:
    output_file: Path
    rows: int = 0
    kept: int = 0  # from earlier runs; the other counts are of this run
    answered: int = 0
    failed: int = 0
    cut_short: int = 0  # by the limit on tokens
    retries: int = 0
    generated_tokens: int = 0
    seconds: float = 0.0
    first_error: str | None = None

    def __str__(self) -> str:
        seconds = max(self.seconds, 1e-9)
        cut_short = f" ({self.cut_short:,} reached the token limit)" if self.cut_short else ""
        return (
            f"{self.output_file}: {self.rows:,} rows: {self.answered:,} answered{cut_short}, {self.failed:,} failed, "
            f"{self.kept:,} kept from before. {self.seconds:,.1f} s, {self.answered / seconds:,.1f} rows/s, "
            f"{self.generated_tokens / seconds:,.0f} tokens/s, {self.retries:,} retries."
        )


class FailedRowsError(BulkError):
    """The output is complete, and some of its rows hold an error in place of an answer."""

    def __init__(self, summary: Summary) -> None:
        super().__init__(
            f"{summary.failed:,} of {summary.rows:,} rows failed, and --skip_filled retries them. "
            f"The first: {summary.first_error}"
        )
        self.summary = summary


class ProgressBar:
    def __init__(self, summary: Summary, visible: bool) -> None:
        self._summary = summary
        self._started = time.monotonic()
        self._shows_next_error = visible
        self._bar = tqdm(
            total=summary.rows,
            initial=summary.kept,
            disable=not visible,
            unit=" rows",
            bar_format="{l_bar}{bar}| {n:,}/{total:,} [{remaining} left, {rate_noinv_fmt}{postfix}]",
            mininterval=0.2 if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS,
            miniters=0,
            smoothing=0,
            dynamic_ncols=True,
        )

    def update(self) -> None:
        summary = self._summary
        if self._shows_next_error and summary.first_error:  # hours before the summary would
            self._bar.write(f"warning: a row failed: {summary.first_error}", file=sys.stderr)
            self._shows_next_error = False
        rate = summary.generated_tokens / max(time.monotonic() - self._started, 1e-9)
        self._bar.set_postfix_str(f"{rate:,.0f} tokens/s, {summary.failed:,} errors", refresh=False)
        self._bar.update(summary.kept + summary.answered + summary.failed - self._bar.n)

    def close(self) -> None:
        self.update()
        self._bar.close()
