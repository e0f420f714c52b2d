"""One engine under eight threads and their event loops, which give up on requests in every way there is."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

from engine import SamplingParams
from tests.engine.support import assert_idle, endless, last
from tests.waiting import wait_until

ROUNDS = 30


def make_jobs(rng):
    prefixes = [[rng.randrange(3, 515) for _ in range(40)] for _ in range(3)]
    return [
        (
            rng.choice(prefixes)[: rng.choice([0, 40])] + [rng.randrange(3, 515) for _ in range(rng.randint(1, 30))],
            SamplingParams(
                num_tokens_to_generate=rng.randint(1, 40),
                top_k=rng.choice([1, 5]),
                seed=index,
                repetition_penalty=rng.choice([1, 1.2]),
                priority=rng.randint(-1, 1),
            ),
        )
        for index in range(24)
    ]


class Caller:
    """Each method is one thing that a user does. Results of requests left alone go to `survivors`."""

    def __init__(self, engine, jobs, seed):
        self.engine, self.jobs, self.rng = engine, jobs, random.Random(seed)
        self.survivors, self.aborted = [], []
        self.kept = []  # streams and tasks that only the engine can notice are abandoned

    def job(self):
        index = self.rng.randrange(len(self.jobs))
        return index, *self.jobs[index]

    def doomed_stream(self):
        return self.engine.stream(self.job()[1], endless())

    def generate(self):
        indices, prompts, params = zip(*[self.job() for _ in range(3)], strict=True)
        self.survivors += zip(indices, self.engine.generate(prompts, params), strict=True)

    def abort(self):
        index, prompt, params = self.job()
        stream = self.engine.stream(prompt, params)
        if self.rng.random() < 0.7:
            next(stream)
        self.engine.abort(stream.request_id)
        self.aborted += [(index, output.result) for output in stream if output.finished]

    def drop(self):
        next(self.doomed_stream())

    def time_out(self):
        stream = self.engine.stream(self.job()[1], endless(timeout=self.rng.random() / 50))
        assert last(stream).finish_reason in ("timeout", "length")  # the small cache limits the context

    def close_a_loop(self):
        loop = self.rng.choice([asyncio.new_event_loop, uvloop.new_event_loop])()
        task = loop.create_task(self.engine.async_generate([self.job()[1]], endless()))
        task._log_destroy_pending = False
        self.kept.append(task)
        loop.run_until_complete(asyncio.sleep(self.rng.random() / 200))
        loop.close()

    def run_a_loop(self):
        async def main():
            actions = [self.async_generate, self.async_stream, self.cancel, self.generate_inside_the_loop]
            await asyncio.gather(*[action() for action in self.rng.choices(actions, [3, 3, 3, 1], k=3)])

        self.rng.choice([asyncio.run, uvloop.run])(main())

    async def generate_inside_the_loop(self):
        self.generate()

    async def async_generate(self):
        index, prompt, params = self.job()
        self.survivors.append((index, (await self.engine.async_generate([prompt], params))[0]))

    async def async_stream(self):
        index, prompt, params = self.job()
        outputs = [output async for output in self.engine.stream(prompt, params)]
        assert [token for output in outputs for token in output.tokens] == outputs[-1].result.generated_tokens
        self.survivors.append((index, outputs[-1].result))

    async def cancel(self):
        stream = self.doomed_stream()
        self.kept.append(stream)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(self.rng.random() / 50):
                outputs = [output async for output in stream]
                assert outputs[-1].result.finish_reason == "length"  # it filled the context first
                await asyncio.Event().wait()

    def run(self):
        actions = [self.generate, self.abort, self.drop, self.close_a_loop, self.run_a_loop, self.time_out]
        for action in self.rng.choices(actions, [2, 2, 1, 1, 4, 1], k=ROUNDS):
            action()


@pytest.mark.parametrize("seed", [0, 1])
def test_survivors_equal_their_solo_results_and_every_block_comes_back(build, kind, seed):
    jobs, solo_engine = make_jobs(random.Random(seed)), build(prefix_cache_bytes=0)
    solo = [solo_engine.generate([prompt], params)[0] for prompt, params in jobs]
    engine = build(kind, kv_cache_bytes=14 * solo_engine.stats().kv_block_bytes, max_step_tokens=48)
    callers = [Caller(engine, jobs, 8 * seed + index) for index in range(8)]
    with ThreadPoolExecutor(len(callers)) as pool:
        list(pool.map(Caller.run, callers))

    survivors = [entry for caller in callers for entry in caller.survivors]
    assert len(survivors) > 50
    for index, result in survivors:
        assert result.generated_tokens == solo[index].generated_tokens
        assert result.finish_reason == solo[index].finish_reason
    for index, result in (entry for caller in callers for entry in caller.aborted):
        assert result.generated_tokens == solo[index].generated_tokens[: result.generated_length]
    assert engine.stats().prefix_hit_tokens > 0
    wait_until(lambda: not engine.has_unfinished_requests())
    assert_idle(engine)
