"""Runs requests on the model in this process, and looks after that model's memory."""

from typing import Any

from engine.backends.protocol import RemoteBackend
from engine.concurrency.engine_thread import EngineThread
from engine.config import EngineConfig
from engine.execution.executor import AWAKE, CACHE_LEVEL, WEIGHTS_LEVEL, Deliver
from engine.execution.loading import LoadedModel
from engine.execution.step import Runner
from engine.request import Request
from engine.result import EngineStats
from engine.scheduling.scheduler import Scheduler


def _raise(error: Exception) -> None:
    raise error


class LocalExecutor(Runner):
    """An `Executor`."""

    _thread: EngineThread
    _deliver: Deliver

    def __init__(self, model: LoadedModel, config: EngineConfig, scheduler_type: type[Scheduler[Any]]) -> None:
        super().__init__(model, scheduler_type(model.pool, config.max_batch_size, model.max_step_tokens))
        self.preparer = model.preparer
        self.description = model.backend.description
        self.sleep_level = AWAKE
        self.outage: str | None = None
        self._step_is_wanted = False
        self._step_is_posted = False

    def attach(self, thread: EngineThread, deliver: Deliver) -> None:
        self._thread, self._deliver = thread, deliver
        if isinstance(self.backend, RemoteBackend):
            self.backend.watch(lambda error: thread.post(_raise, error))  # which ends the engine

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def keep_stepping(self, wanted: bool) -> None:
        self._step_is_wanted = wanted
        if wanted and not self._step_is_posted:
            self._step_is_posted = True
            # As a timer that is due, it runs after the inbox and after every deadline that has passed.
            self._thread.loop.call_later(0, self._thread.guard, self._step_if_wanted)

    def apply_context(self) -> None:
        """The sampler reads it in place."""

    def set_sleep_level(self, level: int) -> None:
        if level < self.sleep_level == WEIGHTS_LEVEL:
            self.backend.load_weights()
            self.sleep_level = CACHE_LEVEL
        if level < self.sleep_level == CACHE_LEVEL:
            self.backend.allocate_cache(self.scheduler.pool.num_blocks)
        if level > self.sleep_level == AWAKE:
            self.forget_prefixes()
            self.backend.release_cache()
        if level == WEIGHTS_LEVEL > self.sleep_level:
            self.backend.release_weights()
        self.sleep_level = level

    def forget_prefixes(self) -> None:
        self.scheduler.pool.forget_all()

    def stats(self) -> EngineStats:
        scheduler, pool = self.scheduler, self.scheduler.pool
        return EngineStats(
            running=len(scheduler.running),
            waiting=0,
            used_kv_blocks=pool.num_used,
            cached_kv_blocks=pool.num_cached,
            total_kv_blocks=pool.num_blocks,
            kv_block_bytes=self.backend.block_bytes,
            preemptions=scheduler.preemptions,
            prefix_hit_tokens=scheduler.prefix_hit_tokens,
            steps=self.steps,
            backend=self.backend.name,
        )

    def close(self, *, crashed: bool) -> None:
        if isinstance(self.backend, RemoteBackend):
            self.backend.close()
        else:
            self.backend.release_cache()
            self.backend.release_weights()
        if not crashed:
            self.forget_prefixes()

    def _step_if_wanted(self) -> None:
        self._step_is_posted = False
        if self._step_is_wanted:
            self._deliver(self.step())
