"""One run of a client against a fresh stub, with every row checked."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from benchmarks.bulk.stub import REPOSITORY, expected_answer, read_stats, start_stub


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    seen: Counter[str]  # by the stub


def input_row(position: int) -> dict[str, Any]:
    question = f"Question {position}: a train leaves at nine and covers 240 km at 80 km/h. When does it arrive?"
    return {"id": position, "messages": [{"role": "user", "content": question}]}


def check_rows(output: Path, rows: int) -> None:
    with output.open() as lines:
        for position, line in zip_longest(range(rows), lines):
            if position is None or line is None:
                raise AssertionError(f"the output does not have exactly {rows} rows")
            result, row = json.loads(line), input_row(position)
            expected = {**row, "generation": expected_answer(row["messages"][0]["content"])}
            if "error" in result or {key: result.get(key) for key in expected} != expected:
                raise AssertionError(f"row {position} is wrong: {line}")


def measure(client: str, rows: int, in_flight: int, fault_rate: float = 0.0, timeout: float = 3600.0) -> Run:
    """`client` is bulk or plain. The figures are of its whole process."""
    with tempfile.TemporaryDirectory() as folder, start_stub(in_flight, fault_rate) as url:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with source.open("w") as file:
            file.writelines(json.dumps(input_row(position)) + "\n" for position in range(rows))
        arguments = {
            "plain": ["benchmarks.bulk.plain_client", str(source), str(output), url, str(in_flight)],
            "bulk": [
                *("deploy.bulk", f"--input_file={source}", f"--output_file={output}", f"--base_url={url}"),
                *("--model=stub", f"--max_concurrent_requests={in_flight}", f"--timeout={timeout}", "--no-progress"),
            ],
        }[client]
        started = time.monotonic()
        with subprocess.Popen([sys.executable, "-m", *arguments], cwd=REPOSITORY) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
        if status:
            raise AssertionError(f"the {client} client ended with status {os.waitstatus_to_exitcode(status)}")
        check_rows(output, rows)
        return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, read_stats(url))
