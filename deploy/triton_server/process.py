"""The tritonserver process: its command line, its log and its end."""

import asyncio
import contextlib
import logging
import os
import re
import secrets
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import IO

import psutil

from deploy.hidden_arguments import hide_arguments
from deploy.settings import TRITON_KEY_HEADER, Listener, TritonSettings
from deploy.triton_server.workspace import SHARED_MEMORY, Workspace
from triton_models.pytriton_internals import TRITON_EXECUTABLE, triton_environment

logger = logging.getLogger(__name__)

# How long Triton waits for idle clients to hang up, and how long we wait before killing it.
_EXIT_TIMEOUT_S = 1
_KILL_AFTER_S = 2
_EXIT_CHECK_INTERVAL_S = 0.02
_STUB_CHECK_INTERVAL_S = 1
_STUB_NAME = "triton_python_b"  # as the kernel shortens it
_KEPT_LOG_LINES = 50
_MAX_LOG_LINE_CHARS = 2000
# These routes let a client map memory, load code and write files, and nothing here needs them.
_CLOSED_ROUTES = "model-repository,shared-memory,trace,logging"
_ERROR_LINE = re.compile(r"(?:E\d{4} \S+ +\d+ \S+\] |error: )(.*)")
# Its input ends when our process does, however that comes about. It then takes its process group with it.
_WATCHDOG = 'read -r _; rm -rf -- "$1" "$2"*; kill -s KILL 0'
# The proxy does no arithmetic, so it needs neither GPU memory nor BLAS threads.
_PROXY_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1"}


class TritonProcess:
    """Starts Triton, which loads every model of the workspace and only then opens its ports."""

    def __init__(self, workspace: Workspace, settings: TritonSettings, listeners: Mapping[str, Listener]) -> None:
        self._log_tail: deque[str] = deque(maxlen=_KEPT_LOG_LINES)
        self._verbose = settings.log_verbose > 0
        self._next_stub_check = time.monotonic() + _STUB_CHECK_INTERVAL_S
        # A healthy start logs errors about GPUs, and a healthy stop about idle connections.
        self.serving = False
        self._keys_in_view = {_CLOSED_ROUTES: secrets.token_hex()}
        if settings.api_key is not None:
            self._keys_in_view["inference"] = settings.api_key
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
                self._command(workspace, settings, listeners),
                env=triton_environment() | _PROXY_ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                process_group=self._watchdog.pid,
                # SIGPIPE stays ignored, so that a client that hangs up cannot end Triton.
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
        if time.monotonic() < self._next_stub_check:  # it means reading all of /proc
            return False
        self._next_stub_check = time.monotonic() + _STUB_CHECK_INTERVAL_S
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self._process.pid).children()
            return any(each.status() == psutil.STATUS_ZOMBIE and each.name() == _STUB_NAME for each in children)
        return False

    def last_words(self) -> str:
        return self._log_tail[-1] if self._log_tail else "it logged nothing"

    def hide_keys(self) -> None:
        """Triton takes keys only as arguments. Call this once it has read them."""
        if self._keys_in_view:
            hide_arguments(self._process.pid, self._keys_in_view.values())
            self._keys_in_view = {}

    async def stop(self) -> None:
        """Returns once Triton and its Python processes are gone."""
        self._process.terminate()
        deadline = time.monotonic() + _KILL_AFTER_S
        while not self.has_exited() and time.monotonic() < deadline:
            await asyncio.sleep(_EXIT_CHECK_INTERVAL_S)
        # Triton abandons its Python processes when its exit timeout runs out, and they then hang.
        self._kill_group()
        self._process.wait()
        # The log ends when the last process of the group has exited.
        self._log_thread.join(_KILL_AFTER_S)

    def describe_exit(self) -> str:
        """After `stop`, one line on why Triton ended."""
        status = self._process.returncode
        if status < 0:
            return f"Triton was killed by signal {-status}"
        errors = [match[1] for line in self._log_tail if (match := _ERROR_LINE.match(line))]
        cause = next((error for error in errors if "cuda" not in error.lower()), self.last_words())
        return f"Triton exited with status {status}: {cause}"

    def _kill_group(self) -> None:
        # The group's id is the watchdog's, which cannot be reused before it is reaped here.
        with self._watchdog:
            os.killpg(self._watchdog.pid, signal.SIGKILL)

    def _command(self, workspace: Workspace, settings: TritonSettings, listeners: Mapping[str, Listener]) -> list[str]:
        command = [
            str(TRITON_EXECUTABLE),
            f"--model-repository={workspace.model_repository}",
            # We load and unload models by moving their folders. In this mode no client can, whatever its key.
            "--model-control-mode=poll",
            "--repository-poll-secs=1",
            # Completing a config would start each proxy's interpreter twice.
            "--disable-auto-complete-config",
            f"--backend-directory={workspace.backends}",
            f"--backend-config=python,shm-region-prefix-name={workspace.shared_memory_prefix}",
            # These threads carry a proxy's replies, and at most two of its own send any.
            "--backend-config=python,thread-pool-size=2",
            "--pinned-memory-pool-byte-size=0",
            f"--exit-timeout-secs={_EXIT_TIMEOUT_S}",
            f"--log-info={self._verbose}",
            f"--log-verbose={settings.log_verbose}",
            "--allow-vertex-ai=false",
        ]
        for routes, key in self._keys_in_view.items():
            rule = f"{routes}:{TRITON_KEY_HEADER}={key}"
            command += [f"--http-restricted-api={rule}", f"--grpc-restricted-protocol={rule}"]
        for protocol in ("HTTP", "gRPC", "metrics"):
            flag, listener = protocol.lower(), listeners.get(protocol)
            command.append(f"--allow-{flag}={listener is not None}")
            if listener is not None:
                command += [f"--{flag}-address={listener.ip}", f"--{flag}-port={listener.port}"]
        return command

    def _read_log(self, log: IO[str]) -> None:
        with log:
            while line := log.readline(_MAX_LOG_LINE_CHARS):
                if line := line.rstrip():
                    self._log_tail.append(line)
                    logger.log(logging.WARNING if self.serving or self._verbose else logging.DEBUG, "triton: %s", line)
