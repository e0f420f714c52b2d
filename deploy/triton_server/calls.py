"""Links a client's connection at the front to its requests at the dispatcher, since Triton passes on neither a
cancel nor the news that a client has stopped reading.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

# The front sends a call's tag under this name, and Triton hands it to the proxy as a request parameter.
TAG = "tideloop-call"
MAX_UNDELIVERED_REPLIES = 8


@dataclass(eq=False)
class ClientCall:
    """One HTTP request or gRPC call. A gRPC stream can carry many Triton requests."""

    # Whether the front reports each reply that it has delivered.
    streams: bool
    # None for a gRPC stream, whose requests arrive at any time.
    arrival_ns: int | None
    tag: str = field(default_factory=lambda: secrets.token_hex(12))
    requests: set[asyncio.Task[None]] = field(default_factory=set)
    ended: bool = False
    dispatched: bool = False  # whether a request has got past Triton's own checks
    classified_outputs: set[str] = field(default_factory=set)
    first_error: tuple[str, str] | None = None  # Triton's name for the code, and the message
    # Called for each request that has been answered without an error.
    on_success: Callable[[], None] = lambda: None
    _undelivered: float = 0
    _caught_up: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def requests_in_flight(self) -> int:
        return max(len(self.requests), self.arrival_ns is not None or self._undelivered > 0)

    def end(self) -> None:
        if not self.ended:
            self.ended = True
            for request in self.requests:
                request.cancel()

    def count_reply(self) -> None:
        self._undelivered += self.streams

    def count_delivered(self, replies: float) -> None:
        # Triton's own errors are delivered without having been counted.
        self._undelivered = max(0, self._undelivered - replies)
        self._caught_up.set()

    async def wait_for_reader(self) -> None:
        while self._undelivered >= MAX_UNDELIVERED_REPLIES:
            self._caught_up.clear()
            await self._caught_up.wait()


class ClientCalls(dict[str, ClientCall]):
    """The calls whose clients are still there, by tag."""

    @property
    def requests_in_flight(self) -> int:
        """Any thread may ask."""
        return sum(call.requests_in_flight for call in list(self.values()))

    @contextlib.contextmanager
    def open(self, streams: bool = False, many_requests: bool = False) -> Iterator[ClientCall]:
        call = ClientCall(streams, None if many_requests else time.monotonic_ns())
        self[call.tag] = call
        try:
            yield call
        finally:
            del self[call.tag]
            call.end()
