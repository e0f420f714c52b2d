"""The process that one engine lives in: `RUNNER FOLDER WEIGHT_FORMAT DEVICE`, then a line of JSON per job."""

import json
import os
import pkgutil
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.runners.base import Runner
from benchmarks.workloads import Request


def run_job(runner: Runner, requests: list[Request], sampled: bool) -> dict[str, Any]:
    runner.prepare(requests)
    # Resets the peak of resident memory, since what `prepare` let go of belongs to an earlier job.
    Path("/proc/self/clear_refs").write_text("5")
    start = time.monotonic()
    completions = runner.generate(requests, sampled)
    end = time.monotonic()
    return {
        "start": start,
        "seconds": end - start,
        "peak_kv_bytes": runner.peak_kv_bytes,
        "completions": [vars(completion) for completion in completions],
    }


def main(runner_name: str, folder: str, weight_format: str, device: str) -> None:
    # Engines print, also from C++, so replies get a private copy of stdout and the rest goes to the log.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    with closing(pkgutil.resolve_name(runner_name)(Path(folder), weight_format, device)) as runner:
        print(json.dumps({"description": runner.description}), file=replies)
        for line in sys.stdin:
            job = json.loads(line)
            requests = [Request(*request) for request in job["requests"]]
            print(json.dumps(run_job(runner, requests, job["sampled"])), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
