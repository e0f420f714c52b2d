"""The harness's side of a worker. A worker is stopped whenever it has no job, so it cannot use the CPU."""

import json
import select
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.harness.engines import Engine
from benchmarks.harness.process_tree import ProcessTree
from benchmarks.harness.results import Measurement
from benchmarks.peers import worker_environment
from benchmarks.runners.base import Completion
from benchmarks.workloads import Job

SHUTDOWN_SECONDS = 15


class EngineFailure(Exception):
    """An engine crashed, ran out of time or did not do the work it was given."""


class WorkerHandle:
    """Loads the model on construction. After an EngineFailure, only `close` may be called."""

    def __init__(self, engine: Engine, folder: Path, log: Path, load_timeout: float) -> None:
        self._log = log
        self._idle = False
        settings = (engine.weight_format, engine.device)
        start = time.monotonic()
        with log.open("w") as log_file:
            self._process = subprocess.Popen(
                [engine.python, "-m", "benchmarks.harness.worker", engine.runner, folder, *settings],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                env=worker_environment(engine.peer),
                # Should we be killed, the kernel hangs up on an orphaned group that is stopped.
                process_group=0,
            )
        self._tree = ProcessTree(self._process.pid)
        try:
            self.description: str = self._await_reply(load_timeout)["description"]
        except BaseException:
            self.close()
            raise
        self.load_seconds = time.monotonic() - start

    def run(self, job: Job, timeout: float) -> Measurement:
        assert self._process.stdin
        self._tree.reset_peak_memory()
        self._idle = False
        self._tree.send(signal.SIGCONT)
        with suppress(BrokenPipeError):  # reported below, as a missing reply
            self._process.stdin.write(json.dumps(job).encode() + b"\n")
            self._process.stdin.flush()
        reply = self._await_reply(timeout)
        completions = [Completion(**fields) for fields in reply.pop("completions")]
        check_completions(job, completions)
        return Measurement.of(completions, peak_memory_bytes=self._tree.peak_memory_bytes(), **reply)

    def close(self) -> None:
        if self._idle:
            self._tree.send(signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=SHUTDOWN_SECONDS)
        self._tree.send(signal.SIGKILL)
        with suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)

    def _await_reply(self, timeout: float) -> dict[str, Any]:
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], timeout)[0]:
            raise EngineFailure(f"no answer in {timeout:.0f} s")
        line = self._process.stdout.readline()
        if not line.endswith(b"\n"):
            last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise EngineFailure(f"the worker died (see {self._log.name}): {last_line[:200]}")
        self._tree.send(signal.SIGSTOP)
        self._idle = True
        return json.loads(line)


def check_completions(job: Job, completions: list[Completion]) -> None:
    """An engine that stops early or skips the log-probs would look faster than it is."""
    requests, decoding = job.requests, job.decoding
    if len(completions) != len(requests):
        raise EngineFailure(f"{len(completions)} completions for {len(requests)} requests")
    for index, (request, completion) in enumerate(zip(requests, completions, strict=True)):
        may_be_short = completion.stopped and decoding.stop_token is not None
        wanted = min(completion.length, request.output_length) if may_be_short else request.output_length
        if completion.length != wanted:
            raise EngineFailure(f"request {index} got {completion.length} tokens instead of {wanted}")
        if decoding.log_probs and completion.log_prob_count != wanted:
            raise EngineFailure(f"request {index} got {completion.log_prob_count} log-probs instead of {wanted}")
