"""Keeps one Triton process running: starts it, probes it, and replaces it when it dies or freezes."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Sequence

import aiohttp

from deploy.errors import ServerError
from deploy.triton_server.dispatcher import Dispatcher
from deploy.triton_server.process import TritonProcess
from deploy.triton_server.upstream import Upstream
from deploy.triton_server.workspace import Workspace

logger = logging.getLogger(__name__)

LOAD_TIMEOUT_S = 120
UNREADY_AFTER_S = 3
FROZEN_AFTER_S = 10
MAX_RESTARTS = 4
STABLE_AFTER_S = 30
_START_CHECK_INTERVAL_S = 0.02
_CHECKS_BETWEEN_STUB_SEARCHES = 50  # a search reads all of /proc
_PROBE_INTERVAL_S = 0.25


class Supervisor:
    def __init__(self, command: Sequence[str], workspace: Workspace, dispatcher: Dispatcher) -> None:
        # Why Triton is not ready, or None. Any thread may read it.
        self.outage: str | None = "Triton is starting"
        self.running = False  # whether there is a Triton to send a request to
        self.lost_a_request = False
        self.upstream = Upstream(workspace)
        self.started: asyncio.Future[None] = asyncio.Future()
        self._command = command
        self._workspace = workspace
        self._dispatcher = dispatcher
        self._stub_given_up = False

    async def run(self) -> None:
        """Runs until it is cancelled. Raises `ServerError` if Triton never starts, or keeps failing."""
        restarts = 0
        try:
            while True:
                began = time.monotonic()
                served, cause = await self._run_once()
                if not self.started.done():
                    raise ServerError(cause)
                if served and time.monotonic() - began > STABLE_AFTER_S:
                    restarts = 0
                # A crash that a request may have caused does not count, or a client could end the server.
                restarts += not (served and self.lost_a_request)
                if restarts > MAX_RESTARTS:
                    raise ServerError(f"Triton failed {restarts} times in a row, and is not restarted again: {cause}")
                logger.warning("Restarting Triton: %s", cause)
                self.outage = f"Triton is restarting: {cause}"
                await self.upstream.replace_channel()
        finally:
            self.outage = "the server is shutting down"

    def notice_error(self, message: str) -> None:
        """Triton gives up on a stub that pauses during `execute`, and their queues are out of step from then on."""
        if message.startswith(("Stub process", "Failed to obtain the health mutex")):
            self._stub_given_up = True

    async def _run_once(self) -> tuple[bool, str]:
        """Returns whether this Triton served, and why it ended."""
        triton = TritonProcess(self._command, self._workspace, self._dispatcher.settings.log_verbose > 0)
        self._stub_given_up = False
        try:
            cause = await self._wait_until_loaded(triton)
            if cause is None and not triton.has_exited():
                triton.serving, self.running, self.outage, self.lost_a_request = True, True, None, False
                if not self.started.done():
                    self.started.set_result(None)
                cause = await self._watch(triton)
            self.outage = "Triton is restarting"
        finally:
            served, exited, self.running = triton.serving, triton.has_exited(), False
            triton.kill()
            self._workspace.clean_up_after_triton()
            self._dispatcher.proxies.clear()
        return served, triton.describe_exit() if exited or cause is None else cause

    async def _wait_until_loaded(self, triton: TritonProcess) -> str | None:
        """Returns what went wrong, or None once Triton answers or has exited."""
        deadline = time.monotonic() + LOAD_TIMEOUT_S
        for check in itertools.count(1):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(UNREADY_AFTER_S):
                    if triton.has_exited() or (self._all_proxies_connected() and await _is_live(self.upstream)):
                        break
            if time.monotonic() > deadline:
                return f"Triton did not load its models within {LOAD_TIMEOUT_S} s"
            if check % _CHECKS_BETWEEN_STUB_SEARCHES == 0 and triton.has_dead_stub():
                return f"Triton's Python process exited as it started: {triton.last_log_line()}"
            await asyncio.sleep(_START_CHECK_INTERVAL_S)
        return None

    async def _watch(self, triton: TritonProcess) -> str | None:
        """Returns what went wrong, or None if Triton has exited."""
        probe = asyncio.create_task(self._probe())
        # Counted in intervals and not by the clock, so that a pause of our own process is not blamed on Triton.
        silence = 0.0
        try:
            while not triton.has_exited():
                if not self._all_proxies_connected():
                    return "Triton's Python process exited"
                if self._stub_given_up:
                    return "Triton gave up on a Python process that had paused"
                if silence >= FROZEN_AFTER_S:
                    return f"Triton or its Python process did not answer for {FROZEN_AFTER_S} s"
                self.outage = "Triton does not answer" if silence >= UNREADY_AFTER_S else None
                await asyncio.sleep(_PROBE_INTERVAL_S)
                silence = 0 if probe.done() and probe.result() else silence + _PROBE_INTERVAL_S
                if probe.done():
                    probe = asyncio.create_task(self._probe())
            return None
        finally:
            probe.cancel()

    async def _probe(self) -> bool:
        await asyncio.gather(*(proxy.ping() for proxy in self._dispatcher.proxies.values()))
        return await _is_live(self.upstream)

    def _all_proxies_connected(self) -> bool:
        return len(self._dispatcher.proxies) == len(self._dispatcher.models)


async def _is_live(upstream: Upstream) -> bool:
    """Triton opens its gRPC socket before this one."""
    try:
        async with upstream.probes.get("/v2/health/live") as reply:
            return reply.ok
    except aiohttp.ClientError:
        return False
