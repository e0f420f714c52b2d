"""Replicas as actors on a Ray cluster.

Only child processes talk to Ray (`ray_relay.py`). A Ray driver takes over SIGTERM, allows one cluster per process,
and ends its process when the head node is lost; none of that may happen to the application.
"""

import contextlib
import importlib.util
import os
import pickle
import re
import socket
from dataclasses import replace
from typing import NamedTuple

from engine.child_process import Child
from engine.config import EngineConfig
from engine.errors import EngineUnavailableError

FORWARDED_VARIABLES = ("HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_TOKEN", "NCCL_DEBUG", "TIDELOOP_CPU_ISA")
CONNECT_TIMEOUT = 5.0
JOIN_TIMEOUT = 90.0
PLACEMENT_TIMEOUT = 120.0
NO_REPORTING = {"RAY_USAGE_STATS_ENABLED": "0"}

# The first byte of what a child sends.
PAYLOAD, PLACED, PROBLEM = b"=", b"@", b"!"


class Resources(NamedTuple):
    cpus: int
    gpus: int

    def __str__(self) -> str:
        return f"(CPUs: {self.cpus}, GPUs: {self.gpus})"

    def room_for(self, wanted: "Resources") -> int:
        return min(have // need for have, need in zip(self, wanted, strict=True) if need)


class Placement(NamedTuple):
    resources: Resources
    environment: dict[str, str]
    timeout: float


class _Driver(Child):
    def __init__(self, function: str, address: str) -> None:
        super().__init__(f"engine.replicas.ray_relay:{function}", NO_REPORTING)
        self.send(address.encode())

    def receive(self, timeout: float) -> bytes:
        while (message := super().receive(timeout)).startswith(PLACED):
            self.name = message[1:].decode()
        if message.startswith(PROBLEM):
            raise EOFError(message[1:].decode())
        return message[1:]


class RayTransport:
    def __init__(self, config: EngineConfig) -> None:
        self._address = str(config.ray_address)
        _check(self._address, config)
        nodes = _list_nodes(self._address)
        each = replica_resources(config, nodes)
        room = [node.room_for(each) for node in nodes]
        if sum(room) < config.data_parallel_size:
            raise ValueError(
                f"the Ray cluster has room for {sum(room)} of {config.data_parallel_size} replicas: each needs "
                f"{each} on one node, and the nodes have {', '.join(map(str, nodes))}"
            )
        environment = {name: os.environ[name] for name in FORWARDED_VARIABLES if name in os.environ}
        self._placement = Placement(each, environment | NO_REPORTING, PLACEMENT_TIMEOUT)
        self.config = replace(
            config,
            device="cuda" if each.gpus else "cpu",
            num_threads=each.cpus,
            data_parallel_size=min(config.data_parallel_size, max(room)),  # as many as may share a node's memory
        )

    def start(self, index: int) -> Child:
        """Ray ends the actor with the relay that made it."""
        relay = _Driver("relay", self._address)
        relay.send(pickle.dumps(self._placement))
        return relay


def _check(address: str, config: EngineConfig) -> None:
    # Not Ray's other forms: "local" would start a cluster, and "ray://" is its client for interactive use.
    parts = re.fullmatch(r"auto|[^/\s]+:(\d{1,5})", address)
    if parts is None or int(parts[1] or 0) > 65535:
        raise ValueError(f"ray_address must be 'auto' or the head node's host:port; got {address!r}")
    if str(config.device) not in ("auto", "cpu", "cuda"):
        raise ValueError(f"device must be auto, cpu or cuda, as Ray chooses the GPUs; got {config.device!r}")
    if importlib.util.find_spec("ray") is None:
        raise EngineUnavailableError("ray_address needs Ray; install it with: pip install 'tideloop[ray]'")


def _list_nodes(address: str) -> list[Resources]:
    host, _, port = address.rpartition(":")
    try:
        if host:  # Ray itself would go on trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT).close()
        with contextlib.closing(_Driver("list_nodes", address)) as driver:
            return pickle.loads(driver.receive(JOIN_TIMEOUT))
    except (EOFError, OSError) as error:
        raise EngineUnavailableError(
            f"cannot join the Ray cluster at {address} ({error}); its head node must be up, "
            "and `ray start` must have made this machine one of its nodes"
        ) from None


def replica_resources(config: EngineConfig, nodes: list[Resources]) -> Resources:
    """What one replica reserves. Its tensor-parallel ranks share a node."""
    ranks = config.tensor_parallel_size
    may_use_gpus = config.backend != "cpu" and not config.quantization and any(node.gpus for node in nodes)
    uses_gpus = may_use_gpus if config.device == "auto" else str(config.device) == "cuda"
    return Resources(cpus=max(config.num_threads or 1, ranks), gpus=ranks if uses_gpus else 0)
