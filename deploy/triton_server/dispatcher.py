"""Runs each request that a model's proxy forwards as a task of its own."""

import asyncio
import contextlib
import logging
import time
from pathlib import Path

from deploy.triton_server.proxy import channel
from triton_models import ErrorCode, NonBlockingModel, TritonError
from triton_models.deployable import Tensors

logger = logging.getLogger(__name__)

# Triton announces no cancellation: each request in flight has to be asked about. The pause between
# rounds grows with what a round costs, so that thousands of waiting requests do not take a core.
_MIN_CANCEL_CHECK_PAUSE_S = 0.5
_MAX_CANCEL_CHECK_PAUSE_S = 5.0
_PAUSE_PER_SECOND_OF_CHECKING = 20


class Dispatcher:
    """Our end of one model's socket. Lives on one event loop."""

    def __init__(self, model: NonBlockingModel) -> None:
        self.model = model
        self.proxy_lost = False
        self._listener: asyncio.Server | None = None
        self._connection: asyncio.Task[None] | None = None
        self._requests: dict[int, asyncio.Task[None]] = {}
        self._cancel_check: asyncio.TimerHandle | None = None
        self._cancel_check_began = 0.0

    async def listen(self, socket_path: Path) -> None:
        with channel.short_address(socket_path) as address:
            self._listener = await asyncio.start_unix_server(self._accept, address)

    async def close(self) -> None:
        """Cancels the requests in flight and hangs up, on which the proxy fails them."""
        if self._listener is not None:
            self._listener.close()
        if self._connection is not None:
            self._connection.cancel()
            await asyncio.wait([self._connection])

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._connection is not None:
            # Triton has replaced a proxy that died. Its requests are lost, so the server is ending.
            writer.close()
            return
        self._writer = writer
        self._connection = asyncio.create_task(self._serve_proxy(reader))

    async def _serve_proxy(self, reader: asyncio.StreamReader) -> None:
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    (length,) = channel.LENGTH.unpack(await reader.readexactly(channel.LENGTH.size))
                    self._handle(channel.decode(await reader.readexactly(length)))
        finally:
            self.proxy_lost = True
            if self._cancel_check is not None:
                self._cancel_check.cancel()
            for request in self._requests.values():
                request.cancel()
            self._writer.close()
            await asyncio.gather(*self._requests.values(), return_exceptions=True)

    def _handle(self, message: tuple) -> None:
        match message:
            case (channel.REQUEST, request_id, inputs):
                self._requests[request_id] = asyncio.create_task(self._answer(request_id, inputs))
                if self._cancel_check is None:
                    self._schedule_cancel_check(_MIN_CANCEL_CHECK_PAUSE_S)
            case (channel.CANCELLED, request_ids):
                for request_id in request_ids:
                    if request := self._requests.pop(request_id, None):
                        request.cancel()
                pause = (time.monotonic() - self._cancel_check_began) * _PAUSE_PER_SECOND_OF_CHECKING
                self._schedule_cancel_check(min(max(pause, _MIN_CANCEL_CHECK_PAUSE_S), _MAX_CANCEL_CHECK_PAUSE_S))

    async def _answer(self, request_id: int, inputs: Tensors) -> None:
        try:
            reply = channel.encode(channel.REPLY, request_id, await self.model.infer(inputs))
        except TritonError as error:
            reply = channel.encode(channel.ERROR, request_id, error.code.value, str(error))
        except (Exception, asyncio.CancelledError) as error:
            if self.proxy_lost or request_id not in self._requests:
                return  # We cancelled it, and the proxy has told the client.
            logger.exception("A request to %s failed unexpectedly", self.model.name)
            message = f"{type(error).__name__}: {error}"
            reply = channel.encode(channel.ERROR, request_id, ErrorCode.INTERNAL.value, message)
        finally:
            self._requests.pop(request_id, None)
        # No need to wait for the buffer to drain: the proxy's limit on requests in flight bounds it.
        self._writer.write(reply)

    def _schedule_cancel_check(self, pause: float) -> None:
        self._cancel_check = asyncio.get_running_loop().call_later(pause, self._check_for_cancels)

    def _check_for_cancels(self) -> None:
        if self._requests:
            self._cancel_check_began = time.monotonic()
            self._writer.write(channel.encode(channel.FIND_CANCELLED))
        else:
            self._cancel_check = None
