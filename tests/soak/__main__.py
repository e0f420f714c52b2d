"""`make soak`: mixed and hostile traffic against a real server on loopback, bounded in count and time."""

import argparse
import asyncio
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.checkpoints import SMOLLM, save_tiny
from tests.serving import launch
from tests.soak.cases import known_cases
from tests.soak.resources import Holdings, growth, peaks
from tests.soak.traffic import REQUEST_TIMEOUT_S, STREAMING, UNARY, Traffic

# 48 blocks hold a quarter of what a full batch wants, so requests are preempted all the time.
SERVER_FLAGS = (
    *("--device=cpu", "--num_threads=1", "--max_batch_size=32", "--max_queued_requests=192", "--max_seq_len=512"),
    *(f"--kv_cache_bytes={48 * 32 * 512}", f"--request_timeout={REQUEST_TIMEOUT_S}"),
)


def soak(model, folder, *, seconds, requests, memory_share):
    """Prints the figures and returns the faults."""
    cases = known_cases(model)
    with launch(model, *SERVER_FLAGS) as launcher:
        launcher.wait_until_ready()
        traffic, start = Traffic(launcher, cases, folder), time.monotonic()
        asyncio.run(traffic.run(seconds, requests))
        elapsed = time.monotonic() - start
    report(traffic, elapsed)
    complaints = [line for line in launcher.output.splitlines() if line.startswith(("ERROR", "Traceback"))]
    if traffic.faults or complaints:
        return [*traffic.faults[:10], *complaints[:10]]
    musts = {
        f"{requests} requests": traffic.outcomes.total() >= requests,
        "a preemption": traffic.stats["preemptions"],
        "a prefix hit": traffic.stats["prefix_hit_tokens"],
        "a clean exit": launcher.process.returncode == 0,
        **{f"a right {kind}": traffic.outcomes[kind, "right"] for kind in (*UNARY, *STREAMING, "bulk_row")},
    }
    return [f"the run lacks {what}" for what, seen in musts.items() if not seen] + growth(traffic.samples, memory_share)


def report(traffic, elapsed):
    totals = Counter()
    for (kind, outcome), count in sorted(traffic.outcomes.items()):
        print(f"{kind:<28}{count:>8}  {outcome}")
        totals[outcome] += count
    print(f"{totals.total()} requests in {elapsed:.0f} s: {dict(totals)}")
    print({name: traffic.stats.get(name) for name in ("steps", "preemptions", "prefix_hit_tokens")})
    if len(traffic.samples) >= 3:
        print(f"{'peak while idle':<16}{'second third':>14}{'last third':>14}")
        for name, early, late in zip(Holdings._fields, *peaks(traffic.samples), strict=True):
            print(f"{name:<16}{early:>14}{late:>14}")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=1800)
    parser.add_argument("--requests", type=int, default=100_000)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        model = save_tiny(Path(name) / "model", tokenizer=SMOLLM, vocab_size=49152, tie_word_embeddings=True)
        faults = soak(model, Path(name), seconds=flags.seconds, requests=flags.requests, memory_share=0.02)
    print("\n".join(faults) or "No hang, no wrong answer and no growth.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
