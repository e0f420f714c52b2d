"""The bounded set of requests that the engine has accepted and not yet finished."""

import math
import threading
from collections.abc import Callable

from engine.concurrency.sync_async import Signal
from engine.errors import InvalidRequestError, QueueFullError
from engine.result import RequestId
from engine.runtime.channel import Channel


class Intake:
    """Callers add from any thread, and learn at once whether there is room."""

    def __init__(self, capacity: int, num_running: Callable[[], int]) -> None:
        self.capacity = capacity
        self.room_changed = Signal()
        self._num_running = num_running
        self._channels: dict[Channel, None] = {}
        self._by_id: dict[RequestId, Channel] = {}
        self._lock = threading.RLock()  # re-entrant, as a signal handler may submit too

    def __len__(self) -> int:
        return len(self._channels)

    def __contains__(self, channel: Channel) -> bool:
        return channel in self._channels

    @property
    def num_waiting(self) -> int:
        return max(0, len(self._channels) - self._num_running())

    @property
    def room(self) -> int:
        return self.capacity - self.num_waiting

    def get(self, request_id: RequestId) -> Channel | None:
        return self._by_id.get(request_id)

    def all(self) -> list[Channel]:
        with self._lock:
            return list(self._channels)

    def oldest_runnable(self) -> Channel | None:
        """The first that waits for nothing but the engine's own steps."""
        with self._lock:
            return next((each for each in self._channels if each.automatic and each.runnable_since < math.inf), None)

    def add(self, channels: list[Channel]) -> None:
        """Adds all of them or none."""
        with self._lock:
            if len(channels) > self.room:
                raise QueueFullError(f"the queue is full ({self.capacity} requests); try again later")
            for channel in channels:
                # One that is over for its caller gives up its id, though it may still be in its last step.
                if (holder := self.get(channel.request.id)) and holder.result is None and not holder.abort_wanted:
                    raise InvalidRequestError("request_id", f"{channel.request.id!r} is already in use")
            self._channels.update(dict.fromkeys(channels))
            self._by_id.update({channel.request.id: channel for channel in channels})

    def discard(self, channel: Channel) -> None:
        with self._lock:
            self._channels.pop(channel, None)
            if self.get(channel.request.id) is channel:
                del self._by_id[channel.request.id]
