"""Runs engines side by side on one model, with rounds interleaved so that drift hits all of them alike."""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness.engines import Engine
from benchmarks.harness.jobs import Jobs
from benchmarks.harness.results import Results, Series
from benchmarks.harness.schedule import schedule
from benchmarks.harness.worker_handle import EngineFailure, WorkerHandle
from benchmarks.models.shape import ModelShape
from benchmarks.workloads import WORKLOADS, Job

LOAD_TIMEOUT_SECONDS = 600  # vLLM compiles the model
SLOWEST_SHARE_OF_LIMIT = 0.05


class Comparison:
    """Adds to `results` and saves them to `path` at every step, so an interrupted run loses nothing.

    `timeout` is for one round. `deadline`, a `time.monotonic()`, is for the whole run.
    """

    def __init__(
        self, model: str, folder: Path, jobs: Jobs, results: Results, path: Path, timeout: float | None, deadline: float
    ) -> None:
        self._model = model
        self._folder = folder
        self._jobs = jobs
        self._results = results
        self._path = path
        self._timeout = timeout
        self._deadline = deadline
        results.shapes[model] = ModelShape.of(folder)
        self._workers: dict[str, WorkerHandle] = {}
        self._series: dict[str, dict[str, Series]] = {}  # by engine, then workload

    def run(self, engines: list[Engine], rounds: dict[str, int]) -> None:
        """`rounds` has the number of rounds of each workload."""
        offered = {engine.name: [name for name in rounds if name in engine.workloads] for engine in engines}
        try:
            for engine in engines:
                if offered[engine.name]:
                    self._start(engine, offered[engine.name])
            for turn in schedule(offered, rounds):
                if turn.engine in self._workers:
                    self._measure(turn.engine, turn.workload, turn.round_index)
        finally:
            while self._workers:
                self._workers.popitem()[1].close()

    def _start(self, engine: Engine, workloads: list[str]) -> None:
        series = {name: Series(self._model, name, engine.name, run=self._path.stem) for name in workloads}
        self._series[engine.name] = series
        self._results.series += series.values()
        log = self._path.with_suffix("") / f"{self._model}-{engine.name}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        try:
            files = engine.model_files(self._model, self._folder)
            worker = WorkerHandle(engine, files, log, self._until_deadline(LOAD_TIMEOUT_SECONDS))
        except (EngineFailure, subprocess.CalledProcessError) as error:
            self._drop(engine.name, f"loading: {error}")
            return
        self._workers[engine.name] = worker
        for entry in series.values():
            entry.description, entry.load_seconds = worker.description, worker.load_seconds
        self._record(engine.name, f"ready in {worker.load_seconds:.1f} s")

    def _measure(self, engine: str, workload: str, round_index: int) -> None:
        worker, job = self._workers[engine], self._jobs.of_round(workload, round_index)
        timeout = self._timeout or self._default_timeout(workload, job)
        try:
            for warm_up in self._jobs.warm_ups(workload) if round_index == 0 else []:
                worker.run(warm_up, self._until_deadline(timeout))
            measurement = worker.run(job, self._until_deadline(timeout))
        except EngineFailure as error:
            self._workers.pop(engine).close()
            self._drop(engine, f"{workload}, round {round_index + 1}: {error}")
            return
        self._series[engine][workload].rounds.append(measurement)
        self._record(engine, f"{workload}, round {round_index + 1}: {measurement.tokens_per_second:.1f} tokens/s")

    def _default_timeout(self, workload: str, job: Job) -> float:
        limit = self._results.limit(self._model, workload if workload in WORKLOADS else "single", bits=16)
        return 60 + sum(request.output_length for request in job.requests) / limit / SLOWEST_SHARE_OF_LIMIT

    def _until_deadline(self, seconds: float) -> float:
        return max(0, min(seconds, self._deadline - time.monotonic()))

    def _drop(self, engine: str, reason: str) -> None:
        for entry in self._series[engine].values():
            entry.failure = reason
        self._record(engine, f"dropped after {reason}")

    def _record(self, engine: str, event: str) -> None:
        self._results.save(self._path)
        print(f"{self._model:5} {engine:20} {event}", file=sys.stderr)
