"""NeMo's `DeployPyTriton`, on a Triton server whose requests overlap."""

import contextlib
import logging

from deploy.errors import ServerError
from deploy.health import Health
from deploy.metrics import Metrics
from deploy.settings import LOOPBACK, MAX_REQUEST_BYTES, TritonSettings, check_model_name
from deploy.triton_server.server import TritonServer
from triton_models import ITritonDeployable, LLMDeployable, NonBlockingDeployable
from triton_models.calling import plain_model

logger = logging.getLogger(__name__)

_OTHER_MODE = "Override triton_infer_fn too, or pass streaming=True."
# For a deployable that is not a language model, which may take a batch of images and has no timeout of its own.
MAX_TENSOR_REQUEST_BYTES = 2**30
LONGEST_REQUEST_S = 86_400


class DeployPyTriton:
    """Serves a deployable through Triton: call `deploy()`, then `serve()` or `run()`.

    `max_batch_size` is the most rows that one request may have. With `streaming`, the model of this name
    streams its replies. `health` decides when the models are ready, and `metrics` joins Triton's own on
    `metrics_port`; an `LLMDeployable` gets both by default. `sibling_models=False` serves this name alone, and
    `admin_routes` opens Triton's shared memory, trace, logging and repository index. Any thread may call any method.
    """

    def __init__(
        self,
        triton_model_name: str,
        triton_model_version: int = 1,
        model: ITritonDeployable | None = None,
        max_batch_size: int = 128,
        http_port: int = 8000,
        grpc_port: int = 8001,
        address: str = LOOPBACK,
        allow_grpc: bool = True,
        allow_http: bool = True,
        streaming: bool = False,
        pytriton_log_verbose: int = 0,
        *,
        metrics_port: int | None = None,
        api_key: str | None = None,
        max_requests_in_flight: int = 20_000,
        health: Health | None = None,
        metrics: Metrics | None = None,
        max_request_bytes: int | None = None,
        admin_routes: bool = False,
        sibling_models: bool = True,
    ) -> None:
        check_model_name(triton_model_name)
        if max_request_bytes is None:
            max_request_bytes = MAX_REQUEST_BYTES if isinstance(model, LLMDeployable) else MAX_TENSOR_REQUEST_BYTES
        self._settings = TritonSettings(
            address=address,
            http_port=http_port if allow_http else None,
            grpc_port=grpc_port if allow_grpc else None,
            metrics_port=metrics_port,
            triton_model_version=triton_model_version,
            max_batch_size=max_batch_size,
            max_requests_in_flight=max_requests_in_flight,
            max_request_bytes=max_request_bytes,
            request_timeout=(isinstance(model, LLMDeployable) and model.request_timeout) or LONGEST_REQUEST_S,
            admin_routes=admin_routes,
            log_verbose=int(pytriton_log_verbose),
            api_key=api_key,
        )
        if model is None:
            raise TypeError("model must be an ITritonDeployable, got None")
        if isinstance(model, NonBlockingDeployable):
            offered = model.non_blocking_models(triton_model_name, streaming)
            self._models = [each for each in offered if sibling_models or each.name == triton_model_name]
        else:
            self._models = [plain_model(model, triton_model_name, streaming)]
        if isinstance(model, LLMDeployable):
            health = health or Health(model.engine)
            if metrics is None and metrics_port is not None:
                metrics = Metrics(model.engine, health)
        for each in self._models:
            if each.bypassed_overrides:
                logger.warning(
                    "The model %s does not go through %s's %s. %s",
                    *(each.name, type(model).__name__, " or ".join(each.bypassed_overrides)),
                    "Pass sibling_models=False to leave it out." if each.name != triton_model_name else _OTHER_MODE,
                )
        self.model = model
        self.triton_model_name = triton_model_name
        self.triton_model_version = triton_model_version
        self.max_batch_size = max_batch_size
        self.streaming = streaming
        self.model_names = [each.name for each in self._models]
        self._health = health
        self._metrics = metrics
        self._server: TritonServer | None = None

    @property
    def ready(self) -> bool:
        """Whether Triton is up, with every model loaded."""
        return self._server is not None and self._server.ready

    @property
    def outage(self) -> str | None:
        """Why Triton itself cannot answer, as while it is restarted; or None."""
        return "deploy() has not been called" if self._server is None else self._server.outage

    @property
    def failure(self) -> Exception | None:
        """Why the server ended without being stopped, or None."""
        return None if self._server is None else self._server.error

    @property
    def requests_in_flight(self) -> int:
        return 0 if self._server is None else self._server.requests_in_flight

    def deploy(self) -> None:
        """Binds the model. Raises `ServerError` if a port is taken."""
        self._settings.check_ports_free()
        self._server = TritonServer(
            self._models,
            self._settings,
            failure=lambda: self.model.failure if isinstance(self.model, NonBlockingDeployable) else None,
            problem=lambda _name: self._health.problem() if self._health else None,
            render_metrics=self._metrics.render if self._metrics else bytes,
        )

    def run(self) -> None:
        """Starts Triton and returns once it answers requests."""
        self._deployed_server().start()

    def serve(self) -> None:
        """Serves until `stop()` or Ctrl-C. Raises `ServerError` if the engine fails, or Triton keeps failing."""
        server = self._deployed_server()
        try:
            with contextlib.suppress(KeyboardInterrupt):
                server.start()
                server.wait()
        finally:
            server.stop()

    def stop(self) -> None:
        """Fails the requests in flight and ends Triton. The engine stays open."""
        if self._server is not None:
            self._server.stop()

    def _deployed_server(self) -> TritonServer:
        if self._server is None:
            raise ServerError("call deploy() before serve() or run()")
        return self._server
