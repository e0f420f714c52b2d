"""Seven ways to use an engine with event loops that have hung or broken other engines.

Each takes a function that builds an engine. Those about exit never close theirs.
"""

import asyncio

import numpy as np
import torch

from engine import SamplingParams
from tests.engine.support import PROMPT, add, assert_idle, endless, greedy, last, step_to_end

LEFT_OPEN = []  # so that the interpreter's exit, not the garbage collector, meets these engines


def sync_calls_inside_a_loop(build):
    def calls():
        (generated,) = engine.generate([PROMPT], greedy(4))
        add(engine, PROMPT, greedy(4))
        (stepped,) = step_to_end(engine)
        assert generated.generated_length == 4
        return generated.generated_tokens, stepped.generated_tokens

    async def callback():
        return calls()

    with build() as engine:
        generated, stepped = calls()
        assert generated == stepped
        assert asyncio.run(callback()) == (generated, stepped)


def other_tasks_keep_running(build):
    """The request ends only if another task on the same loop gets to end it."""

    async def end_it():
        while not (running := await asyncio.to_thread(engine.run_on_engine_thread, lambda: engine.context.request_ids)):
            await asyncio.sleep(0)
        engine.abort(running[0])

    async def main():
        (result,), _ = await asyncio.gather(engine.async_generate([PROMPT], endless()), end_it())
        assert result.finish_reason == "abort"

    with build() as engine:
        asyncio.run(main())


def any_scalar_as_metadata(build):
    def read_row():
        return {name: (column.dtype, column.item()) for name, column in engine.context.request_metadata.items()}

    with build() as engine:
        for convert in (lambda value: value, lambda value: np.array(value)[()], np.array, torch.tensor):
            values = {"temperature": 0.5, "top_k": 3, "top_p": 1, "termination_id": -1, "return_log_probs": True}
            add(engine, PROMPT, SamplingParams(**{name: convert(value) for name, value in values.items()}))
            engine.step_modern()
            assert engine.run_on_engine_thread(read_row) == {
                "temperature": (torch.float32, 0.5),
                "top_k": (torch.int32, 3),
                "top_p": (torch.float32, 1.0),
                "termination_id": (torch.int64, -1),
                "return_log_probs": (torch.bool, True),
                "skip_prompt_log_probs": (torch.bool, False),
                "top_n_logprobs": (torch.int32, 0),
            }
            engine.reset()


def two_asyncio_runs(build):
    async def first_output(index):
        return await anext(engine.stream([3 + index], endless()))

    async def one_round(wake=False, sleep=False):
        if wake:
            assert await engine.async_is_sleeping()
            await engine.async_wake_up()
        outputs = await asyncio.gather(*map(first_output, range(50)))
        assert all(output.tokens for output in outputs)
        if sleep:
            await engine.async_sleep()

    with build() as engine:
        asyncio.run(one_round())
        asyncio.run(one_round(sleep=True))
        asyncio.run(one_round(wake=True))
        assert_idle(engine)


async def _count_tokens(stream):
    return sum([len(output.tokens) async for output in stream])


async def _two_streams(engine):
    LEFT_OPEN.append(engine)
    streams = [engine.stream(PROMPT, greedy(100)), engine.stream(PROMPT[::-1], greedy(100))]
    counts = await asyncio.wait_for(asyncio.gather(*map(_count_tokens, streams)), 3600)
    assert counts == [100, 100]


def exit_when_built_outside_a_loop(build):
    asyncio.run(_two_streams(build()))


def exit_when_built_inside_a_loop(build):
    async def main():
        await _two_streams(build())

    asyncio.run(main())


def exit_after_sequential_requests(build):
    async def main():
        engine = build()
        LEFT_OPEN.append(engine)
        for _ in range(3):
            assert await _count_tokens(engine.stream(PROMPT, greedy(5))) == 5

    asyncio.run(main())


def abort_inside_the_stream(build):
    async def main():
        for _ in range(3):
            async for output in engine.stream(PROMPT, endless(), request_id="a"):
                engine.abort("a")
                engine.abort("a")
                result = output.result
            assert result.finish_reason == "abort" and result.generated_tokens
            engine.abort("a")

    with build() as engine:
        asyncio.run(main())
        assert last(engine.stream(PROMPT, greedy(3))).finish_reason == "length"
        assert_idle(engine)


IN_PROCESS = [
    sync_calls_inside_a_loop,
    other_tasks_keep_running,
    any_scalar_as_metadata,
    two_asyncio_runs,
    abort_inside_the_stream,
]
ABOUT_EXIT = [exit_when_built_outside_a_loop, exit_when_built_inside_a_loop, exit_after_sequential_requests]
