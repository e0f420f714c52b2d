"""The folder that Triton runs in. It holds PyTriton's workspace, and the sockets that Triton listens on."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")
_PREFIX = "tideloop-triton-"
HTTP_SOCKET = "http.sock"
METRICS_SOCKET = "metrics.sock"
GRPC_SOCKET = "grpc.sock:1"  # Triton appends the port to whatever address it is given


class Workspace:
    """A temporary folder that only our user can enter. It is locked for as long as it is in use."""

    def __init__(self) -> None:
        _remove_abandoned()
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._lock = os.open(self.path, os.O_RDONLY)
        # Not every file system has locks. Where this fails, so does the test for an abandoned folder.
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.shared_memory_prefix = f"{self.path.name}-"
        self.backends = self.path / "backends"
        self.backends.mkdir()

    def address(self, socket_name: str) -> str:
        """One that fits the kernel's 107 bytes, however long TMPDIR is."""
        return f"/proc/self/fd/{self._lock}/{socket_name}"

    def clean_up_after_triton(self) -> None:
        _remove_shared_memory(self.path)
        for name in (HTTP_SOCKET, METRICS_SOCKET, GRPC_SOCKET):
            (self.path / name).unlink(missing_ok=True)

    def remove(self) -> None:
        _remove(self.path)
        os.close(self._lock)


def _remove_abandoned() -> None:
    """Removes what is left of servers whose processes were all killed at once."""
    # A workspace is locked before it has any content.
    for backends in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/backends"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            folder = os.open(backends.parent, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            cleanup.callback(os.close, folder)
            if os.fstat(folder).st_uid == os.getuid():
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(backends.parent)


def _remove(workspace: Path) -> None:
    _remove_shared_memory(workspace)
    shutil.rmtree(workspace, ignore_errors=True)


def _remove_shared_memory(workspace: Path) -> None:
    for region in SHARED_MEMORY.glob(f"{workspace.name}-*"):
        region.unlink(missing_ok=True)
