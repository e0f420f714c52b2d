"""What programs that were written for Megatron's engines rely on, beyond `test_step_api.py`."""

import asyncio
import json
import time

import pytest

from engine import EngineSuspendedError, EngineUnavailableError, MegatronAsyncLLM, MegatronLLM, SamplingParams
from tests.engine.support import PROMPT, add, assert_idle, endless, greedy, last, step_to_end

SAMPLED = SamplingParams(
    seed=3, num_tokens_to_generate=12, termination_id=-1, frequency_penalty=1, return_log_probs=True
)


def event_names(result):
    return [event.type.name for event in result.events]


def test_suspended_requests_go_on_to_the_same_results(with_and_without_replicas, either):
    prompts = [PROMPT, PROMPT[:2]]
    expected = either.generate(prompts, SAMPLED)
    either.resume()  # harmless
    first = add(either, prompts[0], SAMPLED)
    for _ in range(3):
        either.step_modern()
    either.suspend()
    either.suspend()
    second = add(either, prompts[1], SAMPLED)
    for call in (either.step_modern, either.sleep, lambda: asyncio.run(either.run_engine_async())):
        with pytest.raises(EngineSuspendedError, match="resume"):
            call()
    stats = either.stats()
    assert (stats.running, stats.waiting, stats.used_kv_blocks) == (0, 2, 0) and either.is_sleeping()
    assert either.has_unfinished_requests() and either.get_request(first).generated_length == 3
    either.resume()
    step_to_end(either)
    for request, plain in zip((first, second), expected, strict=True):
        result = either.get_request(request)
        assert (result.generated_tokens, result.generated_log_probs) == (
            plain.generated_tokens,
            plain.generated_log_probs,
        )
    names = ["ADD_ENGINE", "ADD_CONTEXT", "GENERATED_TOKEN", "EVICT", "ADD_CONTEXT", "FINISH"]
    assert event_names(either.get_request(first)) == names
    assert_idle(either)


@pytest.mark.parametrize("end", ["resume", "wake_up"])
def test_while_suspended_only_a_request_with_a_timeout_may_start_to_wait(with_and_without_replicas, dynamic, end):
    running = dynamic.stream(PROMPT, endless())
    next(running)
    dynamic.suspend()
    steps, waiting = dynamic.stats().steps, dynamic.stream(PROMPT, greedy(2, timeout=60))
    refused, late = dynamic.generate([PROMPT] * 2, [greedy(2), greedy(2, timeout=0.05)])
    assert isinstance(refused.exception, EngineSuspendedError) and refused.exception.retryable
    assert late.finish_reason == "timeout" and event_names(late) == ["ADD_ENGINE", "FAIL"]
    assert dynamic.stats().steps == steps and dynamic.stalled_seconds == 0
    getattr(dynamic, end)()
    assert last(waiting).generated_length == 2
    assert not next(running).finished and not next(running).finished


def test_an_engine_that_sleeps_is_neither_suspended_nor_resumed(dynamic):
    dynamic.sleep()
    with pytest.raises(EngineUnavailableError, match="wake_up"):
        dynamic.suspend()
    dynamic.resume()
    assert dynamic.is_sleeping()


def test_steps_are_counted_and_told_apart(with_and_without_replicas, build):
    engine = build(max_step_tokens=8)
    engine.generate([PROMPT], greedy(2))
    engine.reset()
    add(engine, list(range(3, 12)), greedy(3))  # its last chunk has one token, like a decode
    kinds = []
    for _ in range(5):
        engine.step_modern()
        kinds.append(engine.decode_only)
    assert kinds == [(kind, kind) for kind in (False, False, True, True, None)]
    assert list(map(bool, kinds)) == [False, False, True, True, False]
    context, replicas = engine.context, engine.config.data_parallel_size
    assert (context.step_count, context.lifetime_prefill_token_count, engine.stats().prefill_tokens) == (4, 9, 13)
    assert (context.max_requests, context.max_tokens) == (8 * replicas, engine.max_seq_len)
    assert context.kv_block_allocator.pool_size - 1 == engine.stats().total_kv_blocks


def test_a_result_has_megatrons_fields(dynamic):
    start = time.time()
    result, empty = dynamic.generate([PROMPT] * 2, [greedy(4), greedy(0)])
    for tokens in (result.prompt_tokens, result.generated_tokens):
        assert isinstance(tokens, list) and type(tokens.tolist()) is list
        assert json.loads(json.dumps(tokens)) == tokens.tolist() == tokens
    assert result.prompt_length == len(PROMPT) and len(result.tpot) == 4 and empty.tpot == []
    assert sum(result.tpot) == pytest.approx(result.ttft + result.token_times[-1] - result.token_times[0])
    events = json.loads(json.dumps([event.serialize() for event in result.events]))
    assert [event["type"] for event in events] == ["ADD_ENGINE", "ADD_CONTEXT", "GENERATED_TOKEN", "FINISH"]
    assert events[2]["payload"] == {"token_id": result.generated_tokens[0]}
    times = [start - 0.01, *(event["timestamp"] for event in events), time.time()]
    assert times == sorted(times)


def test_a_static_stream_has_all_its_text_so_far(build, tiny_model):
    engine = build("static", model=tiny_model)
    request = engine.add_request("Hello", sampling_params=greedy(5), streaming=True)
    stream, outputs = engine.get_stream_generator(request), []
    for _ in range(5):
        assert request not in engine.scheduler.completed_request_pool
        engine.step_modern()
        outputs.append(next(stream))
    texts = [output.text for output in outputs]
    assert [output.generated_text for output in outputs] == ["".join(texts[:count]) for count in range(1, 6)]
    assert dict(engine.scheduler.completed_request_pool) == {request: outputs[-1].result}
    assert outputs[-1].result.generated_text == outputs[-1].generated_text != ""


def test_the_high_level_classes_take_one_prompt_or_many(build):
    with MegatronLLM(build()) as llm:
        (expected,) = llm.generate(PROMPT, greedy(3))
        assert len(llm.generate([PROMPT] * 2, greedy(3))) == 2 and llm.context is llm.engine.context
    assert llm.engine.failure is not None

    async def run():
        async with MegatronAsyncLLM(build()) as llm:
            return await llm.generate(PROMPT, greedy(3)), await llm.generate([PROMPT], greedy(3))

    alone, (listed,) = asyncio.run(run())
    assert alone.generated_tokens == listed.generated_tokens == expected.generated_tokens
