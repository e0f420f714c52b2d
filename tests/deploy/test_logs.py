"""The launcher's output when its reader stalls."""

import subprocess
import sys

from deploy.launcher.logs import MAX_RECORD_CHARS, MAX_WAITING_LINES
from tests.serving import REPOSITORY

LINES = 3 * MAX_WAITING_LINES
PROGRAM = f"""
import logging
from deploy.launcher.logs import Console

console = Console()
console.take_over_logging(log_requests=True)
logging.warning("start" + "x" * 1_000_000 + "end")
for number in range({LINES}):
    logging.getLogger("deploy.openai").info("request %d", number)
print("never held up", flush=True)
input()
"""


def test_a_stalled_reader_costs_lines_which_are_counted_and_no_line_is_long():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", PROGRAM], cwd=REPOSITORY, text=True, **pipes) as process:
        assert process.stdout.readline() == "never held up\n"
        first = process.stderr.readline()
        assert "start" in first and first.endswith("end\n") and len(first) < MAX_RECORD_CHARS + 10
        written = 0
        while "dropped" not in (line := process.stderr.readline()):
            assert "request" in line
            written += 1
        assert written + int(line.split()[0]) == LINES
        process.communicate("\n")
