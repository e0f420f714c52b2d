"""Runs each request that a model's proxy forwards as a task of its own."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Callable
from pathlib import Path

from deploy.triton_server.proxy import channel
from triton_models.deployable import Call, NonBlockingModel, Tensors
from triton_models.errors import ErrorCode, TritonError

logger = logging.getLogger(__name__)
request_log = logging.getLogger("deploy.triton_server.requests")

# Triton announces no cancellation: each request in flight has to be asked about. The pause between
# rounds grows with their number, so that thousands of waiting requests do not take a core.
_MIN_CANCEL_CHECK_PAUSE_S = 0.25
_MAX_CANCEL_CHECK_PAUSE_S = 5.0
_CANCEL_CHECK_PAUSE_PER_REQUEST_S = 0.001
_HANG_UP_TIMEOUT_S = 2
_MAX_LOGGED_ID_CHARS = 128


class Dispatcher:
    """Our end of one model's socket. Lives on one event loop.

    New requests are refused while `problem` returns a reason. Each time that Triton loads the model, a new
    proxy connects, and the one before it may still be finishing its requests.
    """

    def __init__(self, model: NonBlockingModel, problem: Callable[[], str | None]) -> None:
        self.model = model
        self.proxy_died = False
        self._problem = problem
        self._listener: asyncio.Server | None = None
        self._connections: dict[_Connection, asyncio.Task[None]] = {}

    @property
    def connected(self) -> bool:
        return bool(self._connections)

    @property
    def requests_in_flight(self) -> int:
        """Any thread may ask."""
        return sum(len(connection.requests) for connection in list(self._connections))

    async def listen(self, socket_path: Path) -> None:
        with channel.short_address(socket_path) as address:
            self._listener = await asyncio.start_unix_server(self._accept, address)

    async def close(self) -> None:
        """Cancels the requests in flight. Returns when the proxy has failed them, and passed on earlier replies."""
        if self._listener is not None:
            self._listener.close()
        if tasks := list(self._connections.values()):
            for connection in self._connections:
                connection.hang_up()
            await asyncio.wait(tasks, timeout=_HANG_UP_TIMEOUT_S)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = _Connection(self.model, self._problem, writer)
        self._connections[connection] = asyncio.create_task(self._serve(connection, reader))

    async def _serve(self, connection: "_Connection", reader: asyncio.StreamReader) -> None:
        try:
            await connection.serve(reader)
        finally:
            self.proxy_died |= not connection.unloaded
            del self._connections[connection]


class _Connection:
    """One proxy, and its requests in flight."""

    def __init__(
        self, model: NonBlockingModel, problem: Callable[[], str | None], writer: asyncio.StreamWriter
    ) -> None:
        self.requests: dict[int, asyncio.Task[None]] = {}
        self.unloaded = False
        self._model = model
        self._problem = problem
        self._writer = writer
        self._open = True
        self._cancel_check: asyncio.TimerHandle | None = None

    async def serve(self, reader: asyncio.StreamReader) -> None:
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    (length,) = channel.LENGTH.unpack(await reader.readexactly(channel.LENGTH.size))
                    self._handle(channel.decode(await reader.readexactly(length)))
        finally:
            self.hang_up()
            self._writer.close()
            await asyncio.gather(*self.requests.values(), return_exceptions=True)

    def hang_up(self) -> None:
        if self._open:
            self._open = False
            for request in self.requests.values():
                request.cancel()
            with contextlib.suppress(OSError):
                self._writer.write_eof()

    def _handle(self, message: tuple) -> None:
        match message:
            case (channel.REQUEST, request_id, *call) if self._open:
                self.requests[request_id] = asyncio.create_task(self._answer(request_id, *call))
                if self._cancel_check is None:
                    self._schedule_cancel_check()
            case (channel.CANCELLED, request_ids):
                for request_id in request_ids:
                    if request := self.requests.pop(request_id, None):
                        request.cancel()
                self._schedule_cancel_check()
            case (channel.UNLOADED,):
                self.unloaded = True

    async def _answer(self, request_id: int, inputs: Tensors, parameters: str, client_id: str) -> None:
        began = time.monotonic()
        outcome = "OK"
        try:
            if problem := self._problem():
                raise TritonError(problem, ErrorCode.UNAVAILABLE)
            await self._relay(request_id, Call(inputs, _parse_parameters(parameters), client_id))
        except TritonError as error:
            outcome = error.code.value
            self._write(channel.ERROR, request_id, outcome, str(error))
        except (Exception, asyncio.CancelledError) as error:
            if self._open and request_id in self.requests and not self._writer.is_closing():
                logger.exception("A request to %s failed unexpectedly", self._model.name)
                outcome = ErrorCode.INTERNAL.value
                self._write(channel.ERROR, request_id, outcome, f"{type(error).__name__}: {error}")
            else:
                outcome = "CANCELLED"  # By us, and the proxy tells the client.
        finally:
            self.requests.pop(request_id, None)
        # Not the error's message, which may quote the prompt.
        logged_id = client_id[:_MAX_LOGGED_ID_CHARS] or f"#{request_id}"
        request_log.info("triton %s %s %.3f s id=%r", self._model.name, outcome, time.monotonic() - began, logged_id)

    async def _relay(self, request_id: int, call: Call) -> None:
        async with contextlib.aclosing(self._model.answer(call)) as replies:
            if not self._model.decoupled:
                self._write(channel.REPLY, request_id, await anext(replies))
                return
            async for reply in replies:
                self._write(channel.PART, request_id, reply)
                # The model is not asked for more until the proxy catches up, so a stream buffers one reply.
                await self._writer.drain()
                # `drain` returns at once while there is room, and the other requests need their turn.
                await asyncio.sleep(0)
        # With no tensors: PyTriton's client drops those of a final response.
        self._write(channel.REPLY, request_id, None)

    def _write(self, *message: object) -> None:
        if self._open and not self._writer.is_closing():
            self._writer.write(channel.encode(*message))

    def _schedule_cancel_check(self) -> None:
        pause = len(self.requests) * _CANCEL_CHECK_PAUSE_PER_REQUEST_S
        pause = min(max(pause, _MIN_CANCEL_CHECK_PAUSE_S), _MAX_CANCEL_CHECK_PAUSE_S)
        self._cancel_check = asyncio.get_running_loop().call_later(pause, self._check_for_cancels)

    def _check_for_cancels(self) -> None:
        if self.requests:
            self._write(channel.FIND_CANCELLED)
        else:
            self._cancel_check = None


def _parse_parameters(text: str) -> dict[str, object]:
    try:
        return json.loads(text or "{}")
    except ValueError as error:
        raise TritonError(f"the request's parameters cannot be read: {error}") from None
