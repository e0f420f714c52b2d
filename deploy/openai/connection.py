"""The two bounds that uvicorn does not put on a connection: the size of a request's head, and its time."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 65536


def connection_type(seconds_per_request: float) -> type[asyncio.Protocol]:
    class Connection(HttpToolsProtocol):
        _timer: asyncio.TimerHandle | None = None
        _head_bytes: int | None = None  # None outside a request's head

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._restart_timer()

        def connection_lost(self, error: Exception | None) -> None:
            self._stop_timer()
            super().connection_lost(error)

        def data_received(self, data: bytes) -> None:
            if self._head_bytes is not None:
                self._head_bytes += len(data)
            super().data_received(data)
            if (self._head_bytes or 0) > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are too large; the limit is {MAX_HEAD_BYTES} bytes.")

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._head_bytes = 0
            self._restart_timer()

        def on_headers_complete(self) -> None:
            self._head_bytes = None
            super().on_headers_complete()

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
