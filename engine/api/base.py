"""The public API that both engines share. Every method works from any thread and any event loop."""

import dataclasses
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

from engine.api.chat import ChatMethods
from engine.api.pooling import PoolingMethods
from engine.api.stream import Stream
from engine.api.submit import checked_id, generate, new_request, submit
from engine.api.weights import WeightMethods
from engine.backends.select import check_gpu_is_usable
from engine.chat.formats import check_formats
from engine.coerce import as_int, one_of
from engine.concurrency.sync_async import Closeable, Procedure, run_async, run_blocking, wait_until
from engine.config import EngineConfig
from engine.errors import EngineUnavailableError, InvalidRequestError
from engine.execution.context import InferenceContext
from engine.execution.executor import AWAKE, CACHE_LEVEL, WEIGHTS_LEVEL, Executor
from engine.execution.loading import LoadedModel, load_model
from engine.execution.local_executor import LocalExecutor
from engine.models.task import PoolingModelError
from engine.params import SamplingParams
from engine.pooling.executor import PoolingExecutor
from engine.pooling.loading import PoolingModel
from engine.replicas.fleet import Fleet, needs_fleet
from engine.replicas.pool import ReplicaPool
from engine.result import EngineStats, InferenceRequest, RequestId
from engine.runtime.channel import Channel, current_task
from engine.runtime.core import Core
from engine.scheduling.scheduler import Scheduler

T = TypeVar("T")

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None


class InferenceEngine(ChatMethods, PoolingMethods, WeightMethods, Closeable):
    _scheduler_type: ClassVar[type[Scheduler[Any]]] = Scheduler

    def __init__(self, model: LoadedModel | Fleet | PoolingModel, config: EngineConfig) -> None:
        """Use `from_pretrained`."""
        executor: Executor
        if isinstance(model, PoolingModel):
            executor = PoolingExecutor(model)
        elif isinstance(model, Fleet):
            executor = ReplicaPool(model)
        else:
            executor = LocalExecutor(model, config, self._scheduler_type)
        self.config = dataclasses.replace(config, max_batch_size=model.max_batch_size)
        self.max_batch_size = model.max_batch_size
        self.tokenizer = model.preparer.tokenizer
        self.max_seq_len = model.preparer.max_seq_len
        self.vocab_size = model.preparer.vocab_size
        self.generation_config = model.preparer.generation_config
        self.description = executor.description
        self._core = Core(executor, config)
        self._thread = self._core.thread
        self._thread.start()
        weakref.finalize(self, self._thread.stop)
        try:
            run_blocking(self._thread.call(executor.warm_up))
            for name, path in (config.lora_adapters or {}).items():
                self.load_adapter(name, path)
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **options: Any) -> Self:
        """Loads a hub id or a folder. The options are the fields of `EngineConfig`."""
        config = EngineConfig(**options)
        check_formats(config.tool_format, config.reasoning_format)  # before the slow part
        if config.ray_address is None:
            check_gpu_is_usable(config)
        if config.pooling is not None:
            return cls(PoolingModel(model, config), config)
        try:
            if needs_fleet(model, config):
                return cls(Fleet(model, config, cls._scheduler_type), config)
            return cls(load_model(model, config), config)
        except PoolingModelError as error:
            if not isinstance(model, str | os.PathLike) or error.name != os.fspath(model):  # it is the draft model
                raise
            folder = error.folder
        return cls(PoolingModel(model, config, folder), config)

    @property
    def context(self) -> InferenceContext:
        return self._core.executor.context

    @property
    def failure(self) -> EngineUnavailableError | None:
        """Why the engine can no longer serve, or None."""
        return self._thread.failure

    @property
    def outage(self) -> str | None:
        """Why no replica is up, while they are being restarted; or None."""
        return self._core.executor.outage

    @property
    def stalled_seconds(self) -> float:
        """For how long requests have waited without a step ending. 0 while idle or asleep."""
        return self._core.stalled_seconds()

    def add_observer(self, observer: Callable[[InferenceRequest], None]) -> None:
        """It gets the result of every accepted request, on the engine's thread, so it must be quick."""
        self._core.observers.append(observer)

    def generate(
        self,
        prompts: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        wait_for_room: bool = True,
        abort_on_failure: bool = False,
    ) -> list[InferenceRequest]:
        """One result per prompt, in order. With `abort_on_failure`, one that fails aborts those submitted with it.

        The work always runs on the engine's own thread and loop, so a loop that is running in the
        caller is never re-entered; it only pauses, as for any blocking call.
        """
        return run_blocking(generate(self._core, prompts, sampling_params, wait_for_room, abort_on_failure))

    async def async_generate(
        self,
        prompts: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        wait_for_room: bool = True,
        abort_on_failure: bool = False,
    ) -> list[InferenceRequest]:
        """With `wait_for_room=False`, a full queue raises `QueueFullError`."""
        procedure = generate(self._core, prompts, sampling_params, wait_for_room, abort_on_failure, watch_task=True)
        return await run_async(procedure)

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, request_id: RequestId | None = None
    ) -> Stream:
        """Submits at once, or raises `QueueFullError`."""
        self._thread.check_usable()
        channel = Channel(new_request(prompt, sampling_params, request_id), streams=True)
        channel.watch_reader(current_task())
        try:
            submit(self._core, [channel])
            return Stream(self, self._core, channel)
        except KeyboardInterrupt:
            self._core.post_abort(channel)
            raise

    def abort(self, request_id: RequestId) -> None:
        """Returns at once. An unknown or finished id is ignored."""
        self._thread.check_process()
        if (channel := self._core.intake.get(checked_id(request_id))) is not None:
            self._core.post_abort(channel)

    def run_on_engine_thread(self, function: Callable[[], T]) -> T:
        """Calls `function` between two steps, which is when `context` holds still."""
        core, executor = self._core, self._core.executor

        def call() -> T:
            core.wake_readers()  # it may take long
            try:
                return function()
            finally:
                executor.apply_context()

        return run_blocking(self._thread.call(call))

    def sleep(self, level: int = CACHE_LEVEL) -> None:
        """Finishes the accepted requests, then frees the KV cache, and at level 2 the weights too."""
        run_blocking(self._sleep(level))

    async def async_sleep(self, level: int = CACHE_LEVEL) -> None:
        await run_async(self._sleep(level))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """With vLLM's `tags=["weights"]`, it loads only those, and sleeps on at level 1."""
        run_blocking(self._wake_up(tags))

    async def async_wake_up(self, tags: Sequence[str] | None = None) -> None:
        await run_async(self._wake_up(tags))

    def is_sleeping(self) -> bool:
        self._thread.check_process()
        return self._core.executor.sleep_level != AWAKE

    async def async_is_sleeping(self) -> bool:
        return self.is_sleeping()

    def stats(self) -> EngineStats:
        """Never waits, even during a long step."""
        self._thread.check_process()
        return dataclasses.replace(self._core.executor.stats(), waiting=self._core.intake.num_waiting)

    def close(self) -> None:
        """Aborts what is unfinished, frees the model and ends the engine's threads."""
        self._thread.stop_and_join()

    async def aclose(self) -> None:
        self._thread.stop()
        if not self._thread.forked:
            await run_async(wait_until(self._thread.changed, lambda: self._thread.exited))

    def _sleep(self, level: int) -> Procedure[None]:
        level = as_int("level", level, CACHE_LEVEL, WEIGHTS_LEVEL)
        return self._thread.ask(partial(self._core.go_to_sleep, level))

    def _wake_up(self, tags: Sequence[str] | None) -> Procedure[None]:
        if not isinstance(tags, list | tuple | None):
            raise InvalidRequestError("tags", f"must be a list, got {type(tags).__name__}")
        wanted = {one_of("weights", "kv_cache")("tags", tag) for tag in tags or ()}
        return self._thread.call(self._core.wake_weights if wanted == {"weights"} else self._core.wake_up)
