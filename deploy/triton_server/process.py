"""The tritonserver process: its command line, its log and its end."""

import asyncio
import logging
import os
import re
import secrets
import signal
import subprocess
import threading
import time
from collections import deque
from pathlib import Path
from typing import IO

from deploy.settings import Endpoints
from deploy.triton_server.workspace import Workspace
from triton_models.pytriton_internals import TRITON_EXECUTABLE, triton_environment

logger = logging.getLogger(__name__)

# How long Triton waits for idle clients to hang up, and how long we wait before killing it.
_EXIT_TIMEOUT_S = 1
_KILL_AFTER_S = 5
_EXIT_CHECK_INTERVAL_S = 0.02
_KEPT_LOG_LINES = 50
_MAX_LOG_LINE_CHARS = 2000
# These routes let a client map memory and write files, and nothing here needs them.
_CLOSED_ROUTES = "shared-memory,trace,logging"
_ERROR_LINE = re.compile(r"(?:E\d{4} \S+ +\d+ \S+\] |error: )(.*)")


class TritonProcess:
    """Starts Triton, which loads every model of the workspace and only then opens its ports."""

    def __init__(self, workspace: Workspace, endpoints: Endpoints, log_verbose: int) -> None:
        self._shared_memory_prefix = f"{workspace.path.name}-"
        self._log_tail: deque[str] = deque(maxlen=_KEPT_LOG_LINES)
        self._verbose = log_verbose > 0
        # A healthy start logs errors about GPUs, and a healthy stop about idle connections.
        self._show_log = self._verbose
        self._process = subprocess.Popen(
            self._command(workspace, endpoints, log_verbose),
            # The proxy does no arithmetic, so Triton needs neither GPU memory nor BLAS threads.
            env=triton_environment() | {"CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            # Keeps the terminal's Ctrl-C away from Triton, and gives us one group to kill.
            start_new_session=True,
            # SIGPIPE stays ignored, so that Triton can still clean up if we are killed.
            restore_signals=False,
        )
        self._log_thread = threading.Thread(
            target=self._read_log, args=(self._process.stdout,), name="triton-log", daemon=True
        )
        self._log_thread.start()

    def has_exited(self) -> bool:
        # Leaves the process unreaped, so that its id cannot be reused before `stop` signals its group.
        return os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def mark_ready(self) -> None:
        self._show_log = True
        # Both sides hold the regions open by now. Unnamed, they go even if everything is killed.
        self._unlink_shared_memory()

    def mark_stopping(self) -> None:
        self._show_log = self._verbose

    async def stop(self) -> None:
        """Returns once Triton and its Python processes are gone."""
        os.kill(self._process.pid, signal.SIGTERM)
        deadline = time.monotonic() + _KILL_AFTER_S
        while not self.has_exited() and time.monotonic() < deadline:
            await asyncio.sleep(_EXIT_CHECK_INTERVAL_S)
        # Triton abandons its Python processes when its exit timeout runs out, and they then hang.
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        # The log ends when the last process of the group has exited.
        self._log_thread.join(_KILL_AFTER_S)
        self._unlink_shared_memory()

    def describe_exit(self) -> str:
        """After `stop`, one line on why Triton ended."""
        status = self._process.returncode
        if status < 0:
            return f"Triton was killed by signal {-status}"
        errors = [match[1] for line in self._log_tail if (match := _ERROR_LINE.match(line))]
        causes = [error for error in errors if "cuda" not in error.lower()][:1] or list(self._log_tail)[-1:]
        return ": ".join([f"Triton exited with status {status}", *causes])

    def _command(self, workspace: Workspace, endpoints: Endpoints, log_verbose: int) -> list[str]:
        unguessable_header = f"{_CLOSED_ROUTES}:triton-access-token={secrets.token_hex()}"
        command = [
            str(TRITON_EXECUTABLE),
            f"--model-repository={workspace.model_repository}",
            "--model-control-mode=none",
            # Completing a config would start each proxy's interpreter twice.
            "--disable-auto-complete-config",
            f"--backend-directory={workspace.backends}",
            f"--backend-config=python,shm-region-prefix-name={self._shared_memory_prefix}",
            "--pinned-memory-pool-byte-size=0",
            f"--exit-timeout-secs={_EXIT_TIMEOUT_S}",
            f"--log-info={self._verbose}",
            f"--log-verbose={log_verbose}",
            f"--http-restricted-api={unguessable_header}",
            f"--grpc-restricted-protocol={unguessable_header}",
            "--allow-vertex-ai=false",
        ]
        for protocol in ("HTTP", "gRPC", "metrics"):
            flag, port = protocol.lower(), endpoints.ports.get(protocol)
            command.append(f"--allow-{flag}={port is not None}")
            if port is not None:
                command += [f"--{flag}-address={endpoints.address}", f"--{flag}-port={port}"]
        return command

    def _unlink_shared_memory(self) -> None:
        for region in Path("/dev/shm").glob(f"{self._shared_memory_prefix}*"):
            region.unlink(missing_ok=True)

    def _read_log(self, log: IO[str]) -> None:
        with log:
            while line := log.readline(_MAX_LOG_LINE_CHARS):
                if line := line.rstrip():
                    self._log_tail.append(line)
                    logger.log(logging.WARNING if self._show_log else logging.DEBUG, "triton: %s", line)
