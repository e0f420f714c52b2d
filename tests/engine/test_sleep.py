import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from engine import EngineUnavailableError, InvalidRequestError
from tests.checkpoints import save_tiny
from tests.engine.support import PROMPT, add, assert_idle, endless, greedy, last
from tests.waiting import wait_until


@pytest.mark.parametrize("level", [1, 2])
def test_answers_are_the_same_after_waking(with_and_without_replicas, either, level):
    prompt = list(range(3, 103))
    (before,) = either.generate([prompt], greedy(5))
    for _ in range(2):
        either.sleep(level)
        assert either.is_sleeping() and either.stats().cached_kv_blocks == 0
    for _ in range(2):
        either.wake_up()
        assert not either.is_sleeping()
    (after,) = either.generate([prompt], greedy(5))
    assert (after.generated_tokens, after.cached_tokens) == (before.generated_tokens, 0)


def test_sleep_finishes_running_queued_and_added_requests(with_and_without_replicas, build, kind):
    engine = build(kind, max_batch_size=1)
    streams = [engine.stream(PROMPT, greedy(20)) for _ in range(3)]
    added = add(engine, PROMPT, greedy(20))
    engine.sleep()
    assert [result.generated_length for result in (*map(last, streams), engine.get_request(added))] == [20] * 4


def test_requests_that_arrive_during_sleep(with_and_without_replicas, either):
    either.sleep()
    long_timeout, short_timeout = (
        either.stream(PROMPT, greedy(3, timeout=600)),
        either.stream(PROMPT, greedy(3, timeout=0.01)),
    )
    aborted = either.stream(PROMPT, greedy(3, timeout=600))
    aborted.close()
    (no_deadline,) = either.generate([PROMPT], greedy(3))
    assert isinstance(no_deadline.exception, EngineUnavailableError) and "asleep" in no_deadline.error
    assert (last(short_timeout).finish_reason, last(aborted).finish_reason) == ("timeout", "abort")
    assert either.stats().steps == 0
    asyncio.run(either.async_wake_up())
    assert last(long_timeout).generated_length == 3
    assert_idle(either)


def test_waking_calls_off_a_sleep_that_is_still_waiting(with_and_without_replicas, dynamic):
    stream = dynamic.stream(PROMPT, endless())
    with ThreadPoolExecutor(1) as pool:
        sleeper = pool.submit(dynamic.sleep)
        wait_until(lambda: dynamic.generate([PROMPT], greedy(1))[0].error)
        assert not dynamic.is_sleeping()
        dynamic.wake_up()
        sleeper.result()
    assert not dynamic.is_sleeping() and not next(stream).finished


def test_a_failed_wake_up_can_be_tried_again(with_and_without_replicas, build, tmp_path):
    engine = build(model=save_tiny(tmp_path / "model"))
    engine.sleep(2)
    os.rename(tmp_path / "model", tmp_path / "away")
    with pytest.raises(Exception, match="cannot load"):
        engine.wake_up()
    assert engine.is_sleeping()
    os.rename(tmp_path / "away", tmp_path / "model")
    engine.wake_up()
    assert engine.generate([PROMPT], greedy(2))[0].generated_length == 2


@pytest.mark.parametrize("level", [0, 3, "deep"])
def test_bad_level(dynamic, level):
    with pytest.raises(InvalidRequestError, match="level"):
        dynamic.sleep(level)


def test_memory_is_really_released(build, tmp_path):
    shape = {"head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 16, "vocab_size": 2**18}
    engine = build(model=save_tiny(tmp_path, **shape), kv_cache_bytes=2**26)
    engine.generate([[start + 3] * 255 for start in range(8)], greedy(1))  # touches the whole cache
    weight_bytes = engine._core.executor.backend.weight_bytes
    resident = [psutil.Process().memory_info().rss]
    for level in (1, 2):
        engine.sleep(level)
        resident.append(psutil.Process().memory_info().rss)
    assert resident[0] - resident[1] > 0.8 * 2**26
    assert resident[1] - resident[2] > 0.4 * weight_bytes  # the embedding, half of them, is paged in by row
