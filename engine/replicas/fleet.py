"""An engine's replicas as a whole: starts and ends them, and keeps what they say in one queue."""

import contextlib
import dataclasses
import os
import pickle
import queue
from collections.abc import Callable
from typing import Any

from engine.backends.select import choose_device
from engine.config import EngineConfig
from engine.execution.loading import load_preparer
from engine.models.checkpoint import Checkpoint
from engine.models.versions import WeightVersion
from engine.replicas.local_transport import LocalTransport
from engine.replicas.messages import Failed, Start
from engine.replicas.ray_replicas import RayTransport
from engine.replicas.supervisor import Event, Supervisor, Transport, Up
from engine.scheduling.scheduler import Scheduler

POLL_INTERVAL = 0.1


def needs_fleet(model: Any, config: EngineConfig) -> bool:
    """An engine in its own process is a fleet of one. There, no other thread holds the GIL when a GPU needs work."""
    if config.data_parallel_size > 1 or config.ray_address is not None or config.engine_process == "own":
        return True
    is_on_disk = isinstance(model, str | os.PathLike) and isinstance(config.tokenizer, str | os.PathLike | None)
    return config.engine_process == "auto" and is_on_disk and choose_device(config).type == "cuda"


def _choose_transport(config: EngineConfig) -> Transport:
    return LocalTransport(config) if config.ray_address is None else RayTransport(config)


def _absolute(source: Any) -> Any:
    """A folder must mean the same to a replica that starts later, or elsewhere."""
    return os.path.abspath(source) if isinstance(source, str | os.PathLike) and os.path.exists(source) else source


class Fleet:
    """Once it is built, every replica has loaded the model."""

    def __init__(
        self, model: Any, config: EngineConfig, scheduler_type: type[Scheduler[Any]], transport: Transport | None = None
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise ValueError("replicas cannot share a model in memory: call its save_pretrained, and pass that folder")
        self.size = config.data_parallel_size
        self.on_event: Callable[[], None] = lambda: None  # called on a supervisor's thread
        self._events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()
        transport = transport or _choose_transport(config)
        self._supervisors: list[Supervisor] = []
        try:
            folders = {name: _absolute(getattr(config, name)) for name in ("tokenizer", "adapter", "draft_model")}
            start = Start(
                _absolute(model), dataclasses.replace(transport.config, lora_adapters=None, **folders), scheduler_type
            )
            for index in range(self.size):
                self._supervisors.append(Supervisor(transport, index, start, self._put))
            checkpoint = Checkpoint(model, config)  # while they start
            preparer, self.version = load_preparer(checkpoint, config), WeightVersion.of(checkpoint)
            self.started = self._wait_until_up()
        except BaseException:
            self.close()
            raise
        ready = [up.ready for up in self.started.values()]
        self.preparer = dataclasses.replace(preparer, max_seq_len=min(each.max_seq_len for each in ready))
        kinds = " or ".join(dict.fromkeys(each.description for each in ready))
        self.description = f"{kinds}, in each of {self.size} replicas" if self.size > 1 else kinds
        self.first_stats = ready[0].stats
        self.max_batch_size = max(each.max_batch_size for each in ready)
        # Whichever GPU a successor gets, the front must have a row for each of its requests.
        successor = start._replace(config=dataclasses.replace(start.config, max_batch_size=self.max_batch_size))
        for supervisor in self._supervisors:
            supervisor.needed_seq_len, supervisor.start = self.preparer.max_seq_len, pickle.dumps(successor)

    def take_events(self, *, wait: bool = False) -> list[tuple[int, Event]]:
        """What has come so far, each with its replica's index. It waits only briefly."""
        events = []
        if wait:
            with contextlib.suppress(queue.Empty):
                events.append(self._events.get(timeout=POLL_INTERVAL))
        return events + [self._events.get() for _ in range(self._events.qsize())]

    def close(self) -> None:
        for supervisor in self._supervisors:
            supervisor.stop()
        for supervisor in self._supervisors:
            supervisor.join()

    def _put(self, index: int, event: Event) -> None:
        self._events.put((index, event))
        self.on_event()

    def _wait_until_up(self) -> dict[int, Up]:
        started: dict[int, Up] = {}
        while len(started) < self.size:
            for index, event in self.take_events(wait=True):
                if isinstance(event, Failed):
                    raise event.error
                assert isinstance(event, Up)
                started[index] = event
        return started
