"""Starting a server on loopback. Only the standard library is used, since a peer's environment imports this."""

import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack, suppress

LOOPBACK = "127.0.0.1"
WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


def wait_until_healthy(server: subprocess.Popen[bytes], url: str) -> None:
    while server.poll() is None:
        with suppress(OSError), WITHOUT_PROXY.open(url):
            return
        time.sleep(0.05)
    raise RuntimeError(f"the server ended with status {server.returncode}")
