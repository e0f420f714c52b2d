"""Keeps a client that provokes warnings from flooding the log."""

import logging
import time

MAX_WARNINGS = 50
PERIOD_S = 10


class RateLimit(logging.Filter):
    """Passes `MAX_WARNINGS` warnings and errors in each period. The next one to pass says how many did not."""

    def __init__(self) -> None:
        super().__init__()
        self._period_end = 0.0
        self._count = 0

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        if (now := time.monotonic()) >= self._period_end:
            if self._count > MAX_WARNINGS:
                record.msg = f"{record.msg} ({self._count - MAX_WARNINGS} earlier warnings were left out)"
            self._period_end, self._count = now + PERIOD_S, 0
        self._count += 1
        return self._count <= MAX_WARNINGS


def rate_limited(name: str) -> logging.Logger:
    logger = logging.getLogger(name)
    logger.addFilter(RateLimit())
    return logger
