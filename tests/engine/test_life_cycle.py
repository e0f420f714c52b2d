"""Closing, collecting and dying, and failures that must stay local."""

import asyncio
import gc
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from engine import EngineUnavailableError, StepError
from tests.engine.support import (
    ENGINES,
    OPTIONS,
    PROMPT,
    add,
    assert_idle,
    busy,
    endless,
    greedy,
    last,
    run_python,
    step_to_end,
)
from tests.waiting import TIMEOUT_S, wait_until


def calls_that_need_the_engine(engine):
    return [
        lambda: engine.generate([PROMPT]),
        lambda: asyncio.run(engine.async_generate([PROMPT])),
        lambda: engine.stream(PROMPT),
        lambda: add(engine, PROMPT, None),
        engine.step_modern,
        engine.sleep,
        engine.wake_up,
        engine.reset,
    ]


def test_close_aborts_requests_ends_threads_and_refuses_later_calls(build, kind):
    before = set(threading.enumerate())
    with ThreadPoolExecutor(1) as pool:
        with build(kind, max_queued_requests=4) as engine:
            stream = engine.stream(PROMPT, endless())
            next(stream)
            waiting = pool.submit(engine.generate, [PROMPT] * 40, endless())
            wait_until(lambda: engine.stats().waiting == 4)
        assert {result.finish_reason for result in waiting.result(TIMEOUT_S)} == {"abort", "error"}
    assert set(threading.enumerate()) <= before
    assert last(stream).finish_reason == "abort"
    assert (engine.stats().running, engine.stats().waiting, engine.stats().used_kv_blocks) == (0, 0, 0)
    engine.close()
    engine.abort("a")
    for call in calls_that_need_the_engine(engine):
        with pytest.raises(EngineUnavailableError, match="closed"):
            call()


def test_a_request_accepted_just_before_close_is_aborted_like_the_rest(either, monkeypatch):
    with busy(either):  # so that its caller sees the end before the engine thread does
        monkeypatch.setattr(either._thread, "post", lambda *_: either._thread.stop())
        (result,) = either.generate([PROMPT], endless())
    assert (result.finish_reason, result.error) == ("abort", None)


def test_async_context_manager(either):
    async def main():
        async with either as engine:
            stream = engine.stream(PROMPT, endless())
        await engine.shutdown()
        return [output async for output in stream][-1].result

    assert asyncio.run(main()).finish_reason == "abort"
    assert "closed" in str(either.failure)


def test_a_dropped_engine_stops_its_threads_but_not_under_a_live_stream(long_model, kind):
    before = set(threading.enumerate())
    engine = ENGINES[kind].from_pretrained(long_model, **OPTIONS)
    add(engine, PROMPT, greedy(2))
    step_to_end(engine)
    engine.sleep()
    engine.wake_up()
    stream, reference = engine.stream(PROMPT, endless()), weakref.ref(engine)
    del engine
    gc.collect()
    assert not next(stream).finished
    del stream
    wait_until(lambda: reference() is None)  # with no help from the cycle collector
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_engines_are_independent(build):
    first, second = build(), build()
    streams = [engine.stream(PROMPT, endless(), "same id") for engine in (first, second)]
    first.abort("same id")
    first.close()
    assert not next(streams[1]).finished


def test_waiting_on_the_engine_thread_raises(either):
    stream = either.stream(PROMPT, endless())
    for call in (lambda: either.generate([PROMPT]), lambda: next(stream), either.sleep, either.step_modern):
        with pytest.raises(EngineUnavailableError, match="deadlock"):
            either.run_on_engine_thread(call)
    assert not next(stream).finished


def test_close_on_the_engine_thread(either):
    stream = either.stream(PROMPT, endless())
    either._thread.post(either.close)
    assert last(stream).finish_reason == "abort"


def test_an_idle_engine_uses_no_cpu(either):
    either.generate([PROMPT], greedy(3, timeout=600))
    before = either.run_on_engine_thread(time.thread_time)
    time.sleep(0.3)
    assert either.run_on_engine_thread(time.thread_time) - before < 0.01


def test_a_long_tokenization_stalls_neither_the_engine_nor_the_caller(build, tiny_model, monkeypatch):
    engine = build(model=tiny_model)
    encode, proceed = engine.tokenizer.encode, threading.Event()
    monkeypatch.setattr(engine.tokenizer, "encode", lambda text: proceed.wait(TIMEOUT_S) and encode(text))

    async def main():
        long = asyncio.create_task(engine.async_generate(["consideration " * 300], greedy(1)))
        await asyncio.sleep(0)
        assert (await engine.async_generate([PROMPT], greedy(3)))[0].generated_length == 3
        assert not long.done()
        proceed.set()
        assert (await long)[0].generated_length == 1

    asyncio.run(main())


def fail(*arguments, **options):
    raise OSError("the device fell off the bus")


def test_a_failing_step_fails_its_requests_and_the_engine_goes_on(build, kind, monkeypatch):
    engine = build(kind, max_batch_size=2)
    prompt = list(range(3, 103))
    (expected,) = engine.generate([PROMPT], greedy(3))
    victims = [add(engine, prompt, endless()), add(engine, prompt[::-1], endless())]
    queued = add(engine, PROMPT, greedy(3))
    engine.step_modern()
    with monkeypatch.context() as patch:
        patch.setattr(engine._core.executor.backend, "step", fail)
        engine.step_modern()
    step_to_end(engine)
    for result in map(engine.get_request, victims):
        assert isinstance(result.exception, StepError) and "fell off the bus" in result.error
    assert engine.get_request(queued).generated_tokens == expected.generated_tokens
    assert engine.stats().cached_kv_blocks == 0
    assert_idle(engine)


@pytest.mark.parametrize("position", [0, 70, 99])
def test_a_nan_request_fails_alone_and_leaves_nothing_cached(build, kind, long_model, tmp_path, position):
    nan_token = 400
    folder = shutil.copytree(long_model, tmp_path / "model")
    weights = load_file(f"{long_model}/model.safetensors")
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["model.embed_tokens.weight"][nan_token] = float("nan")
    save_file(weights, folder / "model.safetensors")
    engine = build(kind, folder, max_step_tokens=40)
    params = greedy(10, logit_bias={nan_token: float("-inf")})
    (expected,) = build().generate([PROMPT], params)
    nan_prompt = list(range(3, 103))
    nan_prompt[position] = nan_token

    before, bad, after = engine.generate([PROMPT, nan_prompt, PROMPT], params)
    assert (bad.finish_reason, type(bad.exception), bad.generated_tokens) == ("error", StepError, [])
    assert engine.stats().cached_kv_blocks == 0
    later = engine.generate([PROMPT] * 8, params)  # in the blocks that held the NaNs
    assert all(result.generated_tokens == expected.generated_tokens for result in [before, after, *later])
    assert_idle(engine)


@pytest.mark.parametrize("broken", ["plan", "remove"])
def test_when_the_engine_thread_dies_every_caller_gets_the_cause(build, kind, broken, monkeypatch):
    engine = build(kind, max_batch_size=2, max_queued_requests=4)
    stream = engine.stream(PROMPT, endless(), "a")
    next(stream)
    with ThreadPoolExecutor(3) as pool:
        blocked = pool.submit(engine.generate, [PROMPT], endless())
        wait_until(lambda: engine.stats().running + engine.stats().waiting == 2)
        feeding = pool.submit(asyncio.run, engine.async_generate([PROMPT] * 10, endless()))
        wait_until(lambda: engine.stats().waiting == 4)
        sleeper = pool.submit(engine.sleep)
        monkeypatch.setattr(engine._core.executor.scheduler, broken, fail)
        if broken == "remove":
            engine.abort("a")
        for result in [pool.submit(last, stream).result(TIMEOUT_S), *blocked.result(), *feeding.result()]:
            assert result.finish_reason == "error"
            assert "fell off the bus" in result.error or "asleep" in result.error
        assert "fell off the bus" in str(sleeper.exception())
    for call in calls_that_need_the_engine(engine):
        with pytest.raises(EngineUnavailableError, match="fell off the bus") as caught:
            call()
        assert isinstance(caught.value.__cause__, OSError)


def test_the_engine_imports_no_server_code():
    program = "import sys, engine; assert 'torch' not in sys.modules; from engine import *; print(*sys.modules)"
    modules = run_python("-c", program).split()
    assert not {"pytriton", "tritonclient", "deploy", "triton_models", "fastapi", "aiohttp"} & set(modules)
