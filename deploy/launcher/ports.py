"""Where the launcher's four listeners go."""

import argparse

from deploy.errors import ServerError
from deploy.settings import Listener, check_listeners

TRITON_PORTS = {"triton_port": 8000, "grpc_port": 8001, "metrics_port": 8002}
OPENAI_PORT = 8080
# Wide steps leave the next few ports to further servers, which people start with the next --port.
_OFFSETS = range(0, 2000, 100)


def choose_listeners(flags: argparse.Namespace) -> None:
    """Fills in the unset addresses and ports, and sets `listeners` and `triton_moved`. Raises `ValueError`."""
    if flags.port is not None and flags.server_port not in (None, flags.port):
        raise ValueError(f"--port {flags.port} contradicts --server_port {flags.server_port}")
    address = flags.triton_http_address
    flags.server_address = flags.server_address or address
    flags.server_port = next(port for port in (flags.port, flags.server_port, OPENAI_PORT) if port is not None)
    openai = Listener("OpenAI", flags.server_address, flags.server_port)

    unset = {name: port for name, port in TRITON_PORTS.items() if getattr(flags, name) is None}
    offset, flags.triton_moved = 0, None
    if flags.port is not None:
        check_listeners([Listener("HTTP", address, 1)])  # before the address is bound to
        taken = {flags.port, *(getattr(flags, name) for name in TRITON_PORTS)}
        apart = [each for each in _OFFSETS if taken.isdisjoint(port + each for port in unset.values())]
        free = (each for each in apart if all(_is_free(address, port + each) for port in unset.values()))
        if offset := next(free, apart[0]):
            old, new = (", ".join(str(port + each) for port in unset.values()) for each in (0, offset))
            flags.triton_moved = f"moved to {new}, because its usual {old} are not all free"
    vars(flags).update({name: port + offset for name, port in unset.items()})

    flags.listeners = [
        Listener("HTTP", address, flags.triton_port),
        Listener("gRPC", address, flags.grpc_port),
        Listener("metrics", address, flags.metrics_port),
        openai,
    ]
    check_listeners(flags.listeners)


def _is_free(address: str, port: int) -> bool:
    try:
        Listener("Triton", address, port).check_free()
    except ServerError:
        return False
    return True
