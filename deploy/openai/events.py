"""A streamed reply, as server-sent events."""

from fastapi import Response
from starlette.types import Receive, Scope, Send

from deploy.openai.run import Run

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class EventStream(Response):
    """Its headers wait for the first chunk, so that a request that cannot run is told so by its status."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False
        scope["state"]["error_event"] = self._run.error_event  # for the gate, which sends every error

        async def deliver(events: bytes) -> None:
            nonlocal started
            if not started:
                started = True
                await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            await send({"type": "http.response.body", "body": events, "more_body": True})

        await self._run.stream(deliver)
        await send({"type": "http.response.body", "body": b""})
