"""Reads a route's JSON body. Unlike Python's parser, this refuses NaN, half a surrogate pair and deep nesting."""

import re
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.exceptions import HTTPException

MAX_DEPTH = 200  # the parser's own
# Millions of them would keep the garbage collector, and so the engine, busy for seconds.
MAX_CONTAINERS = 2**18
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class StrictJsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_strictly(request: Request) -> Response:
            return await handle(_StrictJsonRequest(request.scope, request.receive))

        return handle_strictly


class _StrictJsonRequest(Request):
    async def json(self) -> Any:
        """FastAPI passes on the message of an `HTTPException`, and of nothing else."""
        try:
            return read_json(await self.body())
        except ValueError as error:
            raise HTTPException(400, f"the body {error}") from None


def read_json(text: bytes) -> Any:
    if _brackets(text) > MAX_CONTAINERS and (count := _brackets(_STRING.sub(b"", text))) > MAX_CONTAINERS:
        raise ValueError(f"has {count} lists and objects; the limit is {MAX_CONTAINERS}")
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        problem = str(error).replace("recursion limit exceeded", f"it nests deeper than {MAX_DEPTH} levels")
        raise ValueError(f"cannot be read as JSON: {problem}") from None


def _brackets(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")
