"""The metrics port: Triton's metrics and ours on one page."""

import asyncio
import contextlib
from collections.abc import Callable

import aiohttp
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router

from deploy.triton_server.front.gate import Gate, Refusal
from deploy.triton_server.statistics import correct_metrics

_TIMEOUT_S = 5


def metrics_app(gate: Gate, render_ours: Callable[[], bytes]) -> Router:
    async def page(_request: Request) -> Response:
        tritons = ""
        # While Triton is down, our own figures still hold.
        with contextlib.suppress(Refusal, aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(_TIMEOUT_S), gate.triton().metrics.get("/metrics") as reply:
                tritons = await reply.text()
        corrected = correct_metrics(tritons, gate.dispatcher.statistics, gate.settings.triton_model_version)
        return Response(corrected.encode() + render_ours(), media_type="text/plain; version=0.0.4")

    return Router([Route("/metrics", page), Route("/metrics/", page)])
