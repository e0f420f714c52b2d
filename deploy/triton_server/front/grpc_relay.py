"""Triton's gRPC port: checks each request, and passes the messages on as bytes."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

import grpc
from google.protobuf import json_format
from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import UInt32Value
from grpc.aio import ServicerContext as Context
from tritonclient.grpc import service_pb2 as messages

from deploy.errors import ServerError
from deploy.http_server import GRACE_S, raise_open_file_limit
from deploy.settings import TRITON_KEY_HEADER, Listener
from deploy.triton_server.calls import TAG, ClientCall
from deploy.triton_server.front import bodies, checks
from deploy.triton_server.front.gate import Access, Gate, HeldBytes, Refusal
from deploy.triton_server.front.grpc_stream import MAX_MESSAGE_CHARS, StreamClient
from deploy.triton_server.statistics import correct_route

T = TypeVar("T")

_SERVICE = "/inference.GRPCInferenceService/"
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"
_OPEN_METHODS = ("ServerLive", "ServerReady", "ServerMetadata", "ModelReady", "ModelMetadata", "ModelConfig")
# Triton's other methods are for administration.
_ACCESS = {
    **dict.fromkeys((*_OPEN_METHODS, "ModelStatistics", "Check"), Access.OPEN),
    **dict.fromkeys(("ModelInfer", "ModelStreamInfer"), Access.INFERENCE),
    **dict.fromkeys(("RepositoryModelLoad", "RepositoryModelUnload"), Access.MODEL_CONTROL),
}
_SERVING, _NOT_SERVING = 1, 2
_KEY = f"triton-grpc-protocol-{TRITON_KEY_HEADER}"
_FORWARDED_METADATA = ("traceparent", "tracestate")
_CODE_OF_STATUS = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}
_SHARE_OF_OPEN_FILES = 0.1


def grpc_server(gate: Gate, listener: Listener) -> grpc.aio.Server:
    calls = 2 * gate.settings.max_requests_in_flight * len(gate.dispatcher.models) + 1000
    options = {
        "grpc.max_receive_message_length": gate.settings.max_request_bytes,
        "grpc.max_allowed_incoming_connections": int(_SHARE_OF_OPEN_FILES * raise_open_file_limit()),
        "grpc.so_reuseport": False,
        # Or a burst of more than a thousand calls would have some cancelled before we see them.
        "grpc.server.max_pending_requests": calls,
        "grpc.server.max_pending_requests_hard_limit": calls,
    }
    server = grpc.aio.server(handlers=[_Relay(gate)], options=list(options.items()), maximum_concurrent_rpcs=calls)
    try:
        server.add_insecure_port(f"{listener.ip}:{listener.port}")
    except RuntimeError:
        raise ServerError(f"cannot listen for gRPC on {listener.address}:{listener.port}") from None
    return server


class _Relay(grpc.GenericRpcHandler):
    """No call to Triton is ever cancelled, since Triton 2.51 can crash when a cancel races with a reply.

    When a client leaves, the dispatcher ends its requests, and Triton's replies are read and dropped.
    """

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._tasks: set[asyncio.Future[Any]] = set()
        # Each method takes its requests as a stream, so that the key is checked before any is read.
        self._handlers = {
            method: grpc.stream_unary_rpc_method_handler(partial(self._serve, self._unary, method))
            for method in (_HEALTH_CHECK, *(_SERVICE + name for name in _method_names()))
        }
        method = _SERVICE + "ModelStreamInfer"
        self._handlers[method] = grpc.stream_stream_rpc_method_handler(partial(self._serve, self._stream, method))

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        return self._handlers.get(details.method)

    async def _serve(self, relay: Callable[..., Awaitable[Any]], method: str, _requests: Any, context: Context) -> Any:
        sent = dict(context.invocation_metadata() or ())
        access = _ACCESS.get(method.rpartition("/")[2], Access.ADMIN)
        try:
            key_refusal = f"This protocol is restricted, expecting header '{_KEY}'"
            self._gate.check_access(access, str(sent.get(_KEY, "")), key_refusal)
            return await relay(method, [(name, sent[name]) for name in _FORWARDED_METADATA if name in sent], context)
        except Refusal as refusal:
            code, message = _CODE_OF_STATUS[refusal.status], str(refusal)
        except grpc.aio.AioRpcError as error:
            code, message = error.code(), error.details() or ""
            self._gate.supervisor.notice_error(message)
            if self._is_triton_lost():
                code, message = grpc.StatusCode.UNAVAILABLE, str(self._gate.triton_lost())
        return await context.abort(code, message[:MAX_MESSAGE_CHARS])

    async def _unary(self, method: str, metadata: list[tuple[str, Any]], context: Context) -> bytes:
        name, timeout = method.rpartition("/")[2], self._gate.settings.request_timeout + GRACE_S
        request = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                request = await context.read()
        if not isinstance(request, bytes):
            raise Refusal("the call has no request")
        if name != "ModelInfer" and len(request) > bodies.SMALL_BODY_BYTES:
            raise Refusal(f"a {name} request may have at most {bodies.SMALL_BODY_BYTES} bytes")
        if (health := self._health(name, request)) is not None:
            return health.SerializeToString()

        async def forward(*tag: tuple[str, str]) -> bytes:
            return await self._gate.triton().grpc.unary_unary(method)(request, metadata=[*metadata, *tag])

        with self._gate.holding() as held:
            held.add(len(request))
            if name != "ModelInfer":
                reply = await self._to_its_end(forward())
                return self._corrected_statistics(reply) if name == "ModelStatistics" else reply
            with self._gate.dispatcher.calls.open() as call:
                await self._admit(await self._read(request), len(request), call)
                return await self._to_its_end(forward((TAG, call.tag)))

    def _health(self, method_name: str, request: bytes) -> Message | None:
        match method_name:
            case "ServerLive":
                return messages.ServerLiveResponse(live=True)
            case "ServerReady":
                return messages.ServerReadyResponse(ready=self._gate.unready_reason() is None)
            case "ModelReady":
                model = bodies.read_protobuf(messages.ModelReadyRequest, request, len(request))
                return messages.ModelReadyResponse(ready=self._gate.unready_reason(model.name, model.version) is None)
            case "Check":  # gRPC's own health check, whose reply is a number in the first field
                return UInt32Value(value=_NOT_SERVING if self._gate.unready_reason() else _SERVING)
        return None

    async def _stream(self, method: str, metadata: list[tuple[str, Any]], context: Context) -> None:
        with self._gate.dispatcher.calls.open(streams=True, many_requests=True) as call, self._gate.holding() as held:
            call.on_success = held.release_one
            client = StreamClient(context, call, self._gate.settings.request_timeout)
            forwarding = self._forward_stream(method, [*metadata, (TAG, call.tag)], client, held)
            relayed: asyncio.Future[Any] = self._to_its_end(forwarding)
            try:
                await asyncio.wait([relayed, client.failure], return_when=asyncio.FIRST_COMPLETED)
                if not client.failure.done():
                    return await relayed
            finally:
                relayed.cancel()
        return await context.abort(*client.failure.result())

    async def _forward_stream(
        self, method: str, metadata: list[tuple[str, Any]], client: StreamClient, held: HeldBytes
    ) -> None:
        """Only decoupled models are called on a stream: Triton 2.51 crashes if its streams carry both kinds."""
        stream = None
        answers: asyncio.Queue[Awaitable[bytes] | None] = asyncio.Queue()  # bounded by `held`

        async def in_order() -> AsyncIterator[bytes]:
            while (answer := await answers.get()) is not None:
                yield await answer

        try:
            async with asyncio.TaskGroup() as readers:
                readers.create_task(self._pass_back(in_order(), client, held))
                async for data, request in self._admitted_requests(client, held):
                    if not self._gate.model(request.model_name).decoupled:
                        answers.put_nowait(self._to_its_end(self._only_reply(data, request.id, metadata)))
                        continue
                    if stream is None:
                        stream = self._gate.triton().grpc.stream_stream(method)(metadata=metadata)
                        readers.create_task(self._pass_back(stream, client, held))
                    with contextlib.suppress(asyncio.InvalidStateError):  # its reader raises the cause
                        await stream.write(data)
                answers.put_nowait(None)
                if stream is not None:
                    await stream.done_writing()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _only_reply(self, data: bytes, request_id: str, metadata: list[tuple[str, Any]]) -> bytes:
        """From a unary call, in the form that it has on a stream."""
        try:
            answer = await self._gate.triton().grpc.unary_unary(_SERVICE + "ModelInfer")(data, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            if self._is_triton_lost():
                raise
            return _last_reply(request_id, error=error.details() or error.code().name)
        return _last_reply(request_id, answer)

    def _is_triton_lost(self) -> bool:
        supervisor = self._gate.supervisor
        return not supervisor.running or supervisor.upstream.grpc.get_state() is not grpc.ChannelConnectivity.READY

    async def _admitted_requests(self, client: StreamClient, held: HeldBytes) -> AsyncIterator[tuple[bytes, Any]]:
        """Each as it was sent, and parsed."""
        while (data := await client.next_request()) is not None:
            request = messages.ModelInferRequest()
            try:
                await self._admit(request := await self._read(data), len(data), client.call)
                if client.call.ended:
                    return
                held.add(len(data))
            except Refusal as refusal:  # as in Triton, the stream's other requests go on
                reply = _last_reply(request.id, error=str(refusal))
                await client.deliver(reply, str(refusal), _CODE_OF_STATUS[refusal.status])
            else:
                yield data, request

    async def _pass_back(self, replies: AsyncIterable[bytes], client: StreamClient, held: HeldBytes) -> None:
        async for reply in replies:
            if error := messages.ModelStreamInferResponse.FromString(reply).error_message:
                self._gate.supervisor.notice_error(error)
                held.release_one()
            await client.deliver(reply, error)
            client.call.count_delivered(1)

    async def _read(self, data: bytes) -> messages.ModelInferRequest:
        read = partial(bodies.read_protobuf, messages.ModelInferRequest, data, self._gate.settings.max_request_bytes)
        return await asyncio.to_thread(read) if len(data) > bodies.SMALL_BODY_BYTES else read()

    async def _admit(self, request: messages.ModelInferRequest, size: int, call: ClientCall) -> None:
        # Triton would answer for another version as for a model that is not decoupled.
        model = self._gate.model(request.model_name, request.model_version)
        checks.check_counts(inputs=request.inputs, outputs=request.outputs, parameters=request.parameters)
        tensors = [
            checks.DeclaredTensor(each.name, each.datatype, list(each.shape), "shared_memory_region" in each.parameters)
            for each in request.inputs
        ]
        checks.check_tensors(tensors, size, model.batched)
        outputs = [(each.name, each.parameters) for each in request.outputs]
        call.classified_outputs |= checks.classified_outputs(outputs, model)
        await self._gate.admit(model.name)

    def _corrected_statistics(self, reply: bytes) -> bytes:
        tritons = json_format.MessageToDict(
            messages.ModelStatisticsResponse.FromString(reply), preserving_proto_field_name=True
        )
        corrected = correct_route(tritons, self._gate.dispatcher.statistics)
        return json_format.ParseDict(corrected, messages.ModelStatisticsResponse()).SerializeToString()

    def _to_its_end(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        """The work goes on when the caller is cancelled."""
        self._tasks.add(task := asyncio.create_task(work))
        shielded = asyncio.shield(task)
        task.add_done_callback(self._forget)
        shielded.add_done_callback(self._forget)
        return shielded

    def _forget(self, task: asyncio.Future[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # or asyncio would log each error whose client has left, or has had an earlier one


def _last_reply(request_id: str, answer: bytes = b"", error: str = "") -> bytes:
    reply = messages.ModelStreamInferResponse(error_message=error)
    reply.infer_response.MergeFromString(answer)
    reply.infer_response.id = request_id
    reply.infer_response.parameters["triton_final_response"].bool_param = True
    return reply.SerializeToString()


def _method_names() -> list[str]:
    return list(messages.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name)
