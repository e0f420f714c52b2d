"""Keeps secrets out of `ps`, where every user of the machine can read a process's arguments."""

import logging
from collections.abc import Collection
from pathlib import Path

logger = logging.getLogger(__name__)

# Counted from the first field after the process's name in /proc/PID/stat.
_ARGUMENTS_START_FIELD = 45


def hide_arguments(pid: int, secrets: Collection[str]) -> None:
    """Stars out each argument, or value after an `=`, that is a secret. The process must have read them by now."""
    folder = Path(f"/proc/{pid}")
    try:
        end_of_argument = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[_ARGUMENTS_START_FIELD])
        for argument in (folder / "cmdline").read_bytes().split(b"\0"):
            end_of_argument += len(argument)
            for secret in map(str.encode, secrets):
                if (b"=" + argument).endswith(b"=" + secret):
                    with (folder / "mem").open("r+b", buffering=0) as memory:
                        memory.seek(end_of_argument - len(secret))
                        memory.write(b"*" * len(secret))
            end_of_argument += 1
    except OSError as error:
        logger.warning("The command line of process %d holds a key, and it cannot be hidden: %s", pid, error)
