"""uvicorn with the bounds that it lacks: on connections, on a request's head, and on a request's time."""

import asyncio
import json
import re
import resource
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from deploy.log_limit import rate_limited

logger = rate_limited(__name__)
rate_limited("uvicorn.error")

OPEN_FILES = 131_072
BACKLOG = 8192
MAX_HEAD_BYTES = 65536
MAX_PIPELINED = 128
# Longer than clients keep an idle connection, so that none sends a request into one that is closing.
KEEP_ALIVE_S = 120
# How long a reply has to reach its client, after the request's deadline or the server's stop.
GRACE_S = 2.0
# Shares of the limit on open files. All HTTP ports draw on the first, and each has the second whatever the others take.
_COMMON_SHARE = 0.65
_OWN_SHARE = 0.01
_UPGRADE_HEADER = re.compile(rb"\r\nupgrade:[^\r]*(?=\r)", re.IGNORECASE)

_files_in_use: set[tuple[object, int]] = set()


def raise_open_file_limit() -> int:
    """Each connection is a file, and the usual soft limit is 1,024. Returns the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return max(soft, wanted)


def bounded_config(
    app: Any, request_timeout: float, error_body: Callable[[int, str], object], files_per_connection: int = 1
) -> uvicorn.Config:
    """`error_body` turns a status and a message into the JSON that this server's clients expect."""
    open_files = raise_open_file_limit()

    class Connection(HttpToolsProtocol):
        _timer: asyncio.TimerHandle | None = None
        _room = MAX_HEAD_BYTES  # until the head ends, or more of the body comes
        _in_body = False

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._earlier_cycles: list[Any] = []  # unanswered requests that another has been sent behind
            if len(_files_in_use) >= _COMMON_SHARE * open_files and len(self.connections) > _OWN_SHARE * open_files:
                message = f"too many connections for the server's limit of {open_files} open files (ulimit -n)"
                logger.warning("Refused a connection: %s", message)
                self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, message)
                return
            _files_in_use.update((self, index) for index in range(files_per_connection))
            self._restart_timer()

        def connection_lost(self, error: Exception | None) -> None:
            _files_in_use.difference_update((self, index) for index in range(files_per_connection))
            self._stop_timer()
            for cycle in self._earlier_cycles:  # uvicorn tells only the last
                cycle.disconnected = True
                cycle.message_event.set()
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
            cycles = (*self._earlier_cycles, self.cycle)
            self._earlier_cycles = [cycle for cycle in cycles if cycle and not cycle.response_complete]
            if len(self._earlier_cycles) >= MAX_PIPELINED:
                self.transport.abort()
                raise ConnectionAbortedError  # which ends the parsing of what has arrived
            super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._room = MAX_HEAD_BYTES
            super().on_body(body)

        def on_message_complete(self) -> None:
            self._room, self._in_body = MAX_HEAD_BYTES, False
            super().on_message_complete()

        def send_400_response(self, message: str) -> None:
            self._refuse(HTTPStatus.BAD_REQUEST, message)

        def _refuse(self, status: HTTPStatus, message: str) -> None:
            if self.transport.is_closing():
                return
            body = json.dumps(error_body(status, message))
            head = f"HTTP/1.1 {status} {status.phrase}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
            self.transport.write(f"{head}\r\nconnection: close\r\n\r\n{body}".encode())
            self.transport.close()

        def _restart_timer(self) -> None:
            self._stop_timer()
            self._timer = self.loop.call_later(request_timeout + GRACE_S, self._drop_unless_idle)

        def _drop_unless_idle(self) -> None:
            if self.timeout_keep_alive_task is None or self.transport.get_write_buffer_size():
                self.transport.abort()  # closing would wait for a stalled reader to take what is buffered
            else:
                self._restart_timer()

        def _stop_timer(self) -> None:
            if self._timer is not None:
                self._timer.cancel()

    return uvicorn.Config(
        app,
        loop="uvloop",
        http=Connection,
        ws="none",
        lifespan="off",
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=int(2 * GRACE_S),
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_config=None,
        log_level="warning",
    )


class BoundedServer(uvicorn.Server):
    """It stops within `GRACE_S`, whether or not its clients read their replies."""

    async def shutdown(self, sockets: Any = None) -> None:
        asyncio.get_running_loop().call_later(GRACE_S, self._drop_connections)
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _without_upgrade(data: bytes) -> bytes:
    """Java's client and `curl --http2` offer HTTP/2 in this header, and httptools would then drop the body."""
    head, blank_line, body = data.partition(b"\r\n\r\n")
    return _UPGRADE_HEADER.sub(b"", head + blank_line) + body
