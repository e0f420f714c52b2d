"""NeMo's `DeployPyTriton`, on a Triton server whose requests overlap."""

import contextlib

from deploy.errors import ServerError
from deploy.settings import LOOPBACK, Endpoints, check_model_name
from deploy.triton_server.server import TritonServer
from triton_models import NonBlockingDeployable


class DeployPyTriton:
    """Serves a deployable through Triton: call `deploy()`, then `serve()` or `run()`.

    `max_batch_size` is the most rows that one request may have. Triton's Prometheus metrics are off
    unless `metrics_port` is given. Any thread may call any method.
    """

    def __init__(
        self,
        triton_model_name: str,
        triton_model_version: int = 1,
        model: NonBlockingDeployable | None = None,
        max_batch_size: int = 128,
        http_port: int = 8000,
        grpc_port: int = 8001,
        address: str = LOOPBACK,
        allow_grpc: bool = True,
        allow_http: bool = True,
        *,
        pytriton_log_verbose: int = 0,
        metrics_port: int | None = None,
        max_requests_in_flight: int = 20_000,
    ) -> None:
        if not isinstance(model, NonBlockingDeployable):
            raise TypeError(f"model must be a NonBlockingDeployable, such as LLMDeployable, got {model!r}")
        check_model_name(triton_model_name)
        for name, value in (
            ("triton_model_version", triton_model_version),
            ("max_batch_size", max_batch_size),
            ("max_requests_in_flight", max_requests_in_flight),
        ):
            if value < 1:
                raise ValueError(f"{name} must be at least 1, got {value}")
        self.model = model
        self.triton_model_name = triton_model_name
        self.triton_model_version = triton_model_version
        self.max_batch_size = max_batch_size
        self.endpoints = Endpoints(
            address, http_port if allow_http else None, grpc_port if allow_grpc else None, metrics_port
        )
        self._log_verbose = pytriton_log_verbose
        self._max_requests_in_flight = max_requests_in_flight
        self._server: TritonServer | None = None

    def deploy(self) -> None:
        """Binds the model. Raises `ServerError` if a port is taken."""
        self.endpoints.check_free()
        self._server = TritonServer(
            self.model.non_blocking_models(self.triton_model_name),
            self.endpoints,
            max_batch_size=self.max_batch_size,
            max_requests_in_flight=self._max_requests_in_flight,
            model_version=self.triton_model_version,
            log_verbose=self._log_verbose,
            failure=lambda: self.model.failure,
        )

    def run(self) -> None:
        """Starts Triton and returns once it answers requests."""
        self._deployed_server().start()

    def serve(self) -> None:
        """Serves until `stop()` or Ctrl-C. Raises `ServerError` if Triton or the engine fails."""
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
