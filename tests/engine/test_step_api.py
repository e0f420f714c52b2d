import asyncio
import concurrent.futures
import threading
import time

import pytest

from engine import EngineUnavailableError, InvalidRequestError, Status
from tests.engine.support import PROMPT, add, assert_idle, busy, endless, greedy, step_to_end
from tests.waiting import TIMEOUT_S, wait_until


def test_add_request_only_queues_and_each_call_is_one_step(either):
    short, long = add(either, PROMPT, greedy(1)), add(either, PROMPT, greedy(3))
    for _ in range(3):
        either.run_on_engine_thread(lambda: None)
    assert either.stats().steps == 0 and either.get_request(long).status == Status.WAITING_IN_QUEUE

    report = either.step_modern()
    assert set(report) == {"active_request_ids", "finished_request_records", "step_time", "cuda_graph_request_count"}
    assert report["active_request_ids"] == [long] and report["step_time"] > 0
    assert [record.merge().request_id for record in report["finished_request_records"]] == [short]

    (active,), finished, _ = either.step(None)
    assert (active.status, active.generated_length, finished) == (Status.ACTIVE_AND_GENERATING_TOKENS, 2, [])

    assert asyncio.run(either.async_step())["finished_request_records"] == [either.get_request(long)]
    assert not either.has_unfinished_requests()
    assert either.step_modern()["finished_request_records"] == []
    assert either.stats().steps == 3


def test_requests_that_end_outside_a_step_are_reported_once(either):
    ids = [add(either, [], None), add(either, PROMPT, greedy(0)), add(either, PROMPT, endless(timeout=0))]
    ids.append(add(either, PROMPT, endless()))
    either.abort(ids[-1])
    assert_idle(either)
    reported = [(result.request_id, result.finish_reason) for result in step_to_end(either)]
    assert sorted(reported) == sorted(zip(ids, ["error", "length", "timeout", "abort"], strict=True))


def test_a_step_loop_cannot_miss_a_request_that_is_just_ending(dynamic, monkeypatch):
    from engine.request import Request

    snapshot, seen = Request.snapshot, []

    def watched(*arguments):
        seen.append(dynamic.has_unfinished_requests())
        return snapshot(*arguments)

    monkeypatch.setattr(Request, "snapshot", watched)
    dynamic.add_request(1, [], None).result()
    assert seen == [True]


def test_a_step_waits_for_a_prompt_that_is_prepared_elsewhere(build, kind, tiny_model):
    engine = build(kind, tiny_model)
    add(engine, "consideration " * 300, greedy(1))
    assert len(engine.step_modern()["finished_request_records"]) == 1


def test_async_forms_leave_the_loop_free(either):
    async def main():
        add(either, PROMPT, greedy(2))
        for call in (either.async_step, either.run_engine_async, either.async_sleep, either.async_wake_up):
            with busy(either):
                task = asyncio.create_task(call())
                await asyncio.sleep(0.01)
                assert not task.done()
            await task
        with busy(either):
            task = asyncio.create_task(either.shutdown())
            await asyncio.sleep(0.01)
            assert not task.done()
        await task

    asyncio.run(main())


def test_any_loop_or_thread_can_wait_for_the_future(dynamic):
    future = dynamic.add_request(7, PROMPT, greedy(3))
    with pytest.raises(TimeoutError):
        future.result(timeout=0.01)

    async def wait():
        return await future

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        waiters = [pool.submit(asyncio.run, wait()), pool.submit(asyncio.run, wait()), pool.submit(future.result, 1e18)]
        (record,) = step_to_end(dynamic)
        assert all(waiter.result() is record for waiter in waiters)
    assert asyncio.run(wait()) is record and future.exception() is None


def test_futures_work_with_the_asyncio_helpers(dynamic):
    async def main():
        driver = asyncio.create_task(dynamic.run_engine())
        futures = [dynamic.add_request(index, PROMPT, greedy(10 * index + 5)) for index in range(4)]
        threads = []
        futures[0].add_done_callback(lambda future: threads.append(threading.current_thread()))
        assert await asyncio.wait(futures[:2]) == (set(futures[:2]), set())
        assert (await asyncio.wrap_future(futures[2])).generated_length == 25
        assert [result.request_id for result in await asyncio.gather(*futures)] == [0, 1, 2, 3]
        assert threads == [threading.current_thread()]
        assert not dynamic.has_unfinished_requests()
        await dynamic.shutdown()
        await driver

    asyncio.run(main(), debug=True)


def test_cancelling_the_future_aborts(dynamic):
    async def main():
        future = dynamic.add_request(1, PROMPT, endless())
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 0.01)
        assert future.cancelled() and future.cancel()
        with pytest.raises(asyncio.CancelledError):
            await future
        assert concurrent.futures.wait([future], timeout=TIMEOUT_S).done == {future}

    asyncio.run(main())
    assert [result.finish_reason for result in step_to_end(dynamic)] == ["abort"]


def test_a_request_that_is_waited_for_runs_even_if_nobody_steps(either, monkeypatch):
    monkeypatch.setattr("engine.api.future.UNSTEPPED_TIMEOUT", 0.01)
    stream = either.get_stream_generator(add(either, PROMPT, greedy(5)))
    assert sum(len(output.tokens) for output in stream) == 5


def test_a_long_step_is_not_mistaken_for_no_steps(dynamic, monkeypatch):
    monkeypatch.setattr("engine.api.future.UNSTEPPED_TIMEOUT", 0.1)
    backend, stepping = dynamic._core.executor.backend, threading.Event()
    step = backend.step

    def slow_step(*arguments):
        stepping.set()
        time.sleep(0.4)
        return step(*arguments)

    monkeypatch.setattr(backend, "step", slow_step)
    future = dynamic.add_request(1, PROMPT, greedy(2))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        first_step = pool.submit(dynamic.step_modern)
        stepping.wait(TIMEOUT_S)
        with pytest.raises(TimeoutError):
            future.result(timeout=0.25)
        first_step.result()
    for _ in range(3):
        dynamic.run_on_engine_thread(lambda: None)
    assert dynamic.stats().steps == 1


def test_cancelling_run_engine_pauses_added_requests(dynamic):
    async def main():
        driver = asyncio.create_task(dynamic.run_engine())
        dynamic.add_request(1, PROMPT, endless())
        await asyncio.to_thread(wait_until, lambda: dynamic.stats().steps > 2)
        driver.cancel()
        await asyncio.wait([driver])

    asyncio.run(main())
    counts = {dynamic.run_on_engine_thread(lambda: dynamic.stats().steps) for _ in range(5)}
    assert len(counts) == 1 and dynamic.stats().running == 1


def test_run_engine_raises_when_the_engine_dies(dynamic):
    async def main():
        driver = asyncio.create_task(dynamic.run_engine())
        await asyncio.sleep(0)
        dynamic._thread.post(lambda: 1 / 0)
        await driver

    with pytest.raises(EngineUnavailableError, match="ZeroDivisionError"):
        asyncio.run(main())


def test_run_engine_async_feeds_stream_generators(either):
    async def count(stream):
        return sum([len(output.tokens) async for output in stream])

    async def main():
        ids = [add(either, PROMPT, greedy(length)) for length in (9, 3)]
        streams = map(either.get_stream_generator, ids)
        results, *counts = await asyncio.gather(either.run_engine_async(), *map(count, streams))
        assert ([result.request_id for result in results], counts) == (ids, [9, 3])

    asyncio.run(main())


def test_reset(either):
    request_id = add(either, list(range(3, 103)), endless())
    either.step_modern()
    either.reset()
    assert not either.has_unfinished_requests() and either.stats().cached_kv_blocks == 0
    for call in (either.get_request, either.get_stream_generator):
        with pytest.raises(InvalidRequestError, match="request_id"):
            call(request_id)
    assert_idle(either)


def test_megatron_arguments_of_the_static_engine(build, tiny_model):
    engine = build("static", tiny_model)
    bos = engine.tokenizer.pretrained.bos_token_id
    (first,) = engine.generate(prompts=[PROMPT], add_BOS=True, common_inference_params=greedy(3))
    assert (first.prompt_tokens, first.generated_length) == ([bos, *PROMPT], 3)
    (again,) = engine.generate(inference_requests=[first])
    engine.add_request(inference_request=first)
    engine.add_request(PROMPT, add_BOS=True, sampling_params=greedy(3), streaming=True)
    assert [result.generated_tokens for result in (again, *engine.run_engine())] == [first.generated_tokens] * 3
    for field, call in [
        ("encoder_prompts", lambda: engine.generate([PROMPT], encoder_prompts=["a"])),
        ("encoder_prompt", lambda: engine.add_request(PROMPT, encoder_prompt="a")),
        ("sampling_params", lambda: engine.generate([PROMPT], {"top_k": 1}, add_BOS=True)),
    ]:
        with pytest.raises(InvalidRequestError, match=field):
            call()
