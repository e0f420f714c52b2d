"""Keeps one replica alive: starts it, passes its messages on, and starts it again when it is lost."""

import contextlib
import pickle
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from engine.child_process import HEARTBEAT, SILENCE_TIMEOUT, STARTING_SILENCE_TIMEOUT
from engine.config import EngineConfig
from engine.errors import EngineError, ModelLoadError
from engine.replicas.messages import Command, Failed, Ready, Received, Report, Start

FIRST_BACKOFF = 0.5
LONGEST_BACKOFF = 30.0
STABLE_AFTER = 60.0  # a life this long resets the backoff
CLOSE_TIMEOUT = 10.0


class Link(Protocol):
    """One life of one replica. One thread sends while another receives."""

    name: str  # where it runs, for messages: "pid 4242"

    def send(self, message: bytes) -> None:
        """May block, but not past `kill`. Raises if the replica is gone."""

    def receive(self, timeout: float) -> bytes:
        """Raises `TimeoutError` after that many seconds of silence, and any other error if the replica is gone."""

    def kill(self) -> None:
        """Ends the replica and what it started, and makes `receive` raise. Any thread may call it, and again."""

    def close(self) -> None:
        """Frees the link, once it is killed and no thread uses it."""


class Transport(Protocol):
    """Carries bytes, in order, to a process that runs `Replica.serve` and ends with that call or with the front."""

    config: EngineConfig  # what each replica loads its model with

    def start(self, index: int) -> Link:
        """Starts replica `index`, or its successor, without waiting for it."""


class Up(NamedTuple):
    name: str
    ready: Ready
    send: Callable[[list[Command]], None]  # never blocks


Event = Up | Received | Report | Failed


class Supervisor:
    def __init__(self, transport: Transport, index: int, start: Start, on_event: Callable[[int, Event], None]) -> None:
        self.needed_seq_len = 0  # a successor must hold the longest request that the engine accepts
        self._transport = transport
        self._index = index
        self.start = pickle.dumps(start)
        self._on_event = on_event
        self._link: Link | None = None
        self._up_since: float | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"tideloop-replica-{index}", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if (link := self._link) is not None:
            link.kill()

    def join(self) -> None:
        self._thread.join(CLOSE_TIMEOUT)

    def _run(self) -> None:
        backoff = FIRST_BACKOFF
        while True:
            self._up_since = None
            with contextlib.ExitStack() as cleanup:  # after telling, as a dying process can be slow to go
                try:
                    self._run_replica(cleanup)
                except Exception as error:
                    self._on_event(self._index, Failed(error.with_traceback(None)))
            if self._up_since is not None and time.monotonic() - self._up_since > STABLE_AFTER:
                backoff = FIRST_BACKOFF
            if self._stopping.wait(backoff):
                return
            backoff = min(2 * backoff, LONGEST_BACKOFF)

    def _run_replica(self, cleanup: contextlib.ExitStack) -> None:
        """Ends only by raising, or because of `stop`."""
        link = self._link = self._transport.start(self._index)
        cleanup.callback(link.close)
        outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        outbox.put(self.start)
        sender = threading.Thread(target=_send_all, args=[outbox, link], name=f"{self._thread.name}-out", daemon=True)
        sender.start()
        cleanup.callback(sender.join)
        cleanup.callback(outbox.put, None)
        cleanup.callback(link.kill)
        while not self._stopping.is_set():
            try:
                data = link.receive(STARTING_SILENCE_TIMEOUT if self._up_since is None else SILENCE_TIMEOUT)
            except Exception as cause:
                raise EngineError(f"contact with the replica was lost: {cause}") from None
            match None if data == HEARTBEAT else pickle.loads(data):
                case Report() | Received() as event:
                    self._on_event(self._index, event)
                case Ready() as ready if ready.max_seq_len >= self.needed_seq_len:
                    self._up_since = time.monotonic()
                    self._on_event(
                        self._index, Up(link.name, ready, lambda commands: outbox.put(pickle.dumps(commands)))
                    )
                case Ready():
                    raise ModelLoadError(f"its KV cache no longer holds {self.needed_seq_len} tokens")
                case Failed(error):
                    raise error


def _send_all(outbox: queue.SimpleQueue[bytes | None], link: Link) -> None:
    while (message := outbox.get()) is not None:
        with contextlib.suppress(Exception):  # it is gone, and the receiver learns why
            link.send(message)
