"""Repeats the event-loop scenarios on both engines: `python -m tests.engine.repeat_scenarios --repeats 200`.

Imports take seconds, so this process does them once and forks. A repeat runs the scenario on a new
engine of each kind, in alternating order. Each repeat of a scenario about exit has its own child, which
leaves through the interpreter's real exit, under `-X dev`. A child passes if it ends in time, with
status 0 and no complaint on stderr.
"""

import argparse
import faulthandler
import gc
import os
import shutil
import signal
import sys
import tempfile
import time
from functools import partial

if __name__ == "__main__" and not sys.flags.dev_mode:
    os.execv(sys.executable, [sys.executable, "-X", "dev", "-m", __spec__.name, *sys.argv[1:]])

import torch

from engine.host import usable_cores
from tests.engine.scenarios import ABOUT_EXIT, IN_PROCESS
from tests.engine.support import ENGINES, OPTIONS, complaints, save_long
from tests.waiting import TIMEOUT_S


def run_child(scenario, options, repeats):
    faulthandler.register(signal.SIGALRM, chain=True)  # a hang shows its stacks, then dies
    for repeat in repeats:
        for engine_type in list(ENGINES.values())[:: -1 if repeat % 2 else 1]:
            signal.alarm(TIMEOUT_S)
            scenario(partial(engine_type.from_pretrained, **options))
    sys.exit(0)


def start_child(log, *job):
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    with open(log, "w") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    return run_child(*job)


def count_failures(scenario, options, repeats, folder, parallel):
    children = repeats if scenario in ABOUT_EXIT else min(parallel, repeats)
    jobs = [range(child, repeats, children) for child in range(children)]
    logs, failures = {}, 0
    while jobs or logs:
        if jobs and len(logs) < parallel:
            log = f"{folder}/{len(jobs)}.log"
            logs[start_child(log, scenario, options, jobs.pop())] = log
            continue
        pid, status = os.wait()
        with open(logs.pop(pid)) as file:
            stderr = file.read()
        if status or complaints(stderr):
            failures += 1
            print(f"A child ended with status {os.waitstatus_to_exitcode(status)}:\n{stderr}")
    return failures


def main():
    scenarios = {scenario.__name__: scenario for scenario in IN_PROCESS + ABOUT_EXIT}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--parallel", type=int, default=usable_cores(), help="children at a time")
    parser.add_argument("--only", nargs="+", choices=list(scenarios), default=list(scenarios))
    parser.add_argument("--data_parallel_size", type=int, default=1, help="each engine starts this many replicas")
    arguments = parser.parse_args()
    if min(arguments.repeats, arguments.parallel) < 1:
        parser.error("--repeats and --parallel must be at least 1")

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    folder = tempfile.mkdtemp()  # with no finalizer, which each child would run at its exit
    model = save_long(f"{folder}/model")
    ENGINES["dynamic"].from_pretrained(model, **OPTIONS).close()  # for the imports that it makes
    gc.collect()
    gc.freeze()  # or each child spends a second on collecting the imported modules

    options = {**OPTIONS, "model": model, "data_parallel_size": arguments.data_parallel_size}
    failures = 0
    for name in arguments.only:
        start = time.monotonic()
        failed = count_failures(scenarios[name], options, arguments.repeats, folder, arguments.parallel)
        verdict = "FAILED" if failed else "passed"
        print(f"{name}: {verdict}, {arguments.repeats} repeats on each engine, {time.monotonic() - start:.1f} s")
        failures += failed
    shutil.rmtree(folder)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
