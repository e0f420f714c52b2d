"""The life cycle of the front, Triton and the dispatcher."""

import asyncio
import atexit
import contextlib
import shutil
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future

import uvloop

from deploy.errors import ServerError
from deploy.settings import TritonSettings
from deploy.triton_server.binding import bind_models
from deploy.triton_server.dispatcher import Dispatcher
from deploy.triton_server.front import Gate, listening
from deploy.triton_server.proxy import channel
from deploy.triton_server.supervisor import Supervisor
from deploy.triton_server.workspace import SHARED_MEMORY, Workspace
from triton_models.deployable import NonBlockingModel

MIN_SHARED_MEMORY_PER_MODEL = 4 * 2**20
_FAILURE_CHECK_INTERVAL_S = 0.25


class TritonServer:
    """Serves models from a thread and event loop of its own, so any thread may start or stop it.

    It runs once. It ends by itself if Triton keeps failing, or when `failure` returns an exception.
    `problem` gets a Triton model's name, or None for the server. While it gives a reason, that one is not ready and
    takes no new requests. `absent` names the models that should be there, and could not be loaded.
    """

    def __init__(
        self,
        models: Sequence[NonBlockingModel],
        settings: TritonSettings,
        *,
        failure: Callable[[], BaseException | None],
        problem: Callable[[str | None], str | None],
        render_metrics: Callable[[], bytes],
        absent: Collection[str] = (),
    ) -> None:
        self._dispatcher = Dispatcher(models, settings)
        self._supervisor: Supervisor | None = None
        self._settings = settings
        self._failure = failure
        self._problem = problem
        self._absent = absent
        self._render_metrics = render_metrics
        self._stop_requested: Future[None] = Future()
        self._start_lock = threading.Lock()
        self._ready_or_ended = threading.Event()
        self._ended = threading.Event()
        self.error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="triton-server", daemon=True)

    @property
    def outage(self) -> str | None:
        """Why Triton itself cannot answer, or None."""
        return "Triton has not started" if self._supervisor is None else self._supervisor.outage

    @property
    def ready(self) -> bool:
        return self.outage is None and self._problem(None) is None

    @property
    def requests_in_flight(self) -> int:
        return self._dispatcher.calls.requests_in_flight

    def start(self) -> None:
        """Returns when requests are being answered. Raises `ServerError` if that cannot be."""
        with self._start_lock:
            if self._stop_requested.done() and self.error is None:
                raise ServerError("this server has been stopped; deploy a new one")
            if self._thread.ident is None:
                self._settings.check_ports_free()
                _check_shared_memory(len(self._dispatcher.models))
                atexit.register(self.stop)
                self._thread.start()
        self._ready_or_ended.wait()
        if self.error is not None:
            raise self.error

    def wait(self) -> None:
        """Returns when the server has been stopped. Raises `ServerError` if it ended by itself."""
        self._ended.wait()
        if self.error is not None:
            raise self.error

    def stop(self) -> None:
        """Fails the requests in flight, and returns once no process is left."""
        with self._start_lock:
            self._stop_requested.cancel()
        if self._thread.ident is not None:
            self._ended.wait()

    def _run(self) -> None:
        try:
            uvloop.run(self._serve())
        except OSError as error:
            self.error = ServerError(f"cannot run Triton: {error}")
        except Exception as error:
            self.error = error
        finally:
            atexit.unregister(self.stop)
            self._ended.set()
            self._ready_or_ended.set()

    async def _serve(self) -> None:
        async with contextlib.AsyncExitStack() as cleanup:
            workspace, dispatcher = Workspace(), self._dispatcher
            cleanup.callback(workspace.remove)
            command = bind_models(dispatcher.models.values(), self._settings, workspace)
            proxies = await asyncio.start_unix_server(dispatcher.serve_proxy, workspace.address(channel.SOCKET))
            cleanup.callback(proxies.close)
            self._supervisor = supervisor = Supervisor(command, workspace, dispatcher)
            cleanup.push_async_callback(supervisor.upstream.aclose)
            supervising = asyncio.create_task(supervisor.run())
            try:
                # The ports open last, so that a client that can connect is served.
                if await self._run_until(supervisor.started, supervising):
                    gate = Gate(dispatcher, supervisor, self._problem, self._absent)
                    await cleanup.enter_async_context(listening(gate, self._render_metrics))
                    self._ready_or_ended.set()
                    await self._run_until(supervising, supervising)
            finally:
                # Triton ends before the front, which then tells the clients that are left why.
                supervising.cancel()
                await asyncio.wait([supervising])

    async def _run_until(self, goal: asyncio.Future[None], supervising: asyncio.Task[None]) -> bool:
        """Returns False on a request to stop. Raises if Triton or the model has failed for good."""
        stop_requested = asyncio.wrap_future(self._stop_requested)
        while not stop_requested.done():
            if supervising.done():
                supervising.result()
            if failure := self._failure():
                raise ServerError(f"the model can no longer serve: {failure}") from failure
            if goal.done():
                return True
            events = {goal, supervising, stop_requested}
            await asyncio.wait(events, timeout=_FAILURE_CHECK_INTERVAL_S, return_when=asyncio.FIRST_COMPLETED)
        return False


def _check_shared_memory(models: int) -> None:
    needed = models * MIN_SHARED_MEMORY_PER_MODEL
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    if free < needed:
        raise ServerError(
            f"Triton needs {needed >> 20} MiB in {SHARED_MEMORY}, which has {free >> 20} MiB free; "
            "in Docker, raise --shm-size"
        )
