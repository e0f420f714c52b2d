"""Runs the API on a thread of its own."""

import asyncio
import contextlib
import os
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from deploy.errors import ServerError
from deploy.health import Health
from deploy.http_server import BACKLOG, GRACE_S, BoundedServer, bounded_config
from deploy.metrics import Metrics
from deploy.openai.admin.folder import AdminFolder
from deploy.openai.admin.routes import AdminRoutes
from deploy.openai.cors import allow_origins
from deploy.openai.defaults import checked_defaults
from deploy.openai.errors import ApiError
from deploy.openai.gate import Exchange, Gate
from deploy.openai.routes import Routes
from deploy.served_models import ServedModel, ServedModels
from deploy.settings import LOOPBACK, check_admin, check_api_key
from engine import EngineError, InferenceEngine
from engine.coerce import as_float
from engine.errors import describe
from engine.params import MAX_TIMEOUT

# Two, so that one long prompt holds up no other. More would only take the GIL from the engine.
PREPARING_THREADS = 2


class OpenAIServer:
    """`model_names` are the names that the engine answers to. Port 0 takes a free one, which `port` then holds.

    The launcher passes `ServedModels` for `engine`, whose models have their own names, health, metrics and defaults.
    """

    def __init__(
        self,
        engine: InferenceEngine | ServedModels,
        *,
        model_names: Sequence[str] = ("llm",),
        address: str = LOOPBACK,
        port: int = 8080,
        api_key: str | None = None,
        request_timeout: float = 600.0,
        health: Health | None = None,
        metrics: Metrics | None = None,
        triton_problem: Callable[[], str | None] | None = None,
        cors_origins: Sequence[str] = (),
        use_generation_config: bool = False,
        admin_routes: bool = False,
        admin_folder: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(model_names, str) or not model_names:
            raise ValueError(f"model_names must be a non-empty list of names, got {model_names!r}")
        check_api_key(api_key)
        check_admin(admin_routes, admin_folder, api_key)
        request_timeout = as_float("request_timeout", request_timeout, 0, MAX_TIMEOUT)
        self.address = address
        self.port = port
        self.failure: ServerError | None = None
        self._exchanges: set[Exchange] = set()
        if isinstance(engine, ServedModels):
            self._models = engine
        else:
            health = health or Health(engine)
            defaults = checked_defaults(engine) if use_generation_config else {}
            lone = ServedModel(
                model_names[0], model_names, engine, health, metrics or Metrics(engine, health), defaults
            )
            self._models = ServedModels([lone])
        routes = Routes(self._models, request_timeout, triton_problem)
        self.app = routes.app()
        folder = None if admin_folder is None else AdminFolder(admin_folder)
        AdminRoutes(self._models, request_timeout, admin_routes, folder).add_to(self.app)
        self.app.add_middleware(Gate, api_key=api_key, exchanges=self._exchanges)
        allow_origins(self.app, cors_origins)
        config = bounded_config(self.app, request_timeout, lambda status, message: ApiError(status, message).body)
        self._uvicorn = _Uvicorn(config, self._exchanges)
        self._thread: threading.Thread | None = None

    @property
    def requests_in_flight(self) -> int:
        return len(self._exchanges)

    def start(self) -> None:
        """Returns once the server is listening, or raises `ServerError`."""
        if self._thread is not None:
            raise ServerError("this OpenAI server was started before; make a new one")
        # Worked out on first use, these would hold up the first requests.
        for model in (each for each in self._models.loaded if each.engine.task == "generate"):
            with contextlib.suppress(EngineError):  # completions do not need the template
                _ = model.engine.tokenizer.vocabulary(), model.engine.chat_template.description
        family = socket.AF_INET6 if ":" in self.address else socket.AF_INET
        try:
            listener = socket.create_server((self.address, self.port), family=family, backlog=BACKLOG)
        except (OSError, OverflowError) as error:
            raise ServerError(f"cannot listen for the OpenAI API on {self.address}:{self.port}: {error}") from None
        self.port = listener.getsockname()[1]
        self._thread = threading.Thread(target=self._run, args=(listener,), name="tideloop-openai", daemon=True)
        self._thread.start()
        self._uvicorn.settled.wait()
        if self.failure is not None:
            raise self.failure

    def stop(self) -> None:
        """Requests that are still open get an error. The engine stays usable."""
        if self._thread is not None:
            self._uvicorn.should_exit = True
            self._thread.join(5 * GRACE_S)

    def _run(self, listener: socket.socket) -> None:
        try:
            self._uvicorn.run([listener])
        except BaseException as error:  # uvicorn reports some failures through SystemExit
            self.failure = ServerError(f"the OpenAI server failed: {describe(error)}")
        finally:
            listener.close()
            self._uvicorn.settled.set()


class _Uvicorn(BoundedServer):
    def __init__(self, config: uvicorn.Config, exchanges: set[Exchange]) -> None:
        super().__init__(config)
        self.settled = threading.Event()  # it is listening, or never will be
        self._exchanges = exchanges

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(PREPARING_THREADS, "tideloop-openai"))
        await super().startup(sockets)
        self.settled.set()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for exchange in self._exchanges:
            exchange.interrupt()
        await super().shutdown(sockets)
