"""Binds the models through `Triton.bind`, which writes their repository. PyTriton also makes the command line."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from pytriton.model_config import DynamicBatcher, ModelConfig, QueuePolicy
from pytriton.triton import TritonConfig

from deploy.settings import TritonSettings
from deploy.triton_server.calls import TAG
from deploy.triton_server.workspace import GRPC_SOCKET, HTTP_SOCKET, METRICS_SOCKET, Workspace
from triton_models.calling import BoundFunction, MergedCalls
from triton_models.deployable import NonBlockingModel
from triton_models.pytriton_internals import TritonWithProxy

_PROXY_FILES = [Path(__file__).parent / "proxy" / name for name in ("model.py", "channel.py")]


def bind_models(models: Iterable[NonBlockingModel], settings: TritonSettings, workspace: Workspace) -> list[str]:
    """Returns the command that serves them, when run in the workspace."""
    triton = TritonWithProxy(_triton_config(settings), workspace.path, _PROXY_FILES)
    for model in models:
        triton.bind(
            model_name=model.name,
            model_version=settings.triton_model_version,
            # PyTriton sets an attribute on the callable, or on the owner of a method.
            infer_func=model.answer.function if isinstance(model.answer, BoundFunction) else partial(model.answer),
            inputs=model.inputs,
            outputs=model.outputs,
            config=_model_config(model, settings),
        )
    return triton.command(workspace.backends, workspace.shared_memory_prefix)


def _triton_config(settings: TritonSettings) -> TritonConfig:
    grpc_socket, _, grpc_port = GRPC_SOCKET.partition(":")
    return TritonConfig(
        allow_http=True,  # even when clients get none, as the supervisor probes it
        http_address=f"unix:{HTTP_SOCKET}",
        http_header_forward_pattern=TAG,
        allow_grpc=settings.grpc_port is not None,
        grpc_address=f"unix:{grpc_socket}",
        grpc_port=int(grpc_port),
        grpc_header_forward_pattern=TAG,
        allow_metrics=settings.metrics_port is not None,
        metrics_address=f"unix:{METRICS_SOCKET}",
        allow_vertex_ai=False,
        log_verbose=settings.log_verbose,
    )


def _model_config(model: NonBlockingModel, settings: TritonSettings) -> ModelConfig:
    # The engine batches across calls by itself, so only a plain deployable gets Triton's batcher.
    batcher = DynamicBatcher(default_queue_policy=QueuePolicy(max_queue_size=settings.max_requests_in_flight))
    return ModelConfig(
        batching=model.batched,
        max_batch_size=model.max_batch_size or settings.max_batch_size,
        batcher=batcher if isinstance(model.answer, MergedCalls) else None,
        decoupled=model.decoupled,
    )
