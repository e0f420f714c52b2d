"""The public ports. Triton trusts its input, so a request reaches it only after it has been checked here."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any

from deploy.http_server import BACKLOG, GRACE_S, BoundedServer, bounded_config
from deploy.settings import Listener
from deploy.triton_server.front.gate import Gate
from deploy.triton_server.front.grpc_relay import grpc_server
from deploy.triton_server.front.http_relay import HttpRelay
from deploy.triton_server.front.metrics_page import metrics_app

__all__ = ["Gate", "listening"]


@contextlib.asynccontextmanager
async def listening(gate: Gate, render_metrics: Callable[[], bytes]) -> AsyncIterator[None]:
    listeners = gate.settings.listeners
    async with contextlib.AsyncExitStack() as servers:
        for protocol, app in (("HTTP", HttpRelay(gate)), ("metrics", metrics_app(gate, render_metrics))):
            if protocol in listeners:
                await servers.enter_async_context(_serving_http(app, listeners[protocol], gate))
        if "gRPC" in listeners:
            server = grpc_server(gate, listeners["gRPC"])
            await server.start()
            servers.push_async_callback(server.stop, GRACE_S)
        yield


@contextlib.asynccontextmanager
async def _serving_http(app: Any, listener: Listener, gate: Gate) -> AsyncIterator[None]:
    # A client's connection needs a second one, to Triton.
    config = bounded_config(app, gate.settings.request_timeout, lambda _, text: {"error": text}, files_per_connection=2)
    server = BoundedServer(config)
    with socket.create_server((listener.address, listener.port), backlog=BACKLOG) as bound:
        serving = asyncio.create_task(server.serve([bound]))
        try:
            yield
        finally:
            server.should_exit = True
            await serving
