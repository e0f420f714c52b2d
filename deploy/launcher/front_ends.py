"""The launcher's two servers on its models: Triton, where it is installed, and the OpenAI API."""

import argparse
import dataclasses
import importlib
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from deploy.errors import ServerError
from deploy.launcher.model_flags import models_of, triton_names
from deploy.served_models import FailedModel, ServedModel, ServedModels
from deploy.settings import TritonSettings
from engine import InferenceEngine
from engine.errors import describe

if TYPE_CHECKING:
    from deploy.openai import OpenAIServer
    from deploy.triton_server.server import TritonServer
    from triton_models import NonBlockingModel

logger = logging.getLogger(__name__)


class FrontEnds:
    """Both answer requests by the time that this is built."""

    def __init__(self, models: ServedModels, flags: argparse.Namespace) -> None:
        self.models = models
        self._by_triton_name: dict[str, ServedModel | FailedModel] = {}
        self.triton = self._triton_server(flags) if _has_pytriton() else None
        try:
            # Triton starts in other processes while this one imports.
            with ThreadPoolExecutor() as threads:
                starting = threads.submit(self.triton.start) if self.triton else None
                self._openai = self._openai_server(flags)
            if starting is not None:
                starting.result()
                for model in models.loaded:
                    model.health.server_outage = self._triton_problem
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
        for part, failure in (("the model", self.models.failure()), ("the OpenAI API", self._openai.failure)):
            if failure is not None:
                raise ServerError(f"{part} can no longer serve: {failure}")
        if self.triton is not None and self.triton.error is not None:
            raise self.triton.error

    def stop(self) -> None:
        """Fails the requests in flight."""
        self.models.drain()
        with ThreadPoolExecutor() as threads:
            stopping = [threads.submit(server.stop) for server in (self._openai, self.triton) if server is not None]
        for server in stopping:
            server.result()

    def triton_names(self, model: ServedModel) -> list[str]:
        return [name for name, owner in self._by_triton_name.items() if owner is model]

    def _openai_server(self, flags: argparse.Namespace) -> "OpenAIServer":
        from deploy.openai import OpenAIServer

        return OpenAIServer(
            self.models,
            address=flags.server_address,
            port=flags.server_port,
            api_key=flags.api_key,
            request_timeout=flags.request_timeout,
            triton_problem=self._triton_problem,
            cors_origins=flags.cors_origins,
            admin_routes=flags.admin_routes,
            admin_folder=flags.admin_folder,
        )

    def _triton_server(self, flags: argparse.Namespace) -> "TritonServer":
        from deploy.triton_server.server import TritonServer

        bound: list[NonBlockingModel] = []
        absent: list[str] = []
        for model, own in zip(self.models, models_of(flags), strict=True):
            if isinstance(model, ServedModel):
                bound += (offered := _triton_models(model.engine, own))
                names = [each.name for each in offered]
            else:
                absent += (names := triton_names(own))
            self._by_triton_name |= dict.fromkeys(names, model)
        return TritonServer(
            bound,
            _triton_settings(flags, [model.engine for model in self.models.loaded]),
            failure=self.models.failure,
            problem=lambda name: (self.models if name is None else self._by_triton_name[name]).problem(),
            render_metrics=self.models.render_metrics,
            absent=absent,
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


def _triton_models(engine: InferenceEngine, flags: argparse.Namespace) -> Sequence["NonBlockingModel"]:
    from triton_models import LLMDeployable, PoolingDeployable

    deployable = (
        LLMDeployable(engine, flags.request_timeout, flags.primary_format)
        if engine.task == "generate"
        else PoolingDeployable(engine, flags.request_timeout)
    )
    offered = deployable.non_blocking_models(flags.triton_model_name)
    return [dataclasses.replace(each, max_batch_size=engine.max_batch_size) for each in offered]


def _triton_settings(flags: argparse.Namespace, engines: Sequence[InferenceEngine]) -> TritonSettings:
    held = (each.config.max_queued_requests + each.max_batch_size * each.config.data_parallel_size for each in engines)
    try:
        return TritonSettings(
            address=flags.triton_http_address,
            http_port=flags.triton_port,
            grpc_port=flags.grpc_port,
            metrics_port=flags.metrics_port,
            triton_model_version=flags.triton_model_version,
            max_batch_size=max(each.max_batch_size for each in engines),
            # Above what an engine holds, so that the limit that clients meet is the one the user set.
            max_requests_in_flight=2 * max(held),
            max_request_bytes=flags.max_request_bytes,
            request_timeout=flags.request_timeout,
            admin_routes=flags.triton_admin_routes,
            log_verbose=int(flags.debug_mode),
            api_key=flags.api_key,
        )
    except ValueError as error:
        raise ServerError(str(error)) from None
