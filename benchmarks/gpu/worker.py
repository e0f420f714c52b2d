"""Measures one engine, in a process of its own so that it has the whole GPU."""

import json
import sys
import time
from pathlib import Path

from benchmarks.gpu.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS


def main(engine: str, folder: str, device: str, rounds: str, *workloads: str) -> None:
    """Saves tokens per second, by workload and round, to ENGINE.json in the model's folder."""
    generate = CONTENDERS[engine](folder, device)
    token_ids = range(json.loads(Path(folder, "config.json").read_text())["vocab_size"])
    rates: dict[str, list[float]] = {}
    for round_name in ("warm-up", *map(str, range(int(rounds)))):
        for workload in map(WORKLOADS.__getitem__, workloads):
            requests = workload.requests(token_ids, round_name)
            start = time.perf_counter()
            lengths = generate(requests, workload.sampled)
            seconds = time.perf_counter() - start
            if sorted(lengths) != sorted(length for _, length in requests):
                raise RuntimeError(f"{engine} did not generate every token of {workload.name}")
            if round_name != "warm-up":
                rates.setdefault(workload.name, []).append(workload.generated_tokens / seconds)
                Path(folder, f"{engine}.json").write_text(json.dumps(rates))


if __name__ == "__main__":
    main(*sys.argv[1:])
