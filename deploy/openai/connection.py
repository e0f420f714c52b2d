"""What uvicorn's HTTP protocol lacks: bounds on a request's head and its time, and an ordinary reply to an upgrade."""

import asyncio
import re
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from deploy.openai.errors import ApiError

MAX_HEAD_BYTES = 65536
_UPGRADE_HEADER = re.compile(rb"\r\nupgrade:[^\r]*(?=\r)", re.IGNORECASE)


def connection_type(seconds_per_request: float) -> type[asyncio.Protocol]:
    class Connection(HttpToolsProtocol):
        _timer: asyncio.TimerHandle | None = None
        _room = MAX_HEAD_BYTES  # until the head ends, or more of the body comes
        _in_body = False

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._restart_timer()

        def connection_lost(self, error: Exception | None) -> None:
            self._stop_timer()
            super().connection_lost(error)

        def data_received(self, data: bytes) -> None:
            while data and not self.transport.is_closing():
                if not self._room:
                    self.send_400_response(f"the headers are too large; the limit is {MAX_HEAD_BYTES} bytes")
                    return
                piece, data = data[: self._room], data[self._room :]
                self._room -= len(piece)
                super().data_received(piece if self._in_body else _without_upgrade(piece))

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._restart_timer()

        def on_headers_complete(self) -> None:
            self._room, self._in_body = MAX_HEAD_BYTES, True
            super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._room = MAX_HEAD_BYTES
            super().on_body(body)

        def on_message_complete(self) -> None:
            self._room, self._in_body = MAX_HEAD_BYTES, False
            super().on_message_complete()

        def send_400_response(self, message: str) -> None:
            reply = ApiError(400, message).response()
            headers = b"".join(b"%b: %b\r\n" % header for header in reply.raw_headers)
            self.transport.write(b"HTTP/1.1 400 Bad Request\r\n%bconnection: close\r\n\r\n" % headers + reply.body)
            self.transport.close()

        def _restart_timer(self) -> None:
            self._stop_timer()
            self._timer = self.loop.call_later(seconds_per_request, self._drop_unless_idle)

        def _drop_unless_idle(self) -> None:
            if self.timeout_keep_alive_task is None or self.transport.get_write_buffer_size():
                self.transport.abort()  # closing would wait for a stalled reader to take what is buffered
            else:
                self._restart_timer()

        def _stop_timer(self) -> None:
            if self._timer is not None:
                self._timer.cancel()

    return Connection


def _without_upgrade(data: bytes) -> bytes:
    """Java's client and `curl --http2` offer HTTP/2 in this header, and httptools would then drop the body."""
    head, blank_line, body = data.partition(b"\r\n\r\n")
    return _UPGRADE_HEADER.sub(b"", head + blank_line) + body
