"""Runs engines side by side on one model, with rounds interleaved so that drift hits all of them alike."""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness.engines import Engine
from benchmarks.harness.results import Measurement, Results, Series
from benchmarks.harness.worker_handle import EngineFailure, WorkerHandle
from benchmarks.models import word_token_ids
from benchmarks.models.shape import ModelShape
from benchmarks.workloads import Workload

LOAD_TIMEOUT_SECONDS = 600  # vLLM compiles the model
SLOWEST_SHARE_OF_LIMIT = 0.05


class Comparison:
    """Adds to `results` and saves them to `path` at every step, so an interrupted run loses nothing.

    `timeout` is for one round. `deadline`, a `time.monotonic()`, is for the whole run.
    """

    def __init__(
        self, model: str, folder: Path, results: Results, path: Path, timeout: float | None, deadline: float
    ) -> None:
        self._model = model
        self._folder = folder
        self._results = results
        self._path = path
        self._timeout = timeout
        self._deadline = deadline
        results.shapes[model] = ModelShape.of(folder)
        self._token_ids = word_token_ids(folder)
        self._workers: dict[str, WorkerHandle] = {}
        self._series: dict[str, dict[str, Series]] = {}  # by engine, then workload

    def run(self, engines: list[Engine], workloads: list[str], rounds: int) -> None:
        try:
            for engine in engines:
                if offered := [name for name in workloads if name in engine.workloads]:
                    self._start(engine, offered)
            for round_index in range(rounds):
                for workload in workloads:
                    names = [name for name in self._workers if workload in self._series[name]]
                    # Alternate the order, so that no engine always runs first.
                    for name in reversed(names) if round_index % 2 else names:
                        self._measure(name, self._results.workload(workload), round_index)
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

    def _measure(self, engine: str, workload: Workload, round_index: int) -> None:
        worker = self._workers[engine]
        best_seconds = workload.generated_tokens / self._results.limit(self._model, workload.name, bits=16)
        timeout = self._timeout or 60 + best_seconds / SLOWEST_SHARE_OF_LIMIT

        def run(load: Workload, name: str) -> Measurement:
            return worker.run(load.requests(self._token_ids, name), load.sampled, self._until_deadline(timeout))

        try:
            if round_index == 0:
                # A GPU's kernels are compiled and captured for each shape, and a whole round there is short.
                for index, warm_up in enumerate([workload] if self._results.device == "cuda" else workload.warm_ups()):
                    run(warm_up, f"warm-up {index}")
            measurement = run(workload, str(round_index))
        except EngineFailure as error:
            self._workers.pop(engine).close()
            self._drop(engine, f"{workload.name}, round {round_index + 1}: {error}")
            return
        self._series[engine][workload.name].rounds.append(measurement)
        self._record(engine, f"{workload.name}, round {round_index + 1}: {measurement.tokens_per_second:.1f} tokens/s")

    def _until_deadline(self, seconds: float) -> float:
        return max(0, min(seconds, self._deadline - time.monotonic()))

    def _drop(self, engine: str, reason: str) -> None:
        for entry in self._series[engine].values():
            entry.failure = reason
        self._record(engine, f"dropped after {reason}")

    def _record(self, engine: str, event: str) -> None:
        self._results.save(self._path)
        print(f"{self._model:5} {engine:20} {event}", file=sys.stderr)
