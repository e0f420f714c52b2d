"""The processes that talk to Ray: a replica's actor, and the driver that carries its messages to and from the front."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import ray

from engine.errors import EngineError
from engine.replicas.ray_replicas import PAYLOAD, PLACED, PROBLEM, Placement, Resources

MESSAGES_PER_CALL = 256


def _waiting_messages(connection: Connection) -> list[bytes]:
    """At least one. What arrives during one call to the actor travels together in the next."""
    messages = [connection.recv_bytes()]
    with contextlib.suppress(EOFError, OSError):  # the next call raises it, once these are delivered
        while len(messages) < MESSAGES_PER_CALL and connection.poll():
            messages.append(connection.recv_bytes())
    return messages


class TideloopReplica:
    """The actor. One `put` and one `take` run at a time, which keeps each direction in order."""

    def __init__(self) -> None:
        from engine.replicas import replica  # not in a relay, which needs no torch

        def serve() -> None:
            with theirs:
                replica.main(theirs)

        self._connection, theirs = multiprocessing.Pipe()
        threading.Thread(target=serve, daemon=True).start()

    def place(self) -> str:
        return f"pid {os.getpid()} on {ray.util.get_node_ip_address()}"

    def put(self, messages: list[bytes]) -> None:
        with contextlib.suppress(OSError):  # the replica has ended, and `take` says why
            for message in messages:
                self._connection.send_bytes(message)

    def take(self) -> list[bytes]:
        return _waiting_messages(self._connection)


@contextlib.contextmanager
def _errors_sent_to(front: Connection) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        front.send_bytes(PROBLEM + lines[-1].encode())  # Ray's errors end with their cause


def _join(front: Connection) -> None:
    ray.init(front.recv_bytes().decode(), logging_level=logging.ERROR)


def list_nodes(front: Connection) -> None:
    with _errors_sent_to(front):
        _join(front)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        front.send_bytes(PAYLOAD + pickle.dumps([Resources(int(n.get("CPU", 0)), int(n.get("GPU", 0))) for n in nodes]))


def relay(front: Connection) -> None:
    with _errors_sent_to(front):
        _join(front)
        placement: Placement = pickle.loads(front.recv_bytes())
        remote: Any = ray.remote  # its annotations lack the last two options
        actor = remote(
            num_cpus=placement.resources.cpus,
            num_gpus=placement.resources.gpus,
            runtime_env={"env_vars": placement.environment},
            scheduling_strategy="SPREAD",
            max_concurrency=2,
            enable_task_events=False,  # or Ray would keep a record of every step
        )(TideloopReplica).remote()
        try:
            front.send_bytes(PLACED + ray.get(actor.place.remote(), timeout=placement.timeout).encode())
        except ray.exceptions.GetTimeoutError:
            raise EngineError(f"no Ray node had {placement.resources} free in {placement.timeout:g} s") from None
        threading.Thread(target=_carry_to_actor, args=[front, actor], daemon=True).start()
        while True:
            for message in ray.get(actor.take.remote()):
                front.send_bytes(PAYLOAD + message)


def _carry_to_actor(front: Connection, actor: Any) -> None:
    with contextlib.suppress(Exception):
        while True:
            ray.get(actor.put.remote(_waiting_messages(front)))
    ray.kill(actor)  # or it would go on sending heartbeats, and never hear of another request
