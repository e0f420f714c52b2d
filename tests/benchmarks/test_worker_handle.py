import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from benchmarks.harness.engines import Engine
from benchmarks.harness.worker_handle import EngineFailure, WorkerHandle
from benchmarks.workloads import GREEDY, Decoding, Job, Request

REQUESTS = [Request([1, 2, 3], 5), Request([4], 7)]


def start(behavior: str, folder: Path) -> WorkerHandle:
    engine = Engine("scripted", "tests.benchmarks.scripted_runner:ScriptedRunner", behavior)
    return WorkerHandle(engine, folder, folder / "worker.log", load_timeout=60)


def wait_for_status(process: psutil.Process, status: str) -> None:
    deadline = time.monotonic() + 30
    while True:
        try:
            current = process.status()
        except psutil.NoSuchProcess:
            current = psutil.STATUS_ZOMBIE
        if current == status:
            return
        assert time.monotonic() < deadline, f"still {current}"
        time.sleep(0.01)


def test_an_engines_processes_are_stopped_between_jobs_and_end_with_it(tmp_path: Path) -> None:
    with closing(start("works", tmp_path)) as worker:
        child = psutil.Process(int(worker.description))
        for _ in range(2):
            assert worker.run(Job(REQUESTS), timeout=60).peak_memory_bytes > 1e6
            wait_for_status(child, psutil.STATUS_STOPPED)
    wait_for_status(child, psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    ("behavior", "decoding", "message"),
    [
        ("stops early", GREEDY, "request 0 got 4 tokens instead of 5"),
        ("stops early", Decoding(stop_token=2), "request 0 got 4 tokens instead of 5"),
        ("meets a stop token", GREEDY, "request 0 got 2 tokens instead of 5"),
        ("drops a request", GREEDY, "1 completions for 2 requests"),
        ("gives no log-probs", Decoding(log_probs=True), "request 0 got 0 log-probs instead of 5"),
        ("crashes", GREEDY, "out of cheese"),
    ],
)
def test_work_left_undone_is_a_failure(tmp_path: Path, behavior: str, decoding: Decoding, message: str) -> None:
    with closing(start(behavior, tmp_path)) as worker, pytest.raises(EngineFailure, match=message):
        worker.run(Job(REQUESTS, decoding), timeout=60)


def test_answers_that_stop_count_the_tokens_and_drafts_of_their_own_job(tmp_path: Path) -> None:
    job = Job(REQUESTS, Decoding(stop_token=2), one_at_a_time=True)
    with closing(start("meets a stop token", tmp_path)) as worker:
        measurements = [worker.run(job, timeout=60) for _ in range(2)]
    assert [(m.generated_tokens, m.drafted_tokens, m.accepted_tokens) for m in measurements] == [(4, 8, 2)] * 2


def test_a_hung_engine_times_out_and_is_killed(tmp_path: Path) -> None:
    with closing(start("hangs", tmp_path)) as worker:
        process = psutil.Process(psutil.Process(int(worker.description)).ppid())
        with pytest.raises(EngineFailure, match="no answer"):
            worker.run(Job(REQUESTS), timeout=0.1)
    assert not process.is_running()


def test_a_failed_load_gives_its_cause(tmp_path: Path) -> None:
    with pytest.raises(EngineFailure, match="no such weights"):
        start("fails to load", tmp_path)
