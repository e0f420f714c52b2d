"""The metrics port: Triton's metrics and ours on one page."""

import contextlib
import http.client
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from deploy.settings import LOOPBACK, Listener

_TIMEOUT_S = 5


@contextlib.contextmanager
def serve_metrics(public: Listener, render_ours: Callable[[], bytes]) -> Iterator[Listener]:
    """Serves the page on `public`. Yields the loopback port on which Triton must serve its part."""
    with socket.socket() as reservation:
        # Bound but not listening: the kernel gives the port to nobody else, and still lets Triton ask for it.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((LOOPBACK, 0))
        private = Listener(public.protocol, *reservation.getsockname())
        with _Server(public, lambda: _fetch(private) + render_ours()) as server:
            threading.Thread(target=server.serve_forever, name="metrics-page", daemon=True).start()
            try:
                yield private
            finally:
                server.shutdown()


def _fetch(triton: Listener) -> bytes:
    with contextlib.closing(http.client.HTTPConnection(triton.address, triton.port, _TIMEOUT_S)) as connection:
        try:
            connection.request("GET", "/metrics")
            return connection.getresponse().read()
        except (OSError, http.client.HTTPException):
            return b""  # Triton is starting or stopping, and our own figures still hold.


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, listener: Listener, render: Callable[[], bytes]) -> None:
        super().__init__((listener.address, listener.port), _Handler)
        self.render = render


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _TIMEOUT_S

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        if self.path.partition("?")[0].rstrip("/") != "/metrics":
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        page = self.server.render()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)

    def log_message(self, format: str, *args: object) -> None:
        """Scrapes are not logged."""
