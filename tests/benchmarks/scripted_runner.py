"""An engine for real workers, whose weight format names the way in which it misbehaves."""

import subprocess
import time
from pathlib import Path

from benchmarks.runners.base import Completion, Runner
from benchmarks.workloads import Decoding, Request


class ScriptedRunner(Runner):
    def __init__(self, folder: Path, weight_format: str, device: str) -> None:
        self._behavior = weight_format
        print("noise on stdout must not reach the harness", flush=True)
        if weight_format == "fails to load":
            raise RuntimeError("no such weights")
        self._child = subprocess.Popen(["sleep", "60"], stdin=subprocess.DEVNULL)  # left running on purpose
        self.description = str(self._child.pid)

    def generate(self, requests: list[Request], decoding: Decoding) -> list[Completion]:
        if self._behavior == "crashes":
            raise RuntimeError("out of cheese")
        if self._behavior == "hangs":
            time.sleep(60)
        if self._behavior == "drops a request":
            requests = requests[1:]
        if self._behavior == "meets a stop token":
            self.drafted_tokens += 4
            self.accepted_tokens += 1
            return [Completion(2, stopped=True) for _ in requests]
        missing = int(self._behavior == "stops early")
        return [Completion(request.output_length - missing) for request in requests]
