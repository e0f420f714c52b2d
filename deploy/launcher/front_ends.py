"""The launcher's two servers on one engine: Triton, where it is installed, and the OpenAI API."""

import argparse
import importlib
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from deploy.errors import ServerError
from deploy.health import Health
from deploy.metrics import Metrics
from engine import InferenceEngine
from engine.errors import describe

if TYPE_CHECKING:
    from deploy.openai import OpenAIServer
    from deploy.triton_server.deploy_pytriton import DeployPyTriton

logger = logging.getLogger(__name__)


class FrontEnds:
    """Both answer requests by the time that this is built."""

    def __init__(self, engine: InferenceEngine, flags: argparse.Namespace) -> None:
        self._engine = engine
        self.health = Health(engine, flags.stall_timeout)
        metrics = Metrics(engine, self.health)
        self.triton = _deploy_triton(engine, flags, self.health, metrics) if _has_pytriton() else None
        try:
            # Triton starts in other processes while this one imports.
            with ThreadPoolExecutor() as threads:
                starting = threads.submit(self.triton.run) if self.triton else None
                try:
                    self._openai = self._openai_server(flags, metrics)
                except ValueError as error:  # such as a generation_config.json that cannot be used
                    raise ServerError(str(error)) from error
            if starting is not None:
                starting.result()
                self.health.server_outage = self._triton_problem
            # Last, because its ready route answers for both.
            self._openai.start()
        except BaseException:
            if self.triton is not None:
                self.triton.stop()
            raise

    @property
    def requests_in_flight(self) -> int:
        return self._openai.requests_in_flight + (self.triton.requests_in_flight if self.triton else 0)

    def check(self) -> None:
        """Raises `ServerError` if a part has failed for good."""
        for part, failure in (("the model", self._engine.failure), ("the OpenAI API", self._openai.failure)):
            if failure is not None:
                raise ServerError(f"{part} can no longer serve: {failure}")
        if self.triton is not None and self.triton.failure is not None:
            raise self.triton.failure

    def stop(self) -> None:
        """Fails the requests in flight."""
        self.health.draining = True
        with ThreadPoolExecutor() as threads:
            stopping = [threads.submit(server.stop) for server in (self._openai, self.triton) if server is not None]
        for server in stopping:
            server.result()

    def _openai_server(self, flags: argparse.Namespace, metrics: Metrics) -> "OpenAIServer":
        from deploy.openai import OpenAIServer

        return OpenAIServer(
            self._engine,
            model_names=(*flags.served_model_name, flags.triton_model_name, flags.hf_model_id_path),
            address=flags.server_address,
            port=flags.server_port,
            api_key=flags.api_key,
            request_timeout=flags.request_timeout,
            health=self.health,
            metrics=metrics,
            triton_problem=self._triton_problem,
            cors_origins=flags.cors_origins,
            use_generation_config=flags.generation_config == "auto",
        )

    def _triton_problem(self) -> str | None:
        if self.triton is None:
            return "PyTriton is not installed"
        return self.triton.outage


def _has_pytriton() -> bool:
    try:
        importlib.import_module("pytriton")
    except ImportError as error:
        logger.warning(
            "Serving the OpenAI API alone, because PyTriton cannot be imported (%s). Triton needs the package "
            "nvidia-pytriton==0.7.0, which exists for Linux with glibc 2.35 or later and Python up to 3.12.",
            describe(error),
        )
        return False
    return True


def _deploy_triton(
    engine: InferenceEngine, flags: argparse.Namespace, health: Health, metrics: Metrics
) -> "DeployPyTriton":
    from deploy.triton_server.deploy_pytriton import DeployPyTriton
    from triton_models import LLMDeployable

    server = DeployPyTriton(
        model=LLMDeployable(engine, request_timeout=flags.request_timeout, primary_format=flags.primary_format),
        triton_model_name=flags.triton_model_name,
        triton_model_version=flags.triton_model_version,
        max_batch_size=engine.max_batch_size,
        address=flags.triton_http_address,
        http_port=flags.triton_port,
        grpc_port=flags.grpc_port,
        metrics_port=flags.metrics_port,
        api_key=flags.api_key,
        # Above what the engine holds, so that the limit that clients meet is the one the user set.
        max_requests_in_flight=2
        * (flags.max_queued_requests + engine.max_batch_size * engine.config.data_parallel_size),
        max_request_bytes=flags.max_request_bytes,
        admin_routes=flags.triton_admin_routes,
        pytriton_log_verbose=int(flags.debug_mode),
        health=health,
        metrics=metrics,
    )
    server.deploy()
    return server
