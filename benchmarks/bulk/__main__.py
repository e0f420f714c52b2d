"""Runs the bulk client against a stub server, checks every row, and compares it with a plain loop."""

import argparse
import sys

from benchmarks.bulk.runs import Run, measure
from benchmarks.bulk.stub import FAULTS
from benchmarks.machine import describe_hardware
from deploy.cli.arguments import positive_int

FAULT_RATE = 0.02
STALL_TIMEOUT_SECONDS = 15.0
LEAST_SPEEDUP = 3.0
MOST_MEMORY_GROWTH = 1.2
# httpx's cost per request grows with its pool, so the baseline is judged by the best of these.
PLAIN_IN_FLIGHT = (4, 32, 512)


class Table:
    """Requests per CPU second leave out each client's start-up, which is measured on a single row."""

    def __init__(self) -> None:
        self._start_up = {client: measure(client, 1, 1).cpu_seconds for client in ("bulk", "plain")}
        print("| Client | Rows | Most in flight | Faults | Seconds | CPU seconds | Rows per CPU second | Peak MiB |")
        print("|-|-|-|-|-|-|-|-|")

    def add(self, client: str, rows: int, in_flight: int, **faults: float) -> tuple[Run, float]:
        run = measure(client, rows, in_flight, **faults)
        if run.cpu_seconds < 1.25 * self._start_up[client]:
            sys.exit(f"error: {rows:,} rows are too few to tell the {client} client's work from its start-up")
        rate = rows / (run.cpu_seconds - self._start_up[client])
        load = f"{rows:,} | {run.seen['peak_in_flight']:,} | {sum(run.seen[fault] for fault in FAULTS):,}"
        cost = f"{run.seconds:.1f} | {run.cpu_seconds:.1f} | {rate:,.0f} | {run.peak_bytes / 2**20:.0f}"
        print(f"| {client} | {load} | {cost} |", flush=True)
        return run, rate


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bulk", description=__doc__)
    parser.add_argument("--rows", type=positive_int, default=100_000)
    parser.add_argument("--in_flight", type=positive_int, default=5000)
    parser.add_argument("--plain_rows", type=positive_int, default=2000, help="rows for each run of the baseline")
    parser.add_argument("--quick", action="store_true", help="leave out the run at ten times the rows, for memory")
    flags = parser.parse_args()

    print(describe_hardware(), end="\n\n")
    table = Table()
    clean, rate = table.add("bulk", flags.rows, flags.in_flight)
    best_plain_rate = max(table.add("plain", flags.plain_rows, in_flight)[1] for in_flight in PLAIN_IN_FLIGHT)
    faulty, _ = table.add("bulk", flags.rows, flags.in_flight, fault_rate=FAULT_RATE, timeout=STALL_TIMEOUT_SECONDS)
    speedup = rate / best_plain_rate
    checks = {
        f"{flags.in_flight:,} requests were in flight at once": clean.seen["peak_in_flight"] == flags.in_flight,
        "without faults, each row was sent once": clean.seen["requests"] == flags.rows,
        f"the rows survived {', '.join(f'{faulty.seen[fault]} x {fault}' for fault in FAULTS)}": all(
            faulty.seen[fault] for fault in FAULTS
        ),
        f"{speedup:.1f} times the baseline's best rows per CPU second": speedup >= LEAST_SPEEDUP,
    }
    if not flags.quick:
        growth = table.add("bulk", 10 * flags.rows, flags.in_flight)[0].peak_bytes / clean.peak_bytes
        checks[f"{growth:.2f} times the memory at ten times the rows"] = growth <= MOST_MEMORY_GROWTH
    print()
    for claim, holds in checks.items():
        print("ok    " if holds else "FAILED", claim)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
