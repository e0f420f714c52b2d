"""Replicas as real processes. Each takes seconds to start, so most of these tests share one engine."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from engine import DynamicInferenceEngine, EngineError, SamplingParams
from engine.replicas import supervisor
from tests.checkpoints import save_tiny
from tests.engine.scenarios import IN_PROCESS
from tests.engine.support import LONG_CONTEXT, OPTIONS, PROMPT, ROOT, assert_idle, greedy, run_python
from tests.serving import is_gone
from tests.waiting import pause, wait_until

SCHEMA = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": {"n": {"enum": [1, 22]}},
        "required": ["n"],
        "additionalProperties": False,
    },
    "minItems": 12,
    "maxItems": 12,
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory, smollm):
    shape = {"vocab_size": 49152, "tie_word_embeddings": True, "max_position_embeddings": LONG_CONTEXT}
    model = save_tiny(tmp_path_factory.mktemp("replicas"), tokenizer=smollm, **shape)
    with DynamicInferenceEngine.from_pretrained(model, **OPTIONS, data_parallel_size=2) as engine:
        yield engine
        processes = replica_processes(engine)
    assert not any(process.is_running() for process in processes)


def replica_processes(engine):
    replicas = sorted(engine._core.executor.replicas.items())
    return [psutil.Process(int(replica.name.removeprefix("pid "))) for _, replica in replicas]


@pytest.mark.parametrize("scenario", IN_PROCESS)
def test_scenario(scenario, engine):
    scenario(lambda: contextlib.nullcontext(engine))


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_and_wake(engine, level):
    prompts = [list(range(start, start + 100)) for start in (3, 4)]
    before = engine.generate(prompts, greedy(5))
    engine.sleep(level)
    assert engine.is_sleeping() and engine.stats().cached_kv_blocks == 0
    engine.wake_up()
    after = engine.generate(prompts, greedy(5))
    assert [(each.generated_text, each.cached_tokens) for each in after] == [
        (each.generated_text, 0) for each in before
    ]


def test_streams_neither_repeat_nor_skip_when_a_replica_is_killed(engine):
    prompt = "Once upon a time"
    seeded = {"num_tokens_to_generate": 60, "seed": 7, "termination_id": -1}
    pieces = engine.generate([prompt], SamplingParams(**seeded, return_segments=True))[0].segments[4:]
    cases = [
        greedy(60),
        SamplingParams(**seeded, top_p=0.9, return_log_probs=True, top_n_logprobs=2),
        greedy(60, repetition_penalty=1.5, presence_penalty=1, frequency_penalty=1, no_repeat_ngram_size=2),
        SamplingParams(**seeded, stop_words=["".join(pieces[8:14])]),  # half of it is held back at the kill
        SamplingParams(seed=3, json_schema=SCHEMA),
    ]
    cases = [params for params in cases for _ in range(2)]
    expected = engine.generate([prompt] * len(cases), cases)
    assert [result.finish_reason for result in expected[::2]] == ["length"] * 3 + ["stop"] * 2

    # Step calls hold every request in mid-answer, however fast the replicas are.
    for index, params in enumerate(cases):
        engine.add_request(index, prompt, params)
    streams = [engine.get_stream_generator(index) for index in range(len(cases))]
    while engine.get_request(6).generated_length < 11:
        engine.step_modern()
    assert engine.stats().running == len(cases)
    outputs = [[next(stream)] for stream in streams]
    replica_processes(engine)[0].kill()
    engine._thread.post(engine._core.drive, *engine._core.intake.all())

    for stream, seen, undisturbed in zip(streams, outputs, expected, strict=True):
        seen += stream
        assert [token for output in seen for token in output.tokens] == undisturbed.generated_tokens
        assert "".join(output.text for output in seen) == undisturbed.generated_text
        assert [value for output in seen for value in output.log_probs] == (undisturbed.generated_log_probs or [])
        for name in ("finish_reason", "prompt_log_probs", "generated_top_n_logprobs"):
            assert getattr(seen[-1].result, name) == getattr(undisturbed, name)
    assert engine.stats().replica_deaths == 1
    wait_until(lambda: engine.stats().replicas == 2)
    engine.reset()


def test_a_replica_that_hangs_is_replaced(engine, monkeypatch):
    (expected,) = engine.generate([PROMPT], greedy(5))
    deaths, hung = engine.stats().replica_deaths, replica_processes(engine)[0]  # the first to get a request
    monkeypatch.setattr(supervisor, "SILENCE_TIMEOUT", 3.0)
    engine.reset()  # the shorter limit applies from a replica's next message on
    pause(hung)
    results = engine.generate([PROMPT] * 2, greedy(5))
    assert [result.generated_tokens for result in results] == [expected.generated_tokens] * 2
    assert engine.stats().replica_deaths == deaths + 1
    wait_until(lambda: is_gone(hung))
    assert_idle(engine)


def test_replicas_that_stay_silent_while_they_start_are_an_error_and_are_gone(long_model, monkeypatch):
    monkeypatch.setattr(supervisor, "STARTING_SILENCE_TIMEOUT", 0.05)  # importing torch takes longer
    before = set(psutil.Process().children())
    with pytest.raises(EngineError, match=r"silent for 0\.05 s"):
        DynamicInferenceEngine.from_pretrained(long_model, **OPTIONS, data_parallel_size=2)
    assert set(psutil.Process().children()) <= before


# Neither script has a `__main__` guard.
CLEAN_EXIT = """
import functools, sys, psutil
from tests.engine.scenarios import ABOUT_EXIT
from tests.engine.support import *

build = functools.cache(lambda: StaticInferenceEngine.from_pretrained(sys.argv[1], **OPTIONS, data_parallel_size=2))
for scenario in reversed(ABOUT_EXIT):  # so that it is built inside a loop, which then closes
    scenario(build)
print(*(child.pid for child in psutil.Process().children()))
"""

KILLED = """
import os, signal, sys, time, psutil
from tests.engine.support import *

engine = DynamicInferenceEngine.from_pretrained(sys.argv[1], **OPTIONS, data_parallel_size=2)
streams = [engine.stream(PROMPT, endless()) for _ in range(2)]
replicas = [child.pid for child in psutil.Process().children()]
try:
    os.killpg(0, signal.SIGINT)  # as Ctrl-C does
    time.sleep(TIMEOUT_S)
except KeyboardInterrupt:
    assert [result.generated_length for result in engine.generate([PROMPT] * 2, greedy(3))] == [3, 3]
    assert engine.stats().replica_deaths == 0
if not os.fork():  # it holds the replicas' connections open until the test ends
    os.read(0, 1)
    os._exit(0)
print(*replicas, flush=True)
time.sleep(TIMEOUT_S)
"""


def test_scenarios_about_exit_leave_no_trace_and_no_child(long_model, tmp_path):
    (script := tmp_path / "unguarded.py").write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r}){CLEAN_EXIT}")
    pids = list(map(int, run_python(script, long_model).split()))
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))


def test_ctrl_c_spares_the_replicas_and_killing_the_parent_does_not(long_model):
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){KILLED}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, long_model], cwd=ROOT, process_group=0, **pipes) as parent:
        try:
            replicas = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        finally:
            os.kill(parent.pid, signal.SIGKILL)
        assert len(replicas) == 2
        assert parent.wait() == -signal.SIGKILL
        wait_until(lambda: all(map(is_gone, replicas)))
