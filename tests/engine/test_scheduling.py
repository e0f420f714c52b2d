"""Batching, queues, deadlines and limits, as a caller sees them."""

import asyncio

import numpy as np
import pytest
import torch

from engine import InvalidRequestError, QueueFullError, RequestTimeoutError, SamplingParams, Status
from tests.engine.support import PROMPT, add, assert_idle, busy, endless, greedy, last, step_to_end


def test_a_short_request_joins_a_dynamic_batch(dynamic):
    long = dynamic.stream(PROMPT, endless())
    next(long)
    assert dynamic.generate([PROMPT], greedy(5))[0].generated_length == 5
    assert not next(long).finished


def test_a_short_request_waits_for_a_static_batch(build):
    engine = build("static")
    batch = [add(engine, PROMPT, greedy(2)), add(engine, PROMPT, greedy(20))]
    engine.step_modern()
    late = add(engine, PROMPT, greedy(1))
    assert [result.request_id for result in step_to_end(engine)] == [*batch, late]
    assert engine.stats().steps == 21


def test_priorities_order_the_queue(build, kind):
    engine = build(kind, max_batch_size=1)
    low, normal, high = (add(engine, PROMPT, greedy(2, priority=priority)) for priority in (5, 0, -5))
    assert [result.request_id for result in step_to_end(engine)] == [high, normal, low]


def test_a_shared_prefix_is_computed_once(either):
    prefix = list(range(3, 103))
    first, second, other = (either.generate([prompt], greedy(4))[0] for prompt in (prefix, prefix, [9, *prefix]))
    assert [result.cached_tokens for result in (first, second, other)] == [0, 96, 0]
    assert second.generated_tokens == first.generated_tokens
    assert either.stats().prefix_hit_tokens == 96
    assert_idle(either)


def test_preempted_requests_give_their_solo_answers(build, kind):
    roomy = build()
    tight = build(kind, kv_cache_bytes=5 * roomy.stats().kv_block_bytes, max_step_tokens=16)
    prompts = [list(range(start, start + 30)) for start in range(3, 9)]
    params = greedy(45, return_log_probs=True, repetition_penalty=1.3)
    for prompt, result in zip(prompts, tight.generate(prompts, params), strict=True):
        (solo,) = roomy.generate([prompt], params)
        assert result.generated_tokens == solo.generated_tokens
        assert result.prompt_log_probs == pytest.approx(solo.prompt_log_probs, abs=1e-4)
    assert tight.stats().preemptions > 0
    assert_idle(tight)


def test_deadlines_fire_while_running_and_while_queued(build, kind):
    engine = build(kind, max_batch_size=1)
    running = engine.stream(PROMPT, endless(timeout=0.2))
    assert_idle(engine)  # with nobody reading
    blocker = engine.stream(PROMPT, endless())
    (queued,) = engine.generate([PROMPT], greedy(1, timeout=0.05))
    for result, timeout in [(last(running), 0.2), (queued, 0.05)]:
        assert (result.finish_reason, result.status) == ("timeout", Status.FAILED)
        assert isinstance(result.exception, RequestTimeoutError) and result.exception.retryable
        assert result.latency >= timeout - 1e-3
    assert queued.generated_tokens == [] and not next(blocker).finished


def test_a_deadline_fires_during_a_long_step(either):
    params = greedy(1, timeout=0.01)
    with busy(either):
        results = either.generate([PROMPT], params) + asyncio.run(either.async_generate([PROMPT], params))
    assert [result.finish_reason for result in results] == ["timeout"] * 2
    assert_idle(either)
    assert either.stats().steps == 0


def test_full_differs_from_never_fits(build, kind):
    engine = build(kind, max_batch_size=1, max_queued_requests=2)
    streams = [engine.stream(PROMPT, endless())]
    next(streams[0])
    streams += [engine.stream(PROMPT, endless()) for _ in range(2)]
    for call in (
        lambda: engine.stream(PROMPT),
        lambda: add(engine, PROMPT, None),
        lambda: asyncio.run(engine.async_generate([PROMPT], wait_for_room=False)),
    ):
        with pytest.raises(QueueFullError) as full:
            call()
        assert full.value.retryable
    with pytest.raises(InvalidRequestError, match="the limit is 2") as never:
        asyncio.run(engine.async_generate([PROMPT] * 3, wait_for_room=False))
    assert not never.value.retryable
    assert engine.generate([PROMPT], greedy(1, timeout=0.01))[0].finish_reason == "timeout"
    streams.clear()
    assert_idle(engine)
    assert not engine.has_unfinished_requests()


def test_a_list_longer_than_the_queue_is_fed_in_and_keeps_its_order(build, kind):
    engine = build(kind, max_queued_requests=5)
    prompts = [[3 + index] for index in range(300)]
    params = [greedy(1 + index % 3) for index in range(300)]
    for results in (engine.generate(prompts, params), asyncio.run(engine.async_generate(iter(prompts), params))):
        assert [result.prompt_tokens for result in results] == prompts
        assert [result.generated_length for result in results] == [1, 2, 3] * 100
    assert engine.generate([]) == []


@pytest.mark.parametrize(
    ("params", "length"),
    [
        (greedy(None), 12),
        (greedy(10**12), 12),
        (greedy(None, num_tokens_total=10), 6),
        (greedy(None, num_tokens_total=4), 0),
        (greedy(None, num_tokens_total=99), 12),
        (greedy(0), 0),
    ],
)
def test_lengths_are_ceilings(build, params, length):
    (result,) = build(max_seq_len=16).generate([PROMPT], params)
    assert (result.generated_length, result.finish_reason) == (length, "length")


def test_prompts_that_can_never_run_fail_alone(build, kind):
    engine = build(kind, max_seq_len=16)
    bad = [[], "", [3] * 16, [3] * 17, [515], [-1], [1.5], [True], [[3]], None, 7, b"ab", "no tokenizer", 2**70 * 1.0]
    good = [PROMPT, tuple(PROMPT), np.array(PROMPT), torch.tensor(PROMPT), range(5, 9), list(np.array(PROMPT))]
    results = engine.generate(bad + good, greedy(2))
    for result in results[: len(bad)]:
        assert (result.status, result.finish_reason, result.exception.field) == (Status.FAILED, "error", "prompt")
    assert "the limit is 16" in results[2].error
    assert [(result.prompt_tokens, result.generated_length) for result in results[len(bad) :]] == [(PROMPT, 2)] * 6


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_the_caller_may_reuse_a_prompt_buffer(dynamic, container):
    prompt = container(PROMPT)
    with busy(dynamic):
        stream = dynamic.stream(prompt, greedy(1))
        prompt[0] = 99
    assert last(stream).prompt_tokens == PROMPT


def test_bad_calls_raise_by_name(either):
    for field, call in [
        ("prompts", lambda: either.generate("one string")),
        ("prompts", lambda: either.generate(None)),
        ("sampling_params", lambda: either.generate([PROMPT], {"top_k": 1})),
        ("sampling_params", lambda: either.generate([PROMPT], [SamplingParams()] * 2)),
        ("sampling_params", lambda: either.generate([PROMPT] * 300, [endless()] * 299 + ["greedy"])),
        ("request_id", lambda: either.stream(PROMPT, request_id=1.5)),
    ]:
        with pytest.raises(InvalidRequestError) as caught:
            call()
        assert caught.value.field == field
    assert_idle(either)
