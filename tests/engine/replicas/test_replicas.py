"""Routing and failover, with replicas on threads. `test_replica_processes.py` has what needs real processes."""

import dataclasses
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from engine import EngineUnavailableError, InvalidRequestError, ModelLoadError, SamplingParams, StepError
from engine.backends.torch.device import DeviceLostError
from engine.config import EngineConfig
from engine.errors import EngineError
from engine.replicas import pool, proxy, replica, supervisor
from engine.replicas.local_transport import core_shares, gpu_shares
from tests.checkpoints import SMOLLM, load_reference, save_tiny
from tests.engine.support import PROMPT, ROOT, add, assert_idle, endless, greedy, last, step_to_end
from tests.waiting import TIMEOUT_S, wait_until

FATAL_TOKEN = 400
LONG_PROMPT = list(range(3, 203))


@pytest.fixture(autouse=True)
def transport(threaded_replicas, monkeypatch):
    monkeypatch.setattr(supervisor, "FIRST_BACKOFF", 0.01)
    yield threaded_replicas
    threaded_replicas.may_start.set()


@pytest.fixture
def on_fatal_token(monkeypatch):
    """Sets what a replica's backend does when a step holds the fatal token."""
    load_model = replica.load_model

    def on_fatal_token(action):
        def load(*arguments):
            model = load_model(*arguments)
            step = model.backend.step
            model.backend.step = lambda batch, rows: action() if FATAL_TOKEN in batch.tokens else step(batch, rows)
            return model

        monkeypatch.setattr(replica, "load_model", load)

    return on_fatal_token


def loads(engine):
    replicas = engine._core.executor.replicas
    return engine.run_on_engine_thread(lambda: [replicas[index].load for index in sorted(replicas)])


def kill(engine, transport, *indices):
    deaths = engine.stats().replica_deaths
    for index in indices:
        transport.links[index].kill()
    wait_until(lambda: engine.stats().replica_deaths == deaths + len(indices))


def comparable(result):
    """All that must not depend on where, or in how many goes, a request ran."""
    fields = vars(
        dataclasses.replace(result, request_id=0, ttft=0, latency=0, token_times=[], cached_tokens=0, events=[])
    )
    return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in fields.items()}


def test_requests_spread_by_load_and_the_rest_waits_at_the_front(either):
    for _ in range(40):
        add(either, PROMPT, greedy(2))
    assert loads(either) == [16, 16]
    assert len(either.step_modern()["active_request_ids"]) == 16
    stats = either.stats()
    assert (stats.running, stats.waiting, stats.steps, stats.used_kv_blocks, stats.replicas) == (16, 24, 2, 16, 2)
    assert [result.generated_length for result in step_to_end(either)] == [2] * 40
    assert_idle(either)


@pytest.mark.parametrize("tie", ["prefix", "key"])
def test_related_requests_stay_together_until_their_replica_is_overloaded(dynamic, tie):
    def add_related(count):
        for token in range(3, 3 + count):
            key = "chat" if tie == "key" else None
            add(dynamic, [token] if key else [*LONG_PROMPT, token], greedy(2, prompt_cache_key=key))

    add_related(4)
    assert sorted(loads(dynamic)) == [0, 4]
    add_related(4)
    assert loads(dynamic) == [4, 4]


def test_a_related_request_does_not_queue_while_another_replica_has_room(build):
    engine = build(max_batch_size=2)
    for _ in range(3):
        add(engine, PROMPT, greedy(2, prompt_cache_key="chat"))
    assert loads(engine) == [2, 1]


def test_a_follow_up_finds_its_prefix_on_the_busier_replica(dynamic):
    dynamic.generate([LONG_PROMPT], greedy(1))
    add(dynamic, PROMPT, endless())
    assert loads(dynamic) == [1, 0]
    assert dynamic.generate([[*LONG_PROMPT, 7]], greedy(1))[0].cached_tokens == 192 == dynamic.stats().prefix_hit_tokens


def test_only_the_latest_prefixes_are_remembered():
    seen = proxy.RecentPrefixes()
    seen.add(list(range(proxy.REMEMBERED_PREFIXES)))
    seen.add([0, -1])
    assert [seen.strength([mark]) for mark in (0, 1, 2, -1)] == [1, 0, 1, 1]


def test_outputs_cross_once_a_step(build, transport, monkeypatch):
    monkeypatch.setattr(replica, "HEARTBEAT_INTERVAL", 600)
    build().generate([PROMPT] * 16, greedy(50))
    assert all(50 <= link.messages_received < 60 for link in transport.links.values())


def test_preempted_requests_leave_the_context(build):
    engine = build(kv_cache_bytes=6 * build().stats().kv_block_bytes)
    for token in range(3, 11):
        add(engine, [token], greedy(100))
    most_after_preemption = 0
    while engine.has_unfinished_requests():
        active = engine.step_modern()["active_request_ids"]
        if engine.stats().preemptions:
            most_after_preemption = max(most_after_preemption, len(active))
    assert 0 < most_after_preemption < 8
    assert_idle(engine)


@pytest.mark.parametrize("then", ["compiled", "aborted", "moved"])
def test_a_step_call_waits_for_a_replicas_grammar_and_other_calls_do_not(build, tiny_model, transport, then):
    engine, restore = build(model=tiny_model), replica.ReplicaRequest.restore
    entered, leave = threading.Event(), threading.Event()

    def slowly(request, preparer):
        if request.params.is_guided and not entered.is_set():
            entered.set()
            leave.wait(TIMEOUT_S)
        restore(request, preparer)

    with mock.patch.object(replica.ReplicaRequest, "restore", slowly), ThreadPoolExecutor() as threads:
        try:
            engine.add_request("guided", PROMPT, SamplingParams(json_schema={"type": "array", "minItems": 100}))
            assert entered.wait(TIMEOUT_S)
            step = threads.submit(engine.step_modern)
            wait_until(lambda: engine._core._after_preparation or step.done())
            assert engine.generate([PROMPT], greedy(3))[0].generated_length == 3
            engine.add_request("plain", PROMPT, greedy(100))
            assert not step.done()
            if then == "aborted":
                engine.abort("guided")
            elif then == "moved":
                kill(engine, transport, 0)
            else:
                leave.set()
            active = step.result(TIMEOUT_S)["active_request_ids"]
        finally:
            leave.set()
    assert sorted(active) == (["plain"] if then == "aborted" else ["guided", "plain"])


def test_a_write_to_the_context_reaches_the_replica_and_its_successor(dynamic, transport):
    (expected,) = dynamic.generate([PROMPT], greedy(20))
    request = add(dynamic, PROMPT, greedy(20))
    dynamic.step_modern()
    dynamic.context.request_metadata["return_log_probs"][0] = True
    dynamic.step_modern()
    kill(dynamic, transport, 0)
    step_to_end(dynamic)
    result = dynamic.get_request(request)
    assert result.generated_tokens == expected.generated_tokens
    assert np.isnan(result.generated_log_probs).tolist() == [True] + [False] * 19

    stream = dynamic.stream(PROMPT, endless())
    next(stream)
    dynamic.run_on_engine_thread(lambda: dynamic.context.write_row(0, return_log_probs=True))
    assert any(output.log_probs for output in stream)


@pytest.mark.parametrize("steps", [0, 1, 4, 12])
def test_a_death_changes_no_output(build, kind, transport, steps):
    """It comes before the first step, twice in the middle of a prompt, and in the middle of the answers."""
    engine = build(kind, max_step_tokens=64)
    details = {"return_log_probs": True, "top_n_logprobs": 2, "return_logits": True, "return_prompt_logits": True}
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "no_repeat_ngram_size": 2, "min_tokens": 20}
    cases = [
        (LONG_PROMPT, greedy(20, return_scores=True, **details)),
        (LONG_PROMPT[::-1], greedy(0, **details)),
        (PROMPT, SamplingParams(seed=1, num_tokens_total=30, **penalties)),
    ] * 2
    expected = engine.generate(*zip(*cases, strict=True))
    engine.reset()
    ids = [add(engine, *case) for case in cases]
    for _ in range(steps):
        engine.step_modern()
    assert loads(engine)[0]
    kill(engine, transport, 0)
    step_to_end(engine)
    assert [comparable(engine.get_request(each)) for each in ids] == list(map(comparable, expected))
    wait_until(lambda: engine.stats().replicas == 2)
    assert_idle(engine)


def test_a_request_that_kills_two_replicas_fails_alone(on_fatal_token, build, kind):
    def die():
        raise DeviceLostError("the device fell off the bus")

    on_fatal_token(die)
    engine = build(kind)
    params = greedy(30, logit_bias={FATAL_TOKEN: float("-inf")})
    (expected,) = engine.generate([PROMPT], params)
    *before, crashing, after = engine.generate([PROMPT] * 10 + [[FATAL_TOKEN], PROMPT], params)
    assert (
        isinstance(crashing.exception, StepError) and "two replicas" in crashing.error and "the bus" in crashing.error
    )
    assert [result.generated_tokens for result in [*before, after]] == [expected.generated_tokens] * 11
    wait_until(lambda: engine.stats().replicas == 2)
    assert engine.stats().replica_deaths == 2


def test_replicas_that_die_together_count_as_one_death(dynamic, transport):
    requests = [add(dynamic, PROMPT, greedy(5)) for _ in range(4)]
    dynamic.step_modern()
    transport.links[1].send = lambda message: None  # it is gone, and nobody knows yet
    kill(dynamic, transport, 0)
    kill(dynamic, transport, 1)
    step_to_end(dynamic)
    assert [dynamic.get_request(each).generated_length for each in requests] == [5] * 4


def test_a_step_that_never_ends_counts_as_a_death(on_fatal_token, build, monkeypatch):
    monkeypatch.setattr(replica, "HEARTBEAT_INTERVAL", 0.05)
    release = threading.Event()
    on_fatal_token(lambda: (monkeypatch.setattr(replica, "STEP_TIMEOUT", 0.1), release.wait()))
    (result,) = build().generate([[FATAL_TOKEN]], greedy(1))
    release.set()
    assert "a step has not ended" in result.error


def test_in_an_outage_new_requests_fail_and_accepted_ones_wait(dynamic, transport):
    request = add(dynamic, PROMPT, greedy(5))
    dynamic.step_modern()
    transport.may_start.clear()
    kill(dynamic, transport, 1)
    assert dynamic.outage is None
    kill(dynamic, transport, 0)
    (refused,) = dynamic.generate([PROMPT], greedy(1))
    assert isinstance(refused.exception, EngineUnavailableError) and refused.error == dynamic.outage
    assert "no replica is up" in dynamic.outage and dynamic.failure is None
    assert (dynamic.stats().replicas, dynamic.stats().steps) == (0, 1)
    transport.may_start.set()
    assert last(dynamic.get_stream_generator(request)).generated_length == 5
    assert dynamic.outage is None


def test_nobody_waits_through_a_long_outage(dynamic, transport, monkeypatch):
    monkeypatch.setattr(pool, "OUTAGE_TIMEOUT", 0.05)
    transport.may_start.clear()
    kill(dynamic, transport, 1)
    stream = dynamic.stream(PROMPT, endless())
    next(stream)
    kill(dynamic, transport, 0)
    assert "no replica is up" in last(stream).error
    transport.may_start.set()


def test_the_engine_dies_when_no_replica_can_restart(build, transport, tmp_path):
    engine = build(model=save_tiny(tmp_path / "model"))
    request = add(engine, PROMPT, greedy(5))
    os.rename(tmp_path / "model", tmp_path / "away")
    kill(engine, transport, 1)
    kill(engine, transport, 0)
    wait_until(lambda: engine.get_request(request).error)
    assert "no replica is up" in str(engine.failure)
    with pytest.raises(EngineUnavailableError, match="no replica is up"):
        engine.generate([PROMPT])


def test_restarts_back_off(transport, monkeypatch):
    pauses = []
    monkeypatch.setattr(supervisor, "LONGEST_BACKOFF", 0.05)
    monkeypatch.setattr(transport, "start", lambda index: 1 / 0)
    transport.may_start.clear()
    watched = supervisor.Supervisor(transport, 0, None, lambda index, event: transport.may_start.wait())
    watched._stopping.wait = lambda pause: pauses.append(pause) or len(pauses) == 5
    transport.may_start.set()
    watched.join()
    assert pauses == [0.01, 0.02, 0.04, 0.05, 0.05]


def test_a_replica_that_restarts_during_sleep_sleeps_too(build, transport, monkeypatch):
    executors = []
    attach = replica.LocalExecutor.attach
    monkeypatch.setattr(
        replica.LocalExecutor, "attach", lambda self, *rest: (executors.append(self), attach(self, *rest))
    )
    engine = build()
    engine.sleep(2)
    kill(engine, transport, 0)
    wait_until(lambda: [executor.sleep_level for executor in executors] == [2, 2, 2])
    engine.wake_up()
    assert [result.generated_length for result in engine.generate([PROMPT] * 2, greedy(3))] == [3, 3]


def test_what_cannot_load_raises_as_it_would_without_replicas(build, long_model, tmp_path):
    with pytest.raises(ModelLoadError):
        build(model=tmp_path)
    with pytest.raises(ValueError, match="kv_cache_bytes must be at least"):
        build(kv_cache_bytes=1)
    with pytest.raises(ValueError, match="save_pretrained"):
        build(model=load_reference(long_model))


@pytest.mark.parametrize("error", [EOFError("a file ends early"), ConnectionError("the disk has gone")])
def test_any_error_in_loading_is_named(build, monkeypatch, error):
    monkeypatch.setattr(replica, "load_model", mock.Mock(side_effect=error))
    with pytest.raises(EngineError, match=str(error)):
        build()


def test_the_example_in_the_manual_runs(tiny_model, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/scaling.md").read_text(), re.DOTALL)
    exec(example.replace(SMOLLM, tiny_model), {})
    assert capsys.readouterr().out.startswith("2 [")


def test_a_small_cache_limits_requests_at_the_front(build):
    engine = build(kv_cache_bytes=2 * build().stats().kv_block_bytes)
    assert engine.max_seq_len == 64
    fits, too_long = engine.generate([PROMPT, LONG_PROMPT], endless())
    assert fits.generated_length == 60 and isinstance(too_long.exception, InvalidRequestError)


def test_each_replica_gets_its_own_gpus(monkeypatch):
    config = EngineConfig(data_parallel_size=2, tensor_parallel_size=2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert gpu_shares(config, first=0, count=4) == ["0,1", "2,3"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,GPU-a,5,3,1")
    assert gpu_shares(config, first=1, count=5) == ["GPU-a,5", "3,1"]
    with pytest.raises(ValueError, match="needs 4 GPUs from cuda:2 on, and torch sees 5"):
        gpu_shares(config, first=2, count=5)


def test_each_replica_gets_whole_cores_if_there_are_enough():
    cores = [{core, core + 5} for core in range(5)]
    assert core_shares(cores, replicas=2, threads=2) == [{0, 1, 5, 6}, {2, 3, 7, 8}]
    assert core_shares(cores, replicas=2, threads=3) == []
