"""Bounds the work on a request's schemas. Unions inside intersections multiply, and all of it holds the GIL."""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar

from engine.schemas.subschemas import SchemaError

MAX_SECONDS = 2  # of CPU time, so that a busy machine refuses no more than an idle one

_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


@contextlib.contextmanager
def time_limit() -> Iterator[None]:
    """Inside another such block, it shares that one's time."""
    outer = _deadline.set(_deadline.get() or time.thread_time() + MAX_SECONDS)
    try:
        yield
    except RecursionError:
        raise SchemaError("it has too long a chain of references, rules or properties") from None
    finally:
        _deadline.reset(outer)


def check_time() -> None:
    if (deadline := _deadline.get()) is not None and time.thread_time() > deadline:
        raise SchemaError(f"it takes too long to compile; the limit is {MAX_SECONDS} s")
