"""The client's end of a gRPC stream."""

import asyncio
import contextlib

import grpc
from grpc.aio import ServicerContext

from deploy.triton_server.calls import ClientCall

MAX_MESSAGE_CHARS = 2000  # a client refuses a status with much more
# With it a stream ends at its first error. That is done here, as Triton crashes if other requests are under way.
_STOP_AT_ERROR = ("triton_grpc_error", "true")
_CLIENT_LEFT = (grpc.aio.BaseError, asyncio.InvalidStateError)


class StreamClient:
    """It is given up once it has left a reply unread for `timeout` seconds."""

    def __init__(self, context: ServicerContext, call: ClientCall, timeout: float) -> None:
        self.call = call
        # The status with which the stream must end early.
        self.failure: asyncio.Future[tuple[grpc.StatusCode, str]] = asyncio.Future()
        self._stops_at_error = _STOP_AT_ERROR in [tuple(entry) for entry in context.invocation_metadata() or ()]
        self._context = context
        self._timeout = timeout
        self._writing = asyncio.Lock()

    async def next_request(self) -> bytes | None:
        """None at the end. A client that reads no replies gets no further requests in."""
        async with self._writing:
            pass
        with contextlib.suppress(*_CLIENT_LEFT):
            if not self.call.ended and isinstance(data := await self._context.read(), bytes):
                return data
        return None

    async def deliver(self, reply: bytes, error: str = "", code: grpc.StatusCode | None = None) -> None:
        """`error` is the message of a reply that has one."""
        async with self._writing:
            if self.call.ended:
                return
            if error and self._stops_at_error:
                self._fail(code or self._code_of(error), error)
                return
            try:
                async with asyncio.timeout(self._timeout):
                    await self._context.write(reply)
            except TimeoutError:
                self._fail(grpc.StatusCode.DEADLINE_EXCEEDED, f"a reply was not read within {self._timeout:g} s")
            except _CLIENT_LEFT:
                self.call.end()

    def _code_of(self, error: str) -> grpc.StatusCode:
        """A reply in a stream carries no code. An error that is not the model's is Triton's refusal of the request."""
        name, message = self.call.first_error or ("", "")
        return grpc.StatusCode[name] if message == error and name != "INVALID_ARG" else grpc.StatusCode.INVALID_ARGUMENT

    def _fail(self, code: grpc.StatusCode, message: str) -> None:
        self.failure.set_result((code, message[:MAX_MESSAGE_CHARS]))
        self.call.end()
