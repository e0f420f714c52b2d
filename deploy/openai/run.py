"""Runs a job on the engine, and hands the outputs to its reply. It needs no HTTP."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass

from deploy.openai.bodies import MAX_CHOICES, GenerationBody
from deploy.openai.errors import from_engine, invalid
from deploy.openai.job import Job
from deploy.openai.reply import Json
from engine import EngineError, EngineUnavailableError, InferenceEngine, SamplingParams, StreamOutput
from engine.api.merge import merge_streams
from engine.api.samples import params_per_sample
from engine.params import with_changes

_ABORTED = "the engine gave up the request as it closed"


@dataclass
class Run:
    """Fails with `ApiError`. Whatever ends it early, a cancellation included, aborts its work in the engine."""

    engine: InferenceEngine
    body: GenerationBody
    make_job: Callable[[], Job]  # it can be slow, so it runs off the loop
    deadline: float  # by time.monotonic()

    async def whole(self) -> Json:
        finished: dict[int, StreamOutput] = {}
        async for outputs in self._outputs():
            finished |= outputs
        # Log-probs can make a reply thousands of times larger.
        is_large, render = self._job.params.return_log_probs, self._job.reply.whole
        return await asyncio.to_thread(render, finished) if is_large else render(finished)

    async def stream(self, deliver: Callable[[Json], Awaitable[None]]) -> None:
        async with contextlib.aclosing(self._outputs()) as groups:
            async for outputs in groups:
                for chunk in self._job.reply.chunks(outputs):
                    await deliver(chunk)

    async def _outputs(self) -> AsyncGenerator[dict[int, StreamOutput], None]:
        try:
            samples = await asyncio.to_thread(self._prepare)
            with contextlib.ExitStack() as stack:
                pairs = itertools.product(self._job.prompts, samples)
                streams = [stack.enter_context(self.engine.stream(*pair)) for pair in pairs]
                async with contextlib.aclosing(merge_streams(streams)) as groups:
                    async for outputs in groups:
                        for result in (output.result for output in outputs.values()):
                            if result is not None and result.finish_reason not in ("stop", "length"):
                                raise result.exception or EngineUnavailableError(_ABORTED)
                        yield outputs
        except EngineError as error:
            raise from_engine(error, self.body.field_names) from None

    def _prepare(self) -> list[SamplingParams]:
        self._job = self.make_job()
        n, limit = self.body.n, min(MAX_CHOICES, self.engine.config.max_queued_requests)
        if (count := len(self._job.prompts) * n) > limit:  # it would never find room, so a 429 would mislead
            raise invalid("n" if n > 1 else "prompt", f"asks for {count} answers in all; the limit is {limit}")
        timeout = max(0, round(self.deadline - time.monotonic(), 2))
        return params_per_sample(with_changes(self._job.params, timeout=timeout), n)
