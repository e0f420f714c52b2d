"""A rank's process: an ordinary backend on its shard of the weights, which runs the calls that it is sent."""

import contextlib
import os
import pickle
import threading
import time
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import distributed

from engine.backends.protocol import Batch
from engine.backends.select import select_backend
from engine.backends.tensor_parallel.sharding import RankShard
from engine.child_process import HEARTBEAT, HEARTBEAT_INTERVAL, portable
from engine.config import EngineConfig
from engine.models.weights import DecoderWeights
from engine.sampling.rows import Sampled, SamplingRows

_COLLECTIVE_TIMEOUT = timedelta(days=1)  # never reached: the engine's process keeps the time, and ends every rank


class CallResult(NamedTuple):
    value: Any = None
    error: Exception | None = None


class Started(NamedTuple):
    name: str
    description: str
    free_memory: int  # before any weights


class _Rank:
    def __init__(self) -> None:
        self.backend: Any = None

    def start(self, weights: DecoderWeights, configs: list[EngineConfig], rendezvous: str) -> Started:
        self._rank, size = int(os.environ["RANK"]), len(configs)
        config = configs[self._rank]
        device = torch.device(config.device)
        torch.set_num_threads(config.num_threads or 1)
        if on_gpu := device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            # By descriptor, so that the file can be deleted while NCCL still reads it.
            store=distributed.FileStore(f"/dev/fd/{os.open(rendezvous, os.O_RDWR)}", size),
            rank=self._rank,
            world_size=size,
            timeout=_COLLECTIVE_TIMEOUT,
            device_id=device if on_gpu else None,
        )
        weights.shard = self._shard = RankShard(weights.architecture, self._rank, size)
        self.backend = select_backend(weights, config)
        return Started(self.backend.name, self.backend.description, self.backend.device.free_at_start)

    def load_weights(self, weights: DecoderWeights) -> float:
        weights.shard = self._shard
        self.backend.load_weights(weights)
        return self.backend.kept_share

    def stage_weights(self, weights: DecoderWeights) -> None:
        weights.shard = self._shard
        self.backend.stage_weights(weights)

    def step(self, batch: Batch, rows: SamplingRows) -> Sampled | None:
        sampled = self.backend.step(batch, rows)
        return sampled if self._rank == 0 else None

    def run(self, call: bytes) -> CallResult:
        try:
            method, arguments = pickle.loads(call)
            return CallResult(getattr(self if hasattr(self, method) else self.backend, method)(*arguments))
        except Exception as error:
            # NCCL only queues collectives. Once they have ended, a result shows that nobody waits for this rank.
            if self.backend is not None:
                with contextlib.suppress(RuntimeError):
                    self.backend.device.synchronize()
            return CallResult(error=portable(error))


def main(connection: Connection) -> None:
    sending = threading.Lock()

    def send(message: bytes) -> None:
        with sending:
            connection.send_bytes(message)

    def send_heartbeats() -> None:
        with contextlib.suppress(OSError):
            while True:
                time.sleep(HEARTBEAT_INTERVAL)
                send(HEARTBEAT)

    threading.Thread(target=send_heartbeats, daemon=True).start()
    rank = _Rank()
    while True:
        send(pickle.dumps(rank.run(connection.recv_bytes())))
