"""Triton's HTTP port: checks each request, hands it to Triton whole, and passes the reply back."""

import asyncio
import io
import json
import re
from collections.abc import Mapping
from http import HTTPStatus

import aiohttp
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from yarl import URL

from deploy.settings import TRITON_KEY_HEADER
from deploy.triton_server.calls import TAG, ClientCall
from deploy.triton_server.front import bodies, checks
from deploy.triton_server.front.gate import Access, Gate, HeldBytes, Refusal
from deploy.triton_server.statistics import correct_route
from triton_models.deployable import NonBlockingModel
from triton_models.errors import ErrorCode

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
_TRACE_HEADERS = ("traceparent", "tracestate")
_CONNECTION_HEADERS = (b"connection", b"transfer-encoding")
_MAX_FORWARDED_CHARS = 512  # of a path or a header
_OWN_FAULT = re.compile(rb"shared memory|health")
_ACCEPTED_ENCODING = re.compile(r"\b(gzip|deflate)\b(?!\s*;\s*q=0(?:\.0*)?\s*(?:,|$))")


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
        if "model" in parts:
            self._gate.model(parts["model"])  # Triton's own refusal would not list the names
        headers = _forwarded_headers(request.headers)
        with self._gate.holding() as held:
            # An open route takes no body, so nobody without the key can make us hold one.
            body = b"" if access is Access.OPEN else await self._read_body(request, held)
            if access is Access.INFERENCE and request.method == "POST":
                await self._infer(request, self._gate.model(parts["model"]), action, headers, body, send)
                return
            if body and access is Access.ADMIN:
                await asyncio.to_thread(bodies.read_json, body, self._limit)
            async with await self._forward(request, headers, b"" if access is Access.INFERENCE else body) as reply:
                if action == "stats" and reply.ok:
                    corrected = correct_route(await reply.json(), self._gate.dispatcher.statistics)
                    await _json_reply(corrected)(request.scope, request.receive, send)
                else:
                    await self._pass_back(reply, send)

    async def _read_body(self, request: Request, held: HeldBytes) -> bytes:
        if int(request.headers.get("content-length", 0)) > self._limit:
            raise bodies.too_large(self._limit)
        received = bytearray()
        async for chunk in request.stream():
            if len(received) + len(chunk) > self._limit:
                raise bodies.too_large(self._limit)
            held.add(len(chunk))
            received += chunk
        if encoding := request.headers.get("content-encoding", "").lower():
            body = await asyncio.to_thread(bodies.decompress, bytes(received), encoding, self._limit)
            held.add(len(body))
            return body
        return bytes(received)

    async def _infer(
        self, request: Request, model: NonBlockingModel, action: str, headers: dict[str, str], body: bytes, send: Send
    ) -> None:
        json_length = _json_length(request, body) if action == "infer" else len(body)
        if len(body) > bodies.SMALL_BODY_BYTES:
            classified = await asyncio.to_thread(self._check, model, action, body, json_length)
        else:
            classified = self._check(model, action, body, json_length)
        with self._gate.dispatcher.calls.open(streams=action == "generate_stream") as call:
            call.classified_outputs = classified
            if action == "infer":
                headers |= {TAG: call.tag, _JSON_LENGTH: str(json_length)}
            else:  # these routes forward no header, but make a parameter of any field that is not an input
                body = body.replace(b"{", f'{{"{TAG}":"{call.tag}",'.encode(), 1)
            # Triton's reply is read to its end even then, which is soon once the request is cancelled.
            disconnect = asyncio.ensure_future(request.receive())
            disconnect.add_done_callback(lambda _: call.end())
            try:
                await self._gate.admit(model.name)
                async with await self._forward(request, headers, body) as reply:
                    await self._pass_back(reply, send, call)
            finally:
                disconnect.cancel()

    def _check(self, model: NonBlockingModel, action: str, body: bytes, json_length: int) -> set[str]:
        if action != "infer":
            checks.check_generate_json(bodies.read_json(body, self._limit))
        elif json_length or not body:  # else the body is one raw tensor, whose size gives its shape
            request = bodies.read_json(body[:json_length], self._limit)
            return checks.check_infer_json(request, len(body), model)
        return set()

    async def _forward(self, request: Request, headers: dict[str, str], body: bytes) -> aiohttp.ClientResponse:
        url, data = URL.build(path=request.scope["path"]), io.BytesIO(body)  # a file is sent in parts
        return await self._gate.triton().http.request(request.method, url, headers=headers, data=data if body else None)

    async def _pass_back(self, reply: aiohttp.ClientResponse, send: Send, call: ClientCall | None = None) -> None:
        streams = reply.content_type == "text/event-stream"
        # Read first, so that a Triton that dies halfway gives an error, and not half a reply.
        body = b"" if streams else await reply.read()
        status = reply.status
        if not reply.ok:
            self._notice_error(body)
        # Triton calls a JSON value of the wrong type its own fault.
        if status == HTTPStatus.INTERNAL_SERVER_ERROR and call and not (call.dispatched or _OWN_FAULT.search(body)):
            status = HTTPStatus.BAD_REQUEST
        # On /generate, Triton makes a 400 of every error that a model gives.
        if not reply.ok and call and call.first_error and call.first_error[0] == ErrorCode.NOT_FOUND:
            status = HTTPStatus.NOT_FOUND
        headers = [header for header in reply.raw_headers if header[0].lower() not in _CONNECTION_HEADERS]
        await send({"type": "http.response.start", "status": status, "headers": headers})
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
        if (
            (match := pattern.fullmatch(path))
            and len(path) <= _MAX_FORWARDED_CHARS
            and not {".", ".."} & set(path.split("/"))
        ):
            return access, match.groupdict("")
    raise Refusal("Not Found", HTTPStatus.NOT_FOUND)


def _forwarded_headers(sent: Mapping[str, str]) -> dict[str, str]:
    headers = {name: sent[name] for name in _TRACE_HEADERS if 0 < len(sent.get(name, "")) <= _MAX_FORWARDED_CHARS}
    # Only the name of an encoding, since Triton aborts on a weight that is out of range.
    if encoding := _ACCEPTED_ENCODING.search(sent.get("accept-encoding", "")[:_MAX_FORWARDED_CHARS]):
        headers["accept-encoding"] = encoding[1]
    return headers


def _json_length(request: Request, body: bytes) -> int:
    text = request.headers.get(_JSON_LENGTH, str(len(body))).strip()
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) > len(body):
        raise Refusal(f"{_JSON_LENGTH} must be from 0 to {len(body)}, the length of the body")
    return int(text)


def _json_reply(value: object, status: int = HTTPStatus.OK) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")
