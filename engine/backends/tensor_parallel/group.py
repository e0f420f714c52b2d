"""The ranks' processes, which live and die together.

No rank runs in the engine's process. So no collective can block it, and whatever goes wrong, killing the ranks ends it.
"""

import contextlib
import pickle
import socket
import threading
from collections.abc import Callable
from typing import Any

from engine.backends.tensor_parallel.rank import CallResult
from engine.backends.torch.device import DeviceLostError
from engine.child_process import HEARTBEAT, SILENCE_TIMEOUT, STARTING_SILENCE_TIMEOUT, Child
from engine.errors import describe

STRAGGLER_TIMEOUT = 10.0  # once a rank has raised, those that do not are waiting for it in a collective
STEP_TIMEOUT = 600.0
LOAD_TIMEOUT = 3600.0


class Group:
    def __init__(self, size: int) -> None:
        self._changed = threading.Condition()
        self._results: dict[int, CallResult] = {}
        self._failure: str | None = None
        self._on_lost: Callable[[Exception], None] | None = None
        self._ranks: list[Child] = []
        self._listeners: list[threading.Thread] = []
        loopback = socket.if_indextoname(1)
        try:
            for rank in range(size):
                environment = {"RANK": str(rank), "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
                self._ranks.append(Child("engine.backends.tensor_parallel.rank:main", environment))
            for rank in range(size):
                listener = threading.Thread(target=self._listen, args=[rank], name="tideloop-rank", daemon=True)
                listener.start()
                self._listeners.append(listener)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: Any, timeout: float = STEP_TIMEOUT) -> list[Any]:
        """Each rank's result. An error that all of them raise leaves them in step; any other ends the group."""
        message = pickle.dumps((method, arguments))
        results: dict[int, CallResult] = {}
        self._results = results
        for child in self._ranks:
            with contextlib.suppress(OSError):  # its listener finds out why
                child.send(message)

        def errors() -> dict[int, Exception]:
            return {rank: result.error for rank, result in results.items() if result.error is not None}

        def is_over() -> bool:
            return self._failure is not None or len(results) == len(self._ranks)

        with self._changed:
            if not self._changed.wait_for(lambda: is_over() or errors(), timeout):
                self._fail(f"the tensor-parallel ranks did not finish {method} in {timeout:g} s")
            self._changed.wait_for(is_over, STRAGGLER_TIMEOUT)
            if 0 < len(raised := errors()) < len(self._ranks):
                rank, error = next(iter(raised.items()))
                self._fail(f"tensor-parallel rank {rank} failed alone: {describe(error)}")
            if self._failure is not None:
                raise DeviceLostError(self._failure) from next(iter(raised.values()), None)
        if raised:
            raise raised[0]
        return [results[rank].value for rank in range(len(self._ranks))]

    def watch(self, on_lost: Callable[[Exception], None]) -> None:
        with self._changed:
            self._on_lost = on_lost
            if self._failure is not None:
                on_lost(DeviceLostError(self._failure))

    def close(self) -> None:
        self._on_lost = None
        self._fail("the tensor-parallel ranks are closed")
        for listener in self._listeners:
            listener.join()
        for child in self._ranks:
            child.close()

    def _listen(self, rank: int) -> None:
        child = self._ranks[rank]
        has_started = False
        try:
            while True:
                message = child.receive(SILENCE_TIMEOUT if has_started else STARTING_SILENCE_TIMEOUT)
                if message != HEARTBEAT:
                    has_started = True
                    with self._changed:
                        self._results[rank] = pickle.loads(message)
                        self._changed.notify()
        except Exception as error:
            self._fail(f"tensor-parallel rank {rank} ({child.name}) is lost: {error}")

    def _fail(self, reason: str) -> None:
        with self._changed:
            if self._failure is None:
                self._failure = reason
                for child in self._ranks:
                    child.kill()
                self._changed.notify()
                if self._on_lost is not None:
                    self._on_lost(DeviceLostError(reason))
