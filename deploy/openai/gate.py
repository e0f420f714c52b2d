"""What every request passes through: its id, the key, a bounded body, the watch for a disconnect, and errors."""

import asyncio
import hmac
import logging
import re
import secrets
import time
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deploy.openai.errors import ApiError, from_engine
from deploy.openai.reply import event
from deploy.served_models import ModelNotLoadedError, UnknownModelError
from engine import EngineError

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 8 * 2**20
MAX_HELD_BODY_BYTES = 2**30
KEYLESS_PATHS = frozenset({"/health", "/v1/health", "/v1/triton_health", "/metrics"})
# An id goes into a header and a log line, so any other is replaced.
_SAFE_ID = re.compile(rb"[!-~]{1,200}")


@dataclass(eq=False)
class Exchange:
    """One request and its reply, on the server's loop."""

    id: str
    interruption: asyncio.Timeout = field(default_factory=lambda: asyncio.timeout(None))
    body_bytes: int = 0
    replying: bool = False
    disconnected: bool = False

    def interrupt(self) -> None:
        """Cancels the request's task, which aborts its work in the engine."""
        if not self.interruption.expired():
            self.interruption.reschedule(0)


class Gate:
    """Plain ASGI middleware, so that a streamed chunk costs it one call."""

    def __init__(self, app: ASGIApp, api_key: str | None, exchanges: set[Exchange]) -> None:
        self._app = app
        self._key = None if api_key is None else api_key.encode()
        self._exchanges = exchanges
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        given_id = headers.get(b"x-request-id", b"")
        exchange = Exchange(given_id.decode() if _SAFE_ID.fullmatch(given_id) else f"req_{secrets.token_hex(12)}")
        scope["state"]["arrival"] = arrival = time.monotonic()
        scope["path"] = path = scope["path"].removesuffix("/") or "/"  # NeMo's routes end in a slash

        async def send_with_id(message: Message) -> None:
            if not exchange.replying:
                message["headers"] = [*message["headers"], (b"x-request-id", exchange.id.encode())]
            await send(message)
            exchange.replying = True

        error = await self._try_serving(exchange, scope, headers, receive, send_with_id)
        if error is not None or path not in KEYLESS_PATHS:
            outcome = "ok" if error is None else "disconnected" if exchange.disconnected else error.summary
            logger.info("%r %a: %s after %.3f s", exchange.id, path[:100], outcome, time.monotonic() - arrival)
        if error is None:
            return
        if exchange.replying:  # only a stream can fail this late
            await send({"type": "http.response.body", "body": scope["state"].get("error_event", event)(error.body)})
        else:
            await error.response()(scope, receive, send_with_id)

    async def _try_serving(
        self, exchange: Exchange, scope: Scope, headers: dict[bytes, bytes], receive: Receive, send: Send
    ) -> ApiError | None:
        try:
            async with exchange.interruption:
                self._exchanges.add(exchange)
                self._check_key(scope["path"], headers.get(b"authorization", b""))
                body = await self._read_body(exchange, int(headers.get(b"content-length", 0)), receive)
                await self._serve(exchange, scope, body, receive, send)
        except Exception as cause:
            return _as_api_error(exchange, cause)
        finally:
            self._exchanges.discard(exchange)
            self._held_bytes -= exchange.body_bytes
        return None

    def _check_key(self, path: str, authorization: bytes) -> None:
        if self._key is None or path in KEYLESS_PATHS:
            return
        scheme, _, key = authorization.partition(b" ")
        if not (hmac.compare_digest(key.strip(), self._key) and scheme.lower() == b"bearer"):
            message = "the API key is wrong; send it as Authorization: Bearer KEY"
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    async def _read_body(self, exchange: Exchange, declared_bytes: int, receive: Receive) -> bytes:
        parts = []
        while max(declared_bytes, exchange.body_bytes) <= MAX_BODY_BYTES:
            message = await receive()
            if message["type"] == "http.disconnect":
                exchange.disconnected = True
                raise ApiError(400, "the body is incomplete")
            parts.append(message["body"])
            exchange.body_bytes += len(parts[-1])
            self._held_bytes += len(parts[-1])
            if parts[-1] and self._held_bytes > MAX_HELD_BODY_BYTES:
                raise ApiError(429, f"the open requests hold over {MAX_HELD_BODY_BYTES} bytes; try again later")
            if not message["more_body"] and exchange.body_bytes <= MAX_BODY_BYTES:
                return b"".join(parts)
        raise ApiError(413, f"the body is too large; the limit is {MAX_BODY_BYTES} bytes", code="request_too_large")

    async def _serve(self, exchange: Exchange, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        async def replay_body() -> Message:
            return {"type": "http.request", "body": body}

        async def interrupt_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            exchange.disconnected = True
            exchange.interrupt()

        watcher = asyncio.create_task(interrupt_on_disconnect())
        try:
            await self._app(scope, replay_body, send)
        finally:
            watcher.cancel()


def _as_api_error(exchange: Exchange, cause: Exception) -> ApiError:
    if exchange.interruption.expired():
        return ApiError(503, "the server is shutting down")
    if isinstance(cause, ApiError):
        return cause.with_traceback(None)
    if isinstance(cause, UnknownModelError):
        return ApiError(404, str(cause), "model", "model_not_found")
    if isinstance(cause, ModelNotLoadedError):
        return ApiError(503, str(cause))
    if isinstance(cause, EngineError):
        return from_engine(cause, {})
    logger.error("%r met a fault in the server", exchange.id, exc_info=cause)
    return ApiError(500, f"the server failed; its log has the cause under {exchange.id}")
