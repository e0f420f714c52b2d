"""Our connections to Triton's private sockets."""

import aiohttp
import grpc

from deploy.http_server import GRACE_S, raise_open_file_limit
from deploy.triton_server.workspace import GRPC_SOCKET, HTTP_SOCKET, METRICS_SOCKET, Workspace

_IDLE_S = 1  # an idle connection holds a file that a client may need


class Upstream:
    def __init__(self, workspace: Workspace) -> None:
        self.http = _session(workspace.address(HTTP_SOCKET), raise_open_file_limit() // 3)
        self.probes = _session(workspace.address(HTTP_SOCKET), 1)
        self.metrics = _session(workspace.address(METRICS_SOCKET), 1)
        self._grpc_address = f"unix:{workspace.address(GRPC_SOCKET)}"
        self.grpc = self._channel()

    async def replace_channel(self) -> None:
        """For the next Triton, as a channel that has lost its server pauses before it connects again."""
        old, self.grpc = self.grpc, self._channel()
        # With a grace, a call in flight ends in an error, where it would else be cancelled.
        await old.close(GRACE_S)

    async def aclose(self) -> None:
        await self.grpc.close()
        for session in (self.http, self.probes, self.metrics):
            await session.close()

    def _channel(self) -> grpc.aio.Channel:
        options = {
            "grpc.max_receive_message_length": -1,
            "grpc.enable_retries": False,
            "grpc.use_local_subchannel_pool": True,
        }
        return grpc.aio.insecure_channel(self._grpc_address, list(options.items()))


def _session(socket_path: str, connections: int) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        "http://triton",
        connector=aiohttp.UnixConnector(socket_path, keepalive_timeout=_IDLE_S, limit=connections),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
    )
