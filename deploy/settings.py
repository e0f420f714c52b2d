"""Where a server listens and what it calls its model. Light enough to check before torch loads."""

import errno
import re
import socket
from dataclasses import dataclass

from deploy.errors import ServerError

LOOPBACK = "127.0.0.1"


def check_model_name(name: str) -> None:
    # The name becomes a folder, and a part of Triton's URLs.
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}", name):
        raise ValueError(
            "triton_model_name must be 1 to 128 letters, digits, '_', '.' or '-', "
            f"and not start with '.' or '-', got {name!r}"
        )


@dataclass(frozen=True)
class Endpoints:
    """Triton's listeners. A port of None turns that one off."""

    address: str
    http_port: int | None
    grpc_port: int | None
    metrics_port: int | None

    def __post_init__(self) -> None:
        if self.http_port is None and self.grpc_port is None:
            raise ValueError("at least one of HTTP and gRPC must be allowed")
        # Triton's HTTP server takes IPv4 only.
        if not self.address or ":" in self.address:
            raise ValueError(f"the address must be an IPv4 address or a host name, got {self.address!r}")
        protocol_on_port: dict[int, str] = {}
        for protocol, port in self.ports.items():
            if not 1 <= port <= 65535:
                raise ValueError(f"the {protocol} port must be from 1 to 65535, got {port}")
            if port in protocol_on_port:
                raise ValueError(f"{protocol_on_port[port]} and {protocol} cannot share port {port}")
            protocol_on_port[port] = protocol

    @property
    def ports(self) -> dict[str, int]:
        """The port of each listener that is on."""
        ports = {"HTTP": self.http_port, "gRPC": self.grpc_port, "metrics": self.metrics_port}
        return {protocol: port for protocol, port in ports.items() if port is not None}

    @property
    def local_host(self) -> str:
        """The host that a client on this machine connects to."""
        return LOOPBACK if self.address == "0.0.0.0" else self.address

    def check_free(self) -> None:
        """Raises `ServerError` if Triton would be unable to listen."""
        for protocol, port in self.ports.items():
            with socket.socket() as probe:
                # As Triton does: connections that linger from an earlier run do not hold the port.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    probe.bind((self.address, port))
                except OSError as error:
                    reason = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
                    raise ServerError(f"cannot listen for {protocol} on {self.address}:{port}: {reason}") from None

    def all_listening(self) -> bool:
        for port in self.ports.values():
            with socket.socket() as probe:
                probe.settimeout(1)
                if probe.connect_ex((self.local_host, port)) != 0:
                    return False
        return True
