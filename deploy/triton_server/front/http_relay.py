"""Triton's HTTP port: checks each request, hands it to Triton whole, and passes the reply back."""

import asyncio
import io
import json
import re
from http import HTTPStatus

import aiohttp
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from yarl import URL

from deploy.settings import TRITON_KEY_HEADER
from deploy.triton_server.calls import TAG, ClientCall
from deploy.triton_server.front import checks
from deploy.triton_server.front.gate import Access, Gate, HeldBytes, Refusal
from deploy.triton_server.statistics import correct_route

_MODEL = r"/v2/models/(?P<model>[^/]+)(?:/versions/(?P<version>[0-9]+))?"
# Every route of Triton's. Nothing else is forwarded.
_ROUTES = [
    (re.compile(pattern), access)
    for pattern, access in (
        (rf"{_MODEL}/(?P<action>infer|generate|generate_stream)", Access.INFERENCE),
        (r"/v2/health/(?P<action>live|ready)", Access.OPEN),
        (r"/v2/models/(?P<action>stats)", Access.OPEN),
        (rf"{_MODEL}(?:/(?P<action>ready|config|stats))?|/v2", Access.OPEN),
        (r"/v2(?:/models/[^/]+)?/trace/setting|/v2/logging|/v2/repository(?:/[^/]+)?/index", Access.ADMIN),
        (r"/v2/(?:system|cuda)sharedmemory(?:/region/[^/]+)?/(?:status|register|unregister)", Access.ADMIN),
        (r"/v2/repository(?:/[^/]+)?/models/[^/]+/(?:load|unload)", Access.MODEL_CONTROL),
    )
]
_JSON_LENGTH = "inference-header-content-length"
_FORWARDED_HEADERS = ("accept-encoding", "content-type", "traceparent", "tracestate")
_CONNECTION_HEADERS = (b"connection", b"transfer-encoding")
# A larger body is checked on a thread, since this loop serves every other request.
_SMALL_BODY_BYTES = 2**16


class HttpRelay:
    """An ASGI application."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._limit = gate.settings.max_request_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._serve(Request(scope, receive), send)
        except Refusal as refusal:
            await _json_reply({"error": str(refusal)}, refusal.status)(scope, receive, send)
        except aiohttp.ClientError:
            lost = self._gate.triton_lost()
            await _json_reply({"error": str(lost)}, lost.status)(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _serve(self, request: Request, send: Send) -> None:
        access, parts = _route(request.scope["path"])
        action = parts.get("action", "")
        key_refusal = f"This API is restricted, expecting header '{TRITON_KEY_HEADER}'"
        self._gate.check_access(access, request.headers.get(TRITON_KEY_HEADER, ""), key_refusal)
        if request.method not in ("GET", "POST"):
            raise Refusal("Method Not Allowed", HTTPStatus.METHOD_NOT_ALLOWED)
        if action == "ready" and (reason := self._gate.unready_reason(parts.get("model"), parts.get("version", ""))):
            raise Refusal(reason)  # Triton's status for "not ready" is 400
        if action in ("live", "ready"):
            await Response()(request.scope, request.receive, send)
            return
        headers = {name: request.headers[name] for name in _FORWARDED_HEADERS if name in request.headers}
        with self._gate.holding() as held:
            # An open route takes no body, so nobody without the key can make us hold one.
            body = b"" if access is Access.OPEN else await self._read_body(request, held)
            if access is Access.INFERENCE and request.method == "POST":
                await self._infer(request, parts["model"], action, headers, body, send)
                return
            if body and access is Access.ADMIN:
                await asyncio.to_thread(checks.read_json, body, self._limit)
            async with await self._forward(request, headers, b"" if access is Access.INFERENCE else body) as reply:
                if action == "stats" and reply.ok:
                    corrected = correct_route(await reply.json(), self._gate.dispatcher.statistics)
                    await _json_reply(corrected)(request.scope, request.receive, send)
                else:
                    await self._pass_back(reply, send)

    async def _read_body(self, request: Request, held: HeldBytes) -> bytes:
        if int(request.headers.get("content-length", 0)) > self._limit:
            raise checks.too_large(self._limit)
        received = bytearray()
        async for chunk in request.stream():
            if len(received) + len(chunk) > self._limit:
                raise checks.too_large(self._limit)
            held.add(len(chunk))
            received += chunk
        if encoding := request.headers.get("content-encoding", "").lower():
            body = await asyncio.to_thread(checks.decompress, bytes(received), encoding, self._limit)
            held.add(len(body))
            return body
        return bytes(received)

    async def _infer(
        self, request: Request, model: str, action: str, headers: dict[str, str], body: bytes, send: Send
    ) -> None:
        json_length = _json_length(request, body) if action == "infer" else len(body)
        if len(body) > _SMALL_BODY_BYTES:
            await asyncio.to_thread(self._check, model, action, body, json_length)
        else:
            self._check(model, action, body, json_length)
        with self._gate.dispatcher.calls.open(streams=action == "generate_stream") as call:
            if action == "infer":
                headers |= {TAG: call.tag, _JSON_LENGTH: str(json_length)}
            else:  # these routes forward no header, but make a parameter of any field that is not an input
                body = body.replace(b"{", f'{{"{TAG}":"{call.tag}",'.encode(), 1)
            # Triton's reply is read to its end even then, which is soon once the request is cancelled.
            disconnect = asyncio.ensure_future(request.receive())
            disconnect.add_done_callback(lambda _: call.end())
            try:
                await self._gate.admit(model)
                async with await self._forward(request, headers, body) as reply:
                    await self._pass_back(reply, send, call)
            finally:
                disconnect.cancel()

    def _check(self, model: str, action: str, body: bytes, json_length: int) -> None:
        if action != "infer":
            checks.check_generate_json(checks.read_json(body, self._limit))
        elif json_length or not body:  # else the body is one raw tensor, whose size gives its shape
            request = checks.read_json(body[:json_length], self._limit)
            checks.check_infer_json(request, len(body), self._gate.is_batched(model))

    async def _forward(self, request: Request, headers: dict[str, str], body: bytes) -> aiohttp.ClientResponse:
        url, data = URL.build(path=request.scope["path"]), io.BytesIO(body)  # a file is sent in parts
        return await self._gate.triton().http.request(request.method, url, headers=headers, data=data if body else None)

    async def _pass_back(self, reply: aiohttp.ClientResponse, send: Send, call: ClientCall | None = None) -> None:
        streams = reply.content_type == "text/event-stream"
        # Read first, so that a Triton that dies halfway gives an error, and not half a reply.
        body = b"" if streams else await reply.read()
        if not reply.ok:
            self._notice_error(body)
        headers = [header for header in reply.raw_headers if header[0].lower() not in _CONNECTION_HEADERS]
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        if streams and call is not None:
            try:
                async for chunk in reply.content.iter_any():
                    self._notice_error(chunk)
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                    call.count_delivered(chunk.count(b"\n") / 2)  # each event ends in two
            except aiohttp.ClientError:
                body = f"data: {json.dumps({'error': str(self._gate.triton_lost())})}\n\n".encode()
        await send({"type": "http.response.body", "body": body})

    def _notice_error(self, text: bytes) -> None:
        # Inside a JSON string the quotes would be escaped, so no client's text can pass for an error.
        self._gate.supervisor.notice_error(text.partition(b'{"error":"')[2].decode(errors="replace"))


def _route(path: str) -> tuple[Access, dict[str, str]]:
    """The access that a path needs, and its named parts."""
    for pattern, access in _ROUTES:
        if (match := pattern.fullmatch(path)) and not {".", ".."} & set(path.split("/")):
            return access, match.groupdict("")
    raise Refusal("Not Found", HTTPStatus.NOT_FOUND)


def _json_length(request: Request, body: bytes) -> int:
    text = request.headers.get(_JSON_LENGTH, str(len(body))).strip()
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) > len(body):
        raise Refusal(f"{_JSON_LENGTH} must be from 0 to {len(body)}, the length of the body")
    return int(text)


def _json_reply(value: object, status: int = HTTPStatus.OK) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")
