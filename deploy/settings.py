"""Where a server listens, and Triton's other settings. Light enough to check before torch loads."""

import errno
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from deploy.errors import ServerError

LOOPBACK = "127.0.0.1"
API_KEY_VARIABLE = "TIDELOOP_API_KEY"
TRITON_KEY_HEADER = "triton-access-token"
MAX_API_KEY_CHARS = 1024
MAX_REQUEST_BYTES = 64 * 2**20
NO_ADAPTER = "-1"  # in NeMo's lora_uids, so no adapter may have this name
HOST_PATTERN = r"[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*\.?"  # a name or an IPv4 address


def check_model_name(name: str) -> None:
    # The name becomes a folder, and a part of Triton's URLs.
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}", name):
        raise ValueError(
            "triton_model_name must be 1 to 128 letters, digits, '_', '.' or '-', "
            f"and not start with '.' or '-', got {name!r}"
        )


def check_api_key(key: str | None) -> None:
    # An empty key is usually a variable that was never set, and must not leave the server open.
    if key is not None and not re.fullmatch(f"[!-~]{{1,{MAX_API_KEY_CHARS}}}", key):
        raise ValueError(f"api_key must be 1 to {MAX_API_KEY_CHARS} printable ASCII characters, with no spaces")


def check_admin(routes: bool, folder: str | os.PathLike[str] | None, api_key: str | None) -> None:
    if routes and api_key is None:
        raise ValueError("admin_routes needs an api_key, as those routes change what every client gets")
    if folder is not None and not routes:
        raise ValueError("admin_folder needs admin_routes")
    if folder is not None and not os.path.isdir(folder):
        raise ValueError(f"admin_folder must be a folder, got {os.fspath(folder)!r}")


class Listener(NamedTuple):
    protocol: str
    address: str
    port: int

    @property
    def local_host(self) -> str:
        """The host that a client on this machine connects to."""
        return LOOPBACK if self.address == "0.0.0.0" else self.address

    @property
    def ip(self) -> str:
        """Given a host name, gRPC would listen on its IPv6 addresses too."""
        return socket.gethostbyname(self.address)

    def check_free(self) -> None:
        with socket.socket() as probe:
            # As the servers do: connections that linger from an earlier run do not hold the port.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((self.address, self.port))
            except OSError as error:
                reason = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
                raise ServerError(
                    f"cannot listen for {self.protocol} on {self.address}:{self.port}: {reason}"
                ) from None


def check_listeners(listeners: Sequence[Listener]) -> None:
    protocol_on_port: dict[int, str] = {}
    for protocol, address, port in listeners:
        if not re.fullmatch(HOST_PATTERN, address):
            raise ValueError(f"the {protocol} address must be an IPv4 address or a host name, got {address!r}")
        if not 1 <= port <= 65535:
            raise ValueError(f"the {protocol} port must be from 1 to 65535, got {port}")
        if port in protocol_on_port:
            raise ValueError(f"{protocol_on_port[port]} and {protocol} cannot share port {port}")
        protocol_on_port[port] = protocol


@dataclass(frozen=True, kw_only=True)
class TritonSettings:
    """A port of None turns that listener off."""

    address: str
    http_port: int | None
    grpc_port: int | None
    metrics_port: int | None
    triton_model_version: int
    max_batch_size: int
    max_requests_in_flight: int
    max_request_bytes: int
    request_timeout: float
    admin_routes: bool
    log_verbose: int
    api_key: str | None = field(repr=False)

    def __post_init__(self) -> None:
        if self.http_port is None and self.grpc_port is None:
            raise ValueError("at least one of HTTP and gRPC must be allowed")
        check_listeners(list(self.listeners.values()))
        check_api_key(self.api_key)
        for name in ("triton_model_version", "max_batch_size", "max_requests_in_flight", "max_request_bytes"):
            if (value := getattr(self, name)) < 1:
                raise ValueError(f"{name} must be at least 1, got {value}")
        if self.max_request_bytes >= 2**31:
            raise ValueError(f"max_request_bytes must be under 2 GiB, Triton's own limit, got {self.max_request_bytes}")

    @property
    def listeners(self) -> dict[str, Listener]:
        ports = {"HTTP": self.http_port, "gRPC": self.grpc_port, "metrics": self.metrics_port}
        return {name: Listener(name, self.address, port) for name, port in ports.items() if port is not None}

    def check_ports_free(self) -> None:
        for listener in self.listeners.values():
            listener.check_free()
