"""Where requests go. A target's libraries are imported only once it is chosen."""

import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from functools import partial

from deploy.bulk.errors import BulkError
from deploy.bulk.generation import Generation
from deploy.bulk.options import Options
from deploy.bulk.requests import Request

# Makes one attempt, given the request, its id and whether this is a retry. Cancelling it frees the request.
Target = Callable[[Request, str, bool], Awaitable[Generation]]
Connect = Callable[[], AbstractAsyncContextManager[Target]]


def find_api_key(options: Options, *more_variables: str) -> str | None:
    keys = [options.api_key, *map(os.environ.get, ("TIDELOOP_API_KEY", *more_variables))]
    key = next(filter(None, keys), "").strip()
    if not (key.isascii() and key.isprintable()):
        raise BulkError("the API key must be one line of ASCII text")
    return key or None


@contextmanager
def prepare_target(options: Options, rows: int, needs_model: bool) -> Iterator[Connect]:
    """Does the slow, blocking part outside the job's loop, where Ctrl-C can reach it."""
    with ExitStack() as stack:
        try:
            if options.base_url:
                from deploy.bulk.targets import openai

                connect = partial(openai.connect, options, min(rows, options.max_concurrent_requests), needs_model)
            elif options.triton_url:
                from deploy.bulk.targets import triton

                connect = partial(triton.connect, options)
            else:
                from deploy.bulk.targets import in_process

                engine = stack.enter_context(options.engine()) if callable(options.engine) else options.engine
                connect = partial(in_process.connect, engine, options)
        except ModuleNotFoundError as error:
            raise BulkError(f"this target needs the package {error.name}, which is not installed") from None
        yield connect
