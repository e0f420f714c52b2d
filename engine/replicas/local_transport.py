"""Replicas as child processes on this machine, each with its own GPUs or share of the cores."""

import contextlib
import dataclasses
import os

import torch

from engine import host
from engine.backends.select import choose_device
from engine.child_process import Child
from engine.config import EngineConfig


def gpu_shares(config: EngineConfig, first: int, count: int) -> list[str]:
    """Each replica's CUDA_VISIBLE_DEVICES, out of the `count` that this process sees."""
    size, needed = config.tensor_parallel_size, config.data_parallel_size * config.tensor_parallel_size
    if first + needed > count:
        wanted = f"data_parallel_size={config.data_parallel_size} with tensor_parallel_size={size}"
        raise ValueError(f"{wanted} needs {needed} GPUs from cuda:{first} on, and torch sees {count}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else list(map(str, range(count)))
    return [",".join(names[start : start + size]) for start in range(first, first + needed, size)]


def core_shares(cores: list[set[int]], replicas: int, threads: int) -> list[set[int]]:
    """Each replica's processors, in whole physical cores. None at all, if they would have to share."""
    size = len(cores) // replicas
    if size < threads:
        return []
    return [set().union(*cores[index * size : (index + 1) * size]) for index in range(replicas)]


class LocalTransport:
    def __init__(self, config: EngineConfig, entry: str = "engine.replicas.replica:main") -> None:
        device, replicas = choose_device(config), config.data_parallel_size
        threads = config.num_threads or max(1, host.usable_cores() // replicas)
        self.config = dataclasses.replace(config, device=device.type, num_threads=threads)
        self._entry = entry
        self._gpus, self._cores = [], []
        if device.type == "cuda":
            self._gpus = gpu_shares(config, device.index or 0, torch.cuda.device_count())
        else:
            self._cores = core_shares(host.physical_cores(), replicas, max(threads, config.tensor_parallel_size))

    def start(self, index: int) -> Child:
        environment = {"OMP_NUM_THREADS": str(self.config.num_threads)}
        if self._gpus:
            environment["CUDA_VISIBLE_DEVICES"] = self._gpus[index]
        child = Child(self._entry, environment)
        if self._cores and hasattr(os, "sched_setaffinity"):
            with contextlib.suppress(OSError):  # it still runs, wherever the system puts it
                os.sched_setaffinity(child.pid, self._cores[index])
        return child
