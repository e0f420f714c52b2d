"""`make soak`: checked traffic against a real server on loopback, while it is changed and its processes are killed."""

import argparse
import gc
import math
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import uvloop
from transformers.utils import logging as transformers_logging

from tests.serving import launch
from tests.soak.cases import known_cases
from tests.soak.changes import CHANGES
from tests.soak.checkpoints import WEIGHTS, save_checkpoints
from tests.soak.connection import KEY
from tests.soak.resources import Holdings, growth, peaks
from tests.soak.tally import REQUEST_TIMEOUT_S
from tests.soak.traffic import BULK_ROWS, BURST_CALLS, DENSE_CALLS, ROWS_IN_A_CALL, Plan, Traffic

# The cache holds a fraction of what a burst's batch wants, so requests are preempted.
SERVER_FLAGS = (
    *("--device=cpu", "--num_threads=1", "--max_batch_size=32", "--max_queued_requests=192", "--max_seq_len=512"),
    *(f"--kv_cache_bytes={48 * 32 * 512}", f"--request_timeout={REQUEST_TIMEOUT_S}", "--speculation=self"),
    *(f"--api_key={KEY}", "--admin_routes"),
)
COUNTERS = ("steps", "preemptions", "prefix_hit_tokens", "drafted_tokens", "accepted_tokens")
_COMPLAINT = re.compile(r"^(?:Traceback|\S+ \S+ (?:ERROR|CRITICAL) (?!Replica \d+ \(pid \d+\) died)).*", re.MULTILINE)


def soak(folder, plan, *flags, cases, memory_share):
    """Prints the figures, and returns the faults and the server's output."""
    save_checkpoints(folder)
    flags = (*SERVER_FLAGS, f"--admin_folder={folder}", f"--data_parallel_size={plan.replicas}", *flags)
    with launch(folder / WEIGHTS[0], *flags) as launcher:
        traffic = Traffic(launcher, plan, known_cases(folder, cases), folder)  # while the server starts
        launcher.wait_until_ready()
        start = time.monotonic()
        uvloop.run(traffic.run())
        elapsed = time.monotonic() - start
    report(traffic, elapsed)
    log = launcher.output
    faults = [*traffic.faults[:10], *_COMPLAINT.findall(log)[:10]]
    return faults or [*shortfalls(traffic, plan, launcher), *growths(traffic.samples, memory_share)], log


def shortfalls(traffic, plan, launcher):
    """A run proves nothing about what did not happen in it."""
    kills = traffic.processes.kills
    restarts = launcher.output.count("Restarting Triton")
    musts = {
        f"{plan.requests} requests": traffic.requests.count() >= plan.requests or plan.seconds < math.inf,
        "a clean exit": launcher.process.returncode == 0,
        "one death of a replica for each kill": traffic.metrics["replica_deaths_total"] == kills["replica"],
        "one restart of Triton for each kill": restarts == kills.total() - kills["replica"],
        "a rejected draft": traffic.metrics["accepted_tokens_total"] < traffic.metrics["drafted_tokens_total"],
        **{name: traffic.metrics[f"{name}_total"] for name in COUNTERS},
        **{f"a right {c.__name__}": traffic.requests.count(c.__name__, "right") for c in (*BURST_CALLS, *DENSE_CALLS)},
        **{f"a right {change.__name__}": traffic.others.count(change.__name__, "right") for change in CHANGES},
    }
    return [f"the run lacks {what}" for what, seen in musts.items() if not seen]


def growths(samples, memory_share):
    return [f"{part}: {line}" for part in samples[0] for line in growth([s[part] for s in samples], memory_share)]


def report(traffic, elapsed):
    for tally in (traffic.requests, traffic.others):
        for (kind, outcome), count in sorted(tally.outcomes.items()):
            print(f"{kind:<28}{count:>8}  {outcome}")
    totals = Counter()
    for (_, outcome), count in traffic.requests.outcomes.items():
        totals[outcome] += count
    print(f"{totals.total()} requests in {elapsed:.0f} s, each a call of its own: {dict(totals)}")
    print(f"{traffic.requests.count('triton_grpc_rows')} of them had {ROWS_IN_A_CALL} prompts each.")
    print(f"Bulk jobs sent {BULK_ROWS * traffic.others.count('bulk_job')} more rows.")
    print("Killed:", dict(traffic.processes.kills))
    print({name: int(traffic.metrics.get(f"{name}_total", 0)) for name in COUNTERS})
    for part in traffic.samples[0] if len(traffic.samples) >= 3 else ():
        print(f"{part + ', peak while idle':<28}{'second third':>14}{'last third':>14}")
        for name, early, late in zip(Holdings._fields, *peaks([each[part] for each in traffic.samples]), strict=True):
            print(f"  {name:<26}{early:>14}{late:>14}")


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.soak", description=__doc__, epilog="Other flags go to the launcher."
    )
    add = parser.add_argument
    add("--requests", type=int, default=1_000_000)
    add("--seconds", type=float, default=math.inf, help="ends the run after about this long, with fewer requests")
    add("--rounds", type=int, default=36, help="at least 3")
    add("--rounds_with_kills", type=int, help="the first ones (default: a third, so that no restart hides a leak)")
    add("--replicas", type=int, default=2, help="with 1, the model runs in the launcher's own process")
    add("--seed", type=int, default=0)
    add("--log", type=Path, help="a file for the server's output")
    flags, server_flags = parser.parse_known_args()
    if flags.rounds < 3:
        parser.error("--rounds must be at least 3")
    kills = flags.rounds // 3 if flags.rounds_with_kills is None else flags.rounds_with_kills
    plan = Plan(flags.requests, flags.rounds, kills, flags.replicas, flags.seed, flags.seconds)
    gc.freeze()  # or the client would spend its time on torch's objects
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    transformers_logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        faults, log = soak(Path(folder), plan, *server_flags, cases=34, memory_share=0.02)
    if flags.log:
        flags.log.write_text(log)
    print("\n".join(faults) or "No hang, no wrong answer and no growth.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
