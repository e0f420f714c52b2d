"""The tritonserver process: its start, its log and its end.

PyTriton's own launcher ties Triton to the thread that started it, keeps its whole log in memory, and leaves its
Python processes behind when we are killed.
"""

import contextlib
import logging
import os
import re
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Sequence
from typing import IO

import psutil

from deploy.log_limit import rate_limited
from deploy.triton_server.workspace import SHARED_MEMORY, Workspace
from triton_models.pytriton_internals import triton_environment

logger = rate_limited(__name__)

_EXIT_TIMEOUT_S = 2
_STUB_NAME = "triton_python_b"  # as the kernel shortens it
_KEPT_LOG_LINES = 50
_MAX_LOG_LINE_CHARS = 2000
_ERROR_LINE = re.compile(r"(?:E\d{4} \S+ +\d+ \S+\] |error: )(.*)")
# Its input ends when our process does, however that comes about. It then takes its process group with it.
_WATCHDOG = 'read -r _; rm -rf -- "$1" "$2"*; kill -s KILL 0'
# The proxy does no arithmetic, so it needs neither GPU memory nor BLAS threads.
_PROXY_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1"}


class TritonProcess:
    """Starts Triton, which loads every model of the workspace and only then listens."""

    def __init__(self, command: Sequence[str], workspace: Workspace, verbose: bool) -> None:
        self._log_tail: deque[str] = deque(maxlen=_KEPT_LOG_LINES)
        self._verbose = verbose
        # A healthy start logs errors about GPUs.
        self.serving = False
        # A group of their own also keeps the terminal's Ctrl-C away from Triton.
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "watchdog", workspace.path, SHARED_MEMORY / workspace.shared_memory_prefix],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            self._process = subprocess.Popen(
                command,
                cwd=workspace.path,
                env=triton_environment() | _PROXY_ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                process_group=self._watchdog.pid,
                # SIGPIPE stays ignored, so that a connection that closes cannot end Triton.
                restore_signals=False,
            )
        except BaseException:
            self._kill_group()
            raise
        self._log_thread = threading.Thread(
            target=self._read_log, args=(self._process.stdout,), name="triton-log", daemon=True
        )
        self._log_thread.start()

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def has_dead_stub(self) -> bool:
        """Triton waits forever for a Python process that died at its start, as for lack of libpython."""
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self._process.pid).children()
            return any(each.status() == psutil.STATUS_ZOMBIE and each.name() == _STUB_NAME for each in children)
        return False

    def last_log_line(self) -> str:
        return self._log_tail[-1] if self._log_tail else "it logged nothing"

    def kill(self) -> None:
        """Returns once Triton and its Python processes are gone. They keep nothing that needs a clean exit."""
        self.serving = False
        self._kill_group()
        self._process.wait()
        # The log ends when the last process of the group has exited.
        self._log_thread.join(_EXIT_TIMEOUT_S)

    def describe_exit(self) -> str:
        """After `kill`, one line on why Triton had ended."""
        status = self._process.returncode
        if status < 0:
            return f"Triton was killed by signal {-status}"
        errors = [match[1] for line in self._log_tail if (match := _ERROR_LINE.match(line))]
        cause = next((error for error in errors if "cuda" not in error.lower()), self.last_log_line())
        return f"Triton exited with status {status}: {cause}"

    def _kill_group(self) -> None:
        # The group's id is the watchdog's, which cannot be reused before it is reaped here.
        with self._watchdog:
            os.killpg(self._watchdog.pid, signal.SIGKILL)

    def _read_log(self, log: IO[str]) -> None:
        # The verbose log was asked for, so it goes past the rate limit.
        destination = logger.getChild("verbose") if self._verbose else logger
        with log:
            while line := log.readline(_MAX_LOG_LINE_CHARS):
                # Its HTTP library warns of each connection on a Unix socket.
                if (line := line.rstrip()) and "NODELAY NOT SUPPORTED" not in line:
                    self._log_tail.append(line)
                    level = logging.WARNING if self.serving or self._verbose else logging.DEBUG
                    destination.log(level, "triton: %s", line)
