"""Runs one function in a fresh interpreter that cannot outlive this process.

Not `multiprocessing`, which imports the caller's `__main__` again: that breaks notebooks and unguarded scripts.
"""

import contextlib
import io
import os
import pkgutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection

from engine.errors import EngineError, describe

HEARTBEAT = b""  # the message of a child that has nothing to say
HEARTBEAT_INTERVAL = 1.0
SILENCE_TIMEOUT = 20.0  # without a message, a child counts as frozen
STARTING_SILENCE_TIMEOUT = 600.0  # imports and drivers can keep its heartbeat from the GIL
PARENT_CHECK_INTERVAL = 0.25
EXIT_TIMEOUT = 2.0
READ_SIZE = 2**16


class _BufferedConnection(Connection):
    """Each read gives up the GIL, which a busy process is slow to give back. So one read takes all that has come."""

    def __init__(self, stream: socket.socket) -> None:
        super().__init__(os.dup(stream.fileno()))
        self._reader = io.BufferedReader(io.FileIO(self.fileno(), closefd=False), READ_SIZE)

    def _recv(self, size: int) -> io.BytesIO:
        return super()._recv(size, self._read_buffered)  # type: ignore[misc]

    def _read_buffered(self, descriptor: int, size: int) -> bytes:
        if (data := self._reader.read(size)) is None:
            raise BlockingIOError
        return data


class Child:
    """Calls `entry`, given as "module:function", with the far end of `connection`. It is also a `Link`."""

    def __init__(self, entry: str, environment: Mapping[str, str] | None = None) -> None:
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._socket, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(self._socket)
            for end in (self._socket, theirs):
                end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, entry, str(theirs.fileno()), str(os.getpid())],
                env={**os.environ, "PYTHONPATH": path, **(environment or {})},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # out of reach of Ctrl-C, which is for the parent to handle
            )
            on_error.pop_all()
        self.pid = self._process.pid
        self.name = f"pid {self.pid}"
        self.connection = _BufferedConnection(self._socket)
        self._timeout = 0.0

    def send(self, message: bytes) -> None:
        self.connection.send_bytes(message)

    def receive(self, timeout: float) -> bytes:
        if timeout != self._timeout:  # on the socket, so that it also covers silence in mid-message
            self._timeout = timeout
            interval = struct.pack("ll", *divmod(max(1, int(timeout * 1e6)), 10**6))
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, interval)
        try:
            return self.connection.recv_bytes()
        except BlockingIOError:
            raise TimeoutError(f"it was silent for {timeout:g} s") from None
        except (EOFError, OSError):
            raise EOFError(self.exit_reason()) from None

    def exit_reason(self) -> str:
        """For use once the connection has ended."""
        try:
            status = self._process.wait(EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            return "it closed its connection"
        if status < 0:
            return f"it was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"it exited with status {status}"

    def kill(self) -> None:
        if self._process.returncode is None:  # not reaped, so its id is still its own
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)  # with what it has forked
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Kills it if need be, and reaps it."""
        self.kill()
        self._process.wait()
        self.connection.close()
        self._socket.close()


def portable(error: BaseException) -> Exception:
    """A copy to send to the parent, as a library's own error may not survive pickling."""
    if isinstance(error, EngineError):
        return error
    kind = next((kind for kind in (MemoryError, TypeError, ValueError) if isinstance(error, kind)), None)
    copy = EngineError(describe(error)) if kind is None else kind(str(error))
    copy.add_note("".join(traceback.format_exception(error)))
    return copy


def _exit_with(parent: int) -> None:
    # Not the connection's end, which a fork of the parent holds open; nor PDEATHSIG, which follows a thread.
    while os.getppid() == parent:
        time.sleep(PARENT_CHECK_INTERVAL)
    os._exit(1)


def _main(entry: str, descriptor: str, parent: str) -> None:
    threading.Thread(target=_exit_with, args=[int(parent)], daemon=True).start()
    os.set_inheritable(int(descriptor), False)
    status = 0
    try:
        pkgutil.resolve_name(entry)(Connection(int(descriptor)))
    except (EOFError, ConnectionError):  # the parent has gone
        pass
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stderr.flush()
    os._exit(status)  # its other threads may be inside native code


if __name__ == "__main__":
    _main(*sys.argv[1:])
