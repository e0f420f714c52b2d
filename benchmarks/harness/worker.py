"""The process that one engine lives in: `RUNNER FOLDER WEIGHT_FORMAT DEVICE`, then a line of JSON per job."""

import json
import os
import pkgutil
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.runners.base import Completion, Runner
from benchmarks.workloads import Decoding, Job, Request


def run_job(runner: Runner, job: Job) -> dict[str, Any]:
    groups = [[request] for request in job.requests] if job.one_at_a_time else [job.requests]
    runner.prepare(max(groups, key=lambda group: len(group[0].prompt)))
    drafted, accepted = runner.drafted_tokens, runner.accepted_tokens
    # Resets the peak of resident memory, since what `prepare` let go of belongs to an earlier job.
    Path("/proc/self/clear_refs").write_text("5")
    completions: list[Completion] = []
    arrivals: list[float] = []
    for group in groups:
        arrivals += [time.monotonic()] * len(group)
        completions += runner.generate(group, job.decoding)
    end = time.monotonic()
    return {
        "arrivals": arrivals,
        "seconds": end - arrivals[0],
        "drafted_tokens": runner.drafted_tokens - drafted,
        "accepted_tokens": runner.accepted_tokens - accepted,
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
            requests, decoding, one_at_a_time = json.loads(line)
            job = Job([Request(*request) for request in requests], Decoding(*decoding), one_at_a_time)
            print(json.dumps(run_job(runner, job)), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
