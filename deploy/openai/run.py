"""Runs a job on the engine, and hands the outputs to its reply. It needs no HTTP."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic_core import to_jsonable_python

from deploy.openai.bodies import MAX_CHOICES, GenerationBody
from deploy.openai.errors import from_engine, invalid
from deploy.openai.job import Job
from deploy.openai.log_probs import within_log_prob_limit
from deploy.openai.reply import Json, Outputs
from engine import EngineError, EngineUnavailableError, InferenceEngine
from engine.api.merge import merge_streams
from engine.api.samples import SharedPromptScores, params_per_sample
from engine.params import with_changes

T = TypeVar("T")

# The loop renders this many tokens or log-probs at once, which takes a few milliseconds. More go to a thread.
MAX_ENTRIES_ON_LOOP = 4096
_BYTES_PER_WRITE = 2**18
_ABORTED = "the engine gave up the request as it closed"


@dataclass
class Run:
    """Fails with `ApiError`. Whatever ends it early, a cancellation included, aborts its work in the engine."""

    engine: InferenceEngine
    body: GenerationBody
    make_job: Callable[[], Job]
    deadline: float  # by time.monotonic()
    # None is the loop's default executor.
    preparing: Executor | None = None
    rendering: Executor | None = None
    adapter: str | None = None

    async def whole(self, encode: Callable[[Json], Any] = to_jsonable_python) -> Any:
        finished: Outputs = {}
        async for outputs in self._outputs():
            finished |= outputs
        return await self._render(finished, lambda: encode(self._job.reply.whole(finished)))

    async def stream(self, deliver: Callable[[bytes], Awaitable[None]]) -> None:
        async with contextlib.aclosing(self._outputs()) as groups:
            async for outputs in groups:
                events = self._job.reply.events(outputs)
                while data := await self._render(outputs, _next_write, events):
                    await deliver(data)

    def error_event(self, error: Json) -> bytes:
        return self._job.reply.error_event(error)

    async def _outputs(self) -> AsyncGenerator[Outputs, None]:
        try:
            scores = await asyncio.get_running_loop().run_in_executor(self.preparing, self._prepare)
            with contextlib.ExitStack() as stack:
                pairs = itertools.product(self._job.prompts, scores.samples)
                streams = [stack.enter_context(self.engine.stream(*pair)) for pair in pairs]
                async with contextlib.aclosing(merge_streams(streams)) as groups:
                    async for outputs in groups:
                        for result in (output.result for output in outputs.values()):
                            if result is not None and result.finish_reason not in ("stop", "length"):
                                raise result.exception or EngineUnavailableError(_ABORTED)
                        if outputs := scores.share(outputs):
                            yield outputs
        except EngineError as error:
            raise from_engine(error, self.body.field_names) from None

    def _prepare(self) -> SharedPromptScores:
        n, limit = self.body.answers_per_prompt, min(MAX_CHOICES, self.engine.config.max_queued_requests)
        if (count := self.body.num_prompts * n) > limit:  # it would never find room, so a 429 would mislead
            raise invalid("n" if n > 1 else "prompt", f"asks for {count} answers in all; the limit is {limit}")
        self._job = job = self.make_job()
        params = within_log_prob_limit(job.params, list(map(len, job.prompts)), n, self.engine.max_seq_len)
        timeout = max(0, round(self.deadline - time.monotonic(), 2))
        params = with_changes(params, timeout=timeout, lora_name=self.adapter)
        return SharedPromptScores(params_per_sample(params, n))

    async def _render(self, outputs: Outputs, render: Callable[..., T], *arguments: Any) -> T:
        tokens = sum(each.result.generated_length if each.result else len(each.tokens) for each in outputs.values())
        entries = (tokens + self._job.reply.extra_tokens(outputs)) * (1 + self._job.params.top_n_logprobs)
        if entries <= MAX_ENTRIES_ON_LOOP:
            return render(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self.rendering, render, *arguments)


def _next_write(events: Iterator[bytes]) -> bytes:
    """Events that are ready together share a write. Empty once there are no more."""
    data = bytearray()
    while len(data) < _BYTES_PER_WRITE and (event := next(events, None)):
        data += event
    return bytes(data)
