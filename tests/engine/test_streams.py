"""Streams, and the ways in which a caller gives up on a request."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

from engine import InvalidRequestError, Status
from tests.engine.support import PROMPT, add, assert_idle, busy, endless, greedy, last, step_to_end
from tests.waiting import wait_until


async def read(stream):
    return await anext(stream)


def test_outputs_add_up_to_the_result(either):
    params = greedy(40, return_log_probs=True, top_n_logprobs=2)
    outputs = list(either.stream(PROMPT, params, request_id="a"))
    result = outputs[-1].result
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert (result.request_id, result.status, result.merge()) == ("a", Status.COMPLETED, result)
    assert [token for output in outputs for token in output.tokens] == result.generated_tokens
    assert [value for output in outputs for value in output.log_probs] == result.generated_log_probs
    assert [top for output in outputs for top in output.top_n_ids] == result.generated_top_n_ids
    assert result.generated_tokens == either.generate([PROMPT], params)[0].generated_tokens
    assert 0 < result.ttft < result.latency


def test_a_stream_runs_unread_and_a_late_reader_gets_it_whole(either):
    stream = either.stream(PROMPT, greedy(30))
    assert_idle(either)
    assert [len(output.tokens) for output in stream] == [30]
    assert list(stream) == []


def test_streaming_interval_groups_tokens(either):
    stream = either.get_stream_generator(add(either, PROMPT, greedy(9, streaming_interval=3)))
    for _ in range(5):
        either.step_modern()
    assert len(next(stream).tokens) == 3
    step_to_end(either)
    assert len(next(stream).tokens) == 6


def test_one_stream_moves_between_threads_and_loops(either):
    stream = either.stream(PROMPT, endless())
    with ThreadPoolExecutor(1) as pool:
        outputs = [asyncio.run(read(stream)), next(stream), uvloop.run(read(stream))]
        outputs += [pool.submit(asyncio.run, read(stream)).result(), next(stream)]
    assert not any(output.finished for output in outputs)
    stream.close()
    outputs += stream
    assert [token for output in outputs for token in output.tokens] == outputs[-1].result.generated_tokens


def test_two_readers_share_a_stream_without_loss(dynamic):
    stream = dynamic.stream(PROMPT, greedy(200))
    with ThreadPoolExecutor(2) as pool:
        outputs = [output for share in pool.map(list, [stream] * 2) for output in share]
    assert sum(len(output.tokens) for output in outputs) == 200
    assert sum(output.finished for output in outputs) == 1


def test_a_loop_is_woken_once_per_step_for_all_its_streams(dynamic):
    class CountingLoop(asyncio.SelectorEventLoop):
        wakeups = 0

        def call_soon_threadsafe(self, *arguments, **options):
            self.wakeups += 1
            return super().call_soon_threadsafe(*arguments, **options)

    async def drain(stream):
        return [output async for output in stream]

    async def main():
        await asyncio.gather(*[drain(dynamic.stream(PROMPT, greedy(50))) for _ in range(8)])
        return asyncio.get_running_loop().wakeups

    with asyncio.Runner(loop_factory=CountingLoop) as runner:
        assert runner.run(main()) <= dynamic.stats().steps


def test_a_dropped_stream_frees_its_blocks_before_the_next_step(either):
    stream = either.stream(PROMPT, endless())
    next(stream)
    with busy(either):
        steps = either.stats().steps
        assert either.stats().used_kv_blocks > 0
        del stream
    assert_idle(either)
    assert either.stats().steps <= steps + 1


def test_leaving_a_with_block_aborts(either):
    async def main():
        async with either.stream(PROMPT, endless()) as stream:
            await anext(stream)
        return stream

    with either.stream(PROMPT, endless()) as stream:
        next(stream)
    assert last(stream).finish_reason == last(asyncio.run(main())).finish_reason == "abort"


@pytest.mark.parametrize("cancelled_while", ["reading", "doing something else"])
def test_cancelling_the_reader_aborts_a_stream_that_is_still_held(dynamic, cancelled_while):
    stream, unrelated = dynamic.stream(PROMPT, endless()), dynamic.stream(PROMPT, endless())
    wait_until(lambda: dynamic.stats().running == 2)  # or one alone would not mean that the other has ended

    async def reader(started):
        async for _ in stream:
            started.set()
            if cancelled_while != "reading":
                await asyncio.Event().wait()

    async def main():
        started = asyncio.Event()
        task = asyncio.create_task(reader(started))
        await started.wait()
        with busy(dynamic):  # the task is gone, as far as it can be, before the engine looks
            task.cancel()
            await asyncio.wait([task])
            del task
            await asyncio.sleep(0)
            gc.collect()

    asyncio.run(main())
    wait_until(lambda: dynamic.stats().running == 1)
    assert last(stream).finish_reason == "abort"
    assert not next(unrelated).finished


def test_a_stream_dropped_with_the_task_that_returned_it_is_aborted(dynamic):
    async def open_stream():
        return dynamic.stream(PROMPT, endless())

    asyncio.run(open_stream())
    assert_idle(dynamic)


def test_cancelling_async_generate_aborts_running_and_queued_requests(either):
    async def main():
        task = asyncio.create_task(either.async_generate([PROMPT] * 20, endless()))
        await asyncio.to_thread(wait_until, lambda: either.stats().running == 8)
        assert either.stats().waiting == 12
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert_idle(either)


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_a_closed_loop_aborts_its_requests_and_no_others(dynamic, new_loop):
    async def drain():
        async for _ in dynamic.stream(PROMPT, endless()):
            pass

    async def await_added():
        await dynamic.add_request("added", PROMPT, endless())

    unrelated = dynamic.stream(PROMPT, endless())
    loop = new_loop()
    tasks = list(map(loop.create_task, [drain(), await_added(), dynamic.async_generate([PROMPT], endless())]))
    loop.run_until_complete(asyncio.to_thread(wait_until, lambda: dynamic.stats().running == 4))
    loop.close()
    wait_until(lambda: dynamic.stats().running == 1)
    assert not next(unrelated).finished
    assert not any(task.done() for task in tasks)


def test_abort_reaches_a_queued_request_and_ignores_unknown_ids(build, kind):
    engine = build(kind, max_batch_size=1)
    running, queued = engine.stream(PROMPT, endless(), 1), engine.stream(PROMPT, endless(), 2)
    next(running)
    engine.abort("nobody")
    engine.abort(2)
    result = last(queued)
    assert (result.finish_reason, result.status, result.generated_tokens) == ("abort", Status.FAILED, [])
    engine.run_on_engine_thread(lambda: engine.abort(1))
    assert last(running).finish_reason == "abort"


def test_an_id_in_use_is_refused(either):
    stream = either.stream(PROMPT, endless(), "a")
    with pytest.raises(InvalidRequestError, match="request_id 'a' is already in use"):
        either.stream(PROMPT, greedy(1), "a")
    assert not next(stream).finished


@pytest.mark.parametrize("ending", ["abort", "close", "timeout"])
def test_an_id_is_free_once_its_caller_has_seen_or_caused_the_end(either, ending):
    with busy(either):
        first = either.stream(PROMPT, endless(timeout=0 if ending == "timeout" else None), "a")
        {"abort": lambda: either.abort("a"), "close": first.close, "timeout": lambda: last(first)}[ending]()
        second = either.stream(PROMPT, endless(), "a")
    assert not next(second).finished
    either.abort("a")
    assert last(second).finish_reason == "abort"
    assert_idle(either)
