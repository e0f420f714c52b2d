"""The life cycle of one Triton server and the dispatchers behind it."""

import asyncio
import atexit
import contextlib
import shutil
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future

from deploy.errors import ServerError
from deploy.settings import Listener, TritonSettings
from deploy.triton_server.dispatcher import Dispatcher
from deploy.triton_server.metrics_page import serve_metrics
from deploy.triton_server.process import TritonProcess
from deploy.triton_server.workspace import SHARED_MEMORY, Workspace
from triton_models.deployable import NonBlockingModel

LOAD_TIMEOUT_S = 120
MIN_SHARED_MEMORY_PER_MODEL = 4 * 2**20
_START_CHECK_INTERVAL_S = 0.02
_HEALTH_CHECK_INTERVAL_S = 0.25


class TritonServer:
    """Serves models from a thread and event loop of its own, so any thread may start or stop it.

    It runs once. It ends by itself if Triton or a proxy dies, or when `failure` returns an exception.
    While `problem` returns a reason, the models are not ready and take no new requests.
    """

    def __init__(
        self,
        models: Sequence[NonBlockingModel],
        settings: TritonSettings,
        *,
        failure: Callable[[], BaseException | None],
        problem: Callable[[], str | None],
        render_metrics: Callable[[], bytes] | None,
    ) -> None:
        self._dispatchers = [Dispatcher(model, problem) for model in models]
        self._settings = settings
        self._failure = failure
        self._problem = problem
        self._render_metrics = render_metrics
        self._models_loaded = False
        self._stop_requested: Future[None] = Future()
        self._start_lock = threading.Lock()
        self._ready_or_ended = threading.Event()
        self._ended = threading.Event()
        self.error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="triton-server", daemon=True)

    @property
    def ready(self) -> bool:
        return self._models_loaded and self._ready_or_ended.is_set() and not self._ended.is_set()

    @property
    def requests_in_flight(self) -> int:
        return sum(dispatcher.requests_in_flight for dispatcher in self._dispatchers)

    def start(self) -> None:
        """Returns when requests are being answered. Raises `ServerError` if that cannot be."""
        with self._start_lock:
            if self._stop_requested.done() and self.error is None:
                raise ServerError("this server has been stopped; deploy a new one")
            if self._thread.ident is None:
                self._settings.check_ports_free()
                _check_shared_memory(len(self._dispatchers))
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
            asyncio.run(self._serve())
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
            workspace = Workspace()
            cleanup.callback(workspace.remove)
            cleanup.push_async_callback(self._hang_up)
            for dispatcher in self._dispatchers:
                await dispatcher.listen(workspace.add_proxy(dispatcher.model, self._settings))
            listeners = self._settings.listeners
            if "metrics" in listeners and self._render_metrics is not None:
                listeners["metrics"] = cleanup.enter_context(serve_metrics(listeners["metrics"], self._render_metrics))

            triton = TritonProcess(workspace, self._settings, listeners)
            try:
                await self._supervise(triton, workspace, listeners.values())
            finally:
                triton_exited = triton.has_exited()
                triton.serving = self._models_loaded = False
                # Hang up first, so that clients get an error while Triton can still send one.
                await self._hang_up()
                await triton.stop()
                if triton_exited:
                    raise ServerError(triton.describe_exit())

    async def _hang_up(self) -> None:
        await asyncio.gather(*(dispatcher.close() for dispatcher in self._dispatchers))

    async def _supervise(self, triton: TritonProcess, workspace: Workspace, listeners: Collection[Listener]) -> None:
        """Returns on a request to stop or when Triton exits, and raises on any other trouble."""
        stop_requested = asyncio.wrap_future(self._stop_requested)
        load_deadline = time.monotonic() + LOAD_TIMEOUT_S
        while not stop_requested.done() and not triton.has_exited():
            if failure := self._failure():
                raise ServerError(f"the model can no longer serve: {failure}") from failure
            connected = [dispatcher.connected for dispatcher in self._dispatchers]
            if any(connected):
                triton.hide_keys()
            if not triton.serving and all(listener.is_listening() for listener in listeners):
                triton.serving = True
            if not triton.serving and triton.has_dead_stub():
                raise ServerError(f"Triton's Python process exited as it started: {triton.last_words()}")
            if triton.serving and any(dispatcher.proxy_died for dispatcher in self._dispatchers):
                raise ServerError("Triton's Python process exited")

            offered = not triton.serving or self._problem() is None
            workspace.offer_models(offered)
            self._models_loaded = triton.serving and offered and all(connected)
            if self._models_loaded or not offered:
                self._ready_or_ended.set()
                load_deadline = time.monotonic() + LOAD_TIMEOUT_S
            elif time.monotonic() > load_deadline:
                raise ServerError(f"Triton did not load its models within {LOAD_TIMEOUT_S} s")
            pause = _HEALTH_CHECK_INTERVAL_S if triton.serving else _START_CHECK_INTERVAL_S
            await asyncio.wait([stop_requested], timeout=pause)


def _check_shared_memory(models: int) -> None:
    needed = models * MIN_SHARED_MEMORY_PER_MODEL
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    if free < needed:
        raise ServerError(
            f"Triton needs {needed >> 20} MiB in {SHARED_MEMORY}, which has {free >> 20} MiB free; "
            "in Docker, raise --shm-size"
        )
