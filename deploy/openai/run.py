"""Runs a job on the engine, and gives its reply whole or in chunks. It needs no HTTP."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable

from deploy.openai.bodies import MAX_CHOICES
from deploy.openai.errors import from_engine, invalid
from deploy.openai.job import Job, Json
from engine import EngineError, EngineUnavailableError, InferenceEngine, SamplingParams, Stream, StreamOutput

Outputs = AsyncGenerator[tuple[int, StreamOutput], None]


class Run:
    """Fails with `ApiError`. Whatever ends it early, a cancellation included, aborts its work in the engine."""

    def __init__(self, engine: InferenceEngine, job: Job, model: str, deadline: float) -> None:
        self._engine = engine
        self._job = job
        self._deadline = deadline  # by time.monotonic()
        kind = job.chunk_object if job.body.stream else job.reply_object
        self._head = {"id": job.id, "object": kind, "created": job.created, "model": model}
        self._finished: dict[int, StreamOutput] = {}

    async def whole(self) -> Json:
        async with self._submitted() as outputs:
            async for index, output in outputs:
                self._finish(index, output)
        # Log-probs can make a reply thousands of times larger.
        return await asyncio.to_thread(self._render) if self._job.params.return_log_probs else self._render()

    async def stream(self, deliver: Callable[[Json], Awaitable[None]]) -> None:
        with_usage = self._job.body.stream_options.include_usage
        head = {**self._head, "usage": None} if with_usage else self._head
        async with self._submitted() as outputs:
            async for index, output in outputs:
                if output.finished:
                    self._finish(index, output)
                if (chunk := self._choices[index].chunk(output)) is not None:
                    await deliver({**head, "choices": [{"index": index, **chunk}]})
        if with_usage:
            await deliver({**head, "choices": [], "usage": self._usage()})

    @contextlib.asynccontextmanager
    async def _submitted(self) -> AsyncIterator[Outputs]:
        try:
            params = await asyncio.to_thread(self._prepare)
            with contextlib.ExitStack() as stack:
                pairs = itertools.product(self._job.prompts, params)
                streams = [stack.enter_context(self._engine.stream(*pair)) for pair in pairs]
                outputs = _alone(streams[0]) if len(streams) == 1 else _interleaved(streams)
                async with contextlib.aclosing(outputs):
                    yield outputs
        except EngineError as error:
            raise from_engine(error, self._job.field_names) from None

    def _prepare(self) -> list[SamplingParams]:
        job = self._job
        job.prepare()
        count, limit = len(job.prompts) * job.body.n, min(MAX_CHOICES, self._engine.config.max_queued_requests)
        if count > limit:  # it would never find room, so a 429 would mislead
            raise invalid("n" if job.body.n > 1 else "prompt", f"asks for {count} answers in all; the limit is {limit}")
        self._choices = [job.new_choice(prompt) for prompt in job.prompts for _ in range(job.body.n)]
        return job.params_per_choice(timeout=max(0, round(self._deadline - time.monotonic(), 2)))

    def _render(self) -> Json:
        choices = [{"index": i, **choice.whole(self._finished[i])} for i, choice in enumerate(self._choices)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def _finish(self, index: int, output: StreamOutput) -> None:
        assert output.result is not None
        if output.result.finish_reason not in ("stop", "length"):
            raise output.result.exception or EngineUnavailableError("the engine gave up the request as it closed")
        self._finished[index] = output

    def _usage(self) -> Json:
        results = [output.result for _, output in sorted(self._finished.items()) if output.result is not None]
        per_prompt = results[:: self._job.body.n]
        prompt_tokens = sum(len(result.prompt_tokens) for result in per_prompt)
        completion_tokens = sum(result.generated_length for result in results)
        reasoning = sum(choice.reasoning_tokens(result) for choice, result in zip(self._choices, results, strict=True))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in per_prompt)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


async def _alone(stream: Stream) -> Outputs:
    async for output in stream:
        yield 0, output


async def _interleaved(streams: list[Stream]) -> Outputs:
    """Not with `asyncio.wait`, which goes through every stream each time that one has an output."""
    reads: dict[asyncio.Future[StreamOutput], int] = {}
    done: asyncio.Queue[asyncio.Future[StreamOutput]] = asyncio.Queue()  # holds one read of a stream at most

    def read_next(index: int) -> None:
        reads[read := asyncio.ensure_future(anext(streams[index]))] = index
        read.add_done_callback(done.put_nowait)

    try:
        for index in range(len(streams)):
            read_next(index)
        while reads:
            read = await done.get()
            index, output = reads.pop(read), read.result()
            if not output.finished:
                read_next(index)
            yield index, output
    finally:
        for read in reads:
            read.cancel()
