"""Continuous batching: requests join and leave the batch at every step."""

import asyncio

from engine.api.base import Prompt
from engine.api.future import RequestFuture
from engine.api.step_api import SteppableEngine
from engine.api.submit import new_request
from engine.concurrency.sync_async import run_async, wait_until
from engine.params import SamplingParams
from engine.result import RequestId


class DynamicInferenceEngine(SteppableEngine):
    def add_request(
        self, request_id: RequestId, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> RequestFuture:
        """Only queues. Step calls or `run_engine` do the work."""
        return self._add(new_request(prompt, sampling_params, request_id))

    async def run_engine(self, *, loop: asyncio.AbstractEventLoop | None = None) -> None:
        """Runs added requests as they come, until cancelled or shut down. `loop` is not needed."""
        thread = self._thread
        thread.check_usable()
        thread.post(self._core.add_drivers, 1)
        try:
            await run_async(wait_until(thread.changed, lambda: thread.failure is not None))
        finally:
            thread.post(self._core.add_drivers, -1)
        if thread.crashed:
            thread.check_usable()
