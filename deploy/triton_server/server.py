"""The life cycle of one Triton server and the dispatchers behind it."""

import asyncio
import atexit
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from deploy.errors import ServerError
from deploy.settings import Endpoints
from deploy.triton_server.dispatcher import Dispatcher
from deploy.triton_server.process import TritonProcess
from deploy.triton_server.workspace import Workspace
from triton_models import NonBlockingModel

_START_TIMEOUT_S = 120
_START_CHECK_INTERVAL_S = 0.02
_HEALTH_CHECK_INTERVAL_S = 1.0


class TritonServer:
    """Serves models from a thread and event loop of its own, so any thread may start or stop it.

    It runs once. It ends by itself if Triton or a proxy dies, or when `failure` returns an exception.
    """

    def __init__(
        self,
        models: Sequence[NonBlockingModel],
        endpoints: Endpoints,
        *,
        max_batch_size: int,
        max_requests_in_flight: int,
        model_version: int = 1,
        log_verbose: int = 0,
        failure: Callable[[], BaseException | None] = lambda: None,
    ) -> None:
        self._dispatchers = [Dispatcher(model, lambda: None) for model in models]
        self._endpoints = endpoints
        self._max_batch_size = max_batch_size
        self._max_requests_in_flight = max_requests_in_flight
        self._model_version = model_version
        self._log_verbose = log_verbose
        self._failure = failure
        self._stop_requested: Future[None] = Future()
        self._ready_or_ended = threading.Event()
        self._ended = threading.Event()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="triton-server", daemon=True)

    def start(self) -> None:
        """Returns when requests are being answered. Raises `ServerError` if that cannot be."""
        if self._thread.ident is None:
            self._endpoints.check_free()
            atexit.register(self.stop)
            self._thread.start()
        elif self._ended.is_set() and self._error is None:
            raise ServerError("this server has been stopped; deploy a new one")
        self._ready_or_ended.wait()
        if self._error is not None:
            raise self._error

    def wait(self) -> None:
        """Returns when the server has been stopped. Raises `ServerError` if it ended by itself."""
        self._ended.wait()
        if self._error is not None:
            raise self._error

    def stop(self) -> None:
        """Fails the requests in flight, and returns once no process is left."""
        if self._thread.ident is not None:
            self._stop_requested.cancel()
            self._ended.wait()

    def _run(self) -> None:
        try:
            asyncio.run(self._serve())
        except OSError as error:
            self._error = ServerError(f"cannot run Triton: {error}")
        except Exception as error:
            self._error = error
        finally:
            atexit.unregister(self.stop)
            self._ended.set()
            self._ready_or_ended.set()

    async def _serve(self) -> None:
        async with contextlib.AsyncExitStack() as cleanup:
            workspace = Workspace()
            cleanup.callback(workspace.remove)
            for dispatcher in self._dispatchers:
                socket_path = workspace.add_proxy(
                    dispatcher.model,
                    version=self._model_version,
                    max_batch_size=self._max_batch_size,
                    max_requests_in_flight=self._max_requests_in_flight,
                )
                cleanup.push_async_callback(dispatcher.close)
                await dispatcher.listen(socket_path)

            triton = TritonProcess(workspace, self._endpoints, self._log_verbose)
            try:
                await self._supervise(triton)
            finally:
                triton_exited = triton.has_exited()
                triton.mark_stopping()
                # Hang up first, so that clients get an error while Triton can still send one.
                for dispatcher in self._dispatchers:
                    await dispatcher.close()
                await triton.stop()
                if triton_exited:
                    self._error = ServerError(triton.describe_exit())

    async def _supervise(self, triton: TritonProcess) -> None:
        """Returns on a request to stop or when Triton exits, and raises on any other trouble."""
        stop_requested = asyncio.wrap_future(self._stop_requested)
        start_deadline = time.monotonic() + _START_TIMEOUT_S
        while not stop_requested.done() and not triton.has_exited():
            if failure := self._failure():
                raise ServerError(f"the model can no longer serve: {failure}") from failure
            if self._ready_or_ended.is_set():
                if any(dispatcher.proxy_died for dispatcher in self._dispatchers):
                    raise ServerError("Triton's Python process exited")
            elif self._endpoints.all_listening():
                triton.mark_ready()
                self._ready_or_ended.set()
            elif time.monotonic() > start_deadline:
                raise ServerError(f"Triton did not start within {_START_TIMEOUT_S} s")
            ready = self._ready_or_ended.is_set()
            await asyncio.wait([stop_requested], timeout=_HEALTH_CHECK_INTERVAL_S if ready else _START_CHECK_INTERVAL_S)
