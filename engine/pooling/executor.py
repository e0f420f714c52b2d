"""Runs requests for embeddings and scores. A step takes whole texts from the queue, and finishes them all."""

import numpy as np

from engine.concurrency.engine_thread import EngineThread
from engine.errors import StepError
from engine.execution.context import InferenceContext
from engine.execution.executor import WEIGHTS_LEVEL, Deliver, Executor, Outcome
from engine.execution.step_outputs import fail
from engine.pooling.loading import PoolingModel
from engine.pooling.request import PoolingRequest
from engine.request import Request
from engine.result import EngineStats
from engine.scheduling.request_queue import RequestQueue


class PoolingExecutor(Executor):
    def __init__(self, model: PoolingModel) -> None:
        self._model, self.preparer, self.description = model, model.preparer, model.description
        self.task = model.preparer.task
        self.context = InferenceContext(model.max_batch_size, model.preparer.max_seq_len, self.stats)
        self._queue: RequestQueue[Request] = RequestQueue()
        self._steps = self._tokens = 0
        self._keeps_stepping = self._step_is_posted = False

    def step(self) -> list[Outcome]:
        if not (batch := self._plan()):
            return []
        self._steps += 1
        self._tokens += sum(request.prompt_length for request in batch)
        try:
            states = self._model.encode([request.tokens for request in batch])
            with np.errstate(all="ignore"):  # a number that is not finite fails its own request
                return [self._record(request, own) for request, own in zip(batch, states, strict=True)]
        except Exception as cause:
            return fail(batch, cause)

    def _plan(self) -> list[PoolingRequest]:
        """A text is never split, so one that is longer than a step runs alone."""
        batch: list[PoolingRequest] = []
        room = self._model.max_step_tokens
        while self._queue and len(batch) < self.context.capacity:
            if batch and self._queue.peek().prompt_length > room:
                break
            request = self._queue.pop()
            assert isinstance(request, PoolingRequest)
            room -= request.prompt_length
            self.context.add(request)
            batch.append(request)
        return batch

    def _record(self, request: PoolingRequest, states: np.ndarray) -> Outcome:
        request.output = self._model.head(states, request.first_pooled, request.options)
        if np.isfinite(request.output).all():
            return Outcome(request, [], "stop")
        return Outcome(request, [], "error", StepError("the model's output is not finite; try dtype='float32'"))

    def attach(self, thread: EngineThread, deliver: Deliver) -> None:
        self._thread, self._deliver = thread, deliver

    def keep_stepping(self, wanted: bool) -> None:
        self._keeps_stepping = wanted
        if wanted and not self._step_is_posted:
            self._step_is_posted = True
            # As a timer that is due, it runs after the inbox and after every deadline that has passed.
            self._thread.loop.call_later(0, self._thread.guard, self._step_if_wanted)

    def _step_if_wanted(self) -> None:
        self._step_is_posted = False
        if self._keeps_stepping:
            self._deliver(self.step())

    def add(self, request: Request) -> None:
        self._queue.push(request, request.priority)

    def remove(self, request: Request, *, tainted: bool) -> None:
        if request in self._queue:
            self._queue.remove(request)
        else:
            self.context.remove(request)

    def set_sleep_level(self, level: int) -> None:
        """There is no cache, so only the weights can be freed."""
        if level < self.sleep_level == WEIGHTS_LEVEL:
            self._model.reload_weights()
        if level == WEIGHTS_LEVEL > self.sleep_level:
            self._model.release_weights()
        self.sleep_level = level

    def forget_prefixes(self) -> None:
        return

    def stats(self) -> EngineStats:
        return EngineStats(
            running=len(self.context),
            waiting=0,
            used_kv_blocks=0,
            cached_kv_blocks=0,
            total_kv_blocks=0,
            kv_block_bytes=0,
            preemptions=0,
            prefix_hit_tokens=0,
            prefill_tokens=self._tokens,
            steps=self._steps,
            backend=self._model.backend_name,
        )

    def close(self, *, crashed: bool) -> None:
        self._model.release_weights()
