"""How the front starts, reaches and ends replicas, wherever they run.

A transport only carries bytes, in order. At the far end it calls `engine.replicas.replica.serve(receive, send)`
in a process of the replica's own, and ends that process when `serve` returns or the front is gone.
"""

from typing import Protocol

from engine.config import EngineConfig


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
    config: EngineConfig  # what each replica loads its model with

    def start(self, index: int) -> Link:
        """Starts replica `index`, or its successor, without waiting for it."""
