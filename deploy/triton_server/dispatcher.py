"""Runs each request that a proxy forwards as a task of its own."""

import asyncio
import contextlib
import json
import logging
import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from deploy.log_limit import rate_limited
from deploy.settings import TritonSettings
from deploy.triton_server.calls import TAG, ClientCall, ClientCalls
from deploy.triton_server.proxy import channel
from deploy.triton_server.statistics import ModelStatistics
from triton_models.deployable import Call, NonBlockingModel, Tensors
from triton_models.errors import ErrorCode, TritonError

logger = rate_limited(__name__)
request_log = logging.getLogger("deploy.triton_server.requests")

_CANCELLED = "CANCELLED"
_MAX_LOGGED_ID_CHARS = 128
# The engine's own error, which names the prompt, comes first.
_TIMEOUT_MARGIN_S = 1


class Dispatcher:
    """Our end of the proxies' socket. It lives on one event loop, and outlasts restarts of Triton."""

    def __init__(self, models: Sequence[NonBlockingModel], settings: TritonSettings) -> None:
        self.models = {model.name: model for model in models}
        self.settings = settings
        self.calls = ClientCalls()
        self.statistics = {name: ModelStatistics() for name in self.models}
        self.proxies: dict[str, Proxy] = {}

    async def serve_proxy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
            _, name = await _read(reader)
            self.proxies[name] = proxy = Proxy(self, self.models[name], writer)
            try:
                while True:
                    proxy.handle(await _read(reader))
            finally:
                if self.proxies.get(name) is proxy:
                    del self.proxies[name]
                proxy.close()


class Proxy:
    """One model's connection, and its requests in flight."""

    def __init__(self, dispatcher: Dispatcher, model: NonBlockingModel, writer: asyncio.StreamWriter) -> None:
        self._settings = dispatcher.settings
        self._calls = dispatcher.calls
        self._statistics = dispatcher.statistics[model.name]
        self._model = model
        self._writer = writer
        self._requests: set[asyncio.Task[None]] = set()
        self._pings: deque[asyncio.Event] = deque()

    async def ping(self) -> None:
        """Returns when the proxy has answered, or has gone."""
        self._pings.append(answered := asyncio.Event())
        self._write(channel.PING)
        await answered.wait()

    def handle(self, message: tuple) -> None:
        match message:
            case (channel.BATCH, requests):
                self._statistics.executions += 1
                for request in requests:
                    self._requests.add(task := asyncio.create_task(self._answer(*request)))
                    task.add_done_callback(self._requests.discard)
            case (channel.PONG,):
                self._pings.popleft().set()

    def close(self) -> None:
        self._writer.close()
        for request in self._requests:
            request.cancel()
        for ping in self._pings:
            ping.set()

    async def _answer(self, request_id: int, inputs: Tensors, parameters_json: str, client_id: str) -> None:
        arrival = began = time.monotonic_ns()
        task, client, outcome = asyncio.current_task(), None, "OK"
        assert task is not None
        try:
            parameters = _parse_parameters(parameters_json)
            client = self._calls.get(str(parameters.pop(TAG, "")))
            if client is None or client.ended:
                raise asyncio.CancelledError
            arrival = client.arrival_ns or began
            client.requests.add(task)
            client.dispatched = True
            await self._relay(request_id, Call(inputs, parameters, client_id), client)
            client.on_success()
        except TritonError as error:
            outcome, message = error.code.value, str(error)
        except (Exception, asyncio.CancelledError) as error:
            # A stream can notice that the proxy has gone before `close` cancels it.
            if client is None or client.ended or task.cancelling() or self._writer.is_closing():
                outcome, message = _CANCELLED, "the request was cancelled"
            else:
                logger.exception("A request to %s failed unexpectedly", self._model.name)
                outcome, message = ErrorCode.INTERNAL.value, f"{type(error).__name__}: {error}"
        if client is not None:
            client.requests.discard(task)
            if outcome != "OK":
                client.first_error = client.first_error or (outcome, message)
        if outcome != "OK":
            self._write(channel.ERROR, request_id, outcome, message, to=client)

        compute_ns = time.monotonic_ns() - began
        rows = len(next(iter(inputs.values()))) if self._model.batched else 1
        self._statistics.record(outcome, rows, began - arrival, compute_ns)
        # Not the error's message, which may quote the prompt.
        logged_id = client_id[:_MAX_LOGGED_ID_CHARS] or f"#{request_id}"
        request_log.info("triton %s %s %.3f s id=%r", self._model.name, outcome, compute_ns / 1e9, logged_id)

    async def _relay(self, request_id: int, call: Call, client: ClientCall) -> None:
        limit, seconds = self._settings.max_requests_in_flight, self._settings.request_timeout
        if len(self._requests) > limit:
            message = f"the server is at its limit of {limit} requests in flight; retry later"
            raise TritonError(message, ErrorCode.UNAVAILABLE)
        timeout = asyncio.timeout(seconds + _TIMEOUT_MARGIN_S)
        try:
            async with timeout, contextlib.aclosing(self._model.answer(call)) as replies:
                if not self._model.decoupled:
                    self._write(channel.REPLY, request_id, _classifiable(await anext(replies), client), to=client)
                    return
                async for reply in replies:
                    self._write(channel.PART, request_id, _classifiable(reply, client), to=client)
                    # The model is not asked for more while the client or the proxy is behind.
                    await client.wait_for_reader()
                    await self._writer.drain()
                    # Both return at once while there is room, and the other requests need their turn.
                    await asyncio.sleep(0)
        except TimeoutError:
            if not timeout.expired():
                raise
            raise TritonError(f"the request took longer than {seconds:g} s", ErrorCode.UNAVAILABLE) from None
        # With no tensors: PyTriton's client drops those of a final response.
        self._write(channel.REPLY, request_id, None)

    def _write(self, *message: object, to: ClientCall | None = None) -> None:
        if not self._writer.is_closing():
            self._writer.write(channel.encode(*message))
            if to is not None:
                to.count_reply()


def _classifiable(reply: Tensors, client: ClientCall) -> Tensors:
    for name in client.classified_outputs & reply.keys():
        if (output := np.asarray(reply[name])).size == 0 or output.dtype.kind in "OSU":  # Triton would divide by zero
            raise TritonError(f"classification needs numbers, and the output {name} has none")
    return reply


async def _read(reader: asyncio.StreamReader) -> tuple:
    (length,) = channel.LENGTH.unpack(await reader.readexactly(channel.LENGTH.size))
    return channel.decode(await reader.readexactly(length))


def _parse_parameters(text: str) -> dict[str, object]:
    try:
        return json.loads(text or "{}")
    except ValueError as error:
        raise TritonError(f"the request's parameters cannot be read: {error}") from None
