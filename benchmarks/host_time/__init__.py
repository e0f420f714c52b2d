"""The host's time for a step of the cuda backend, without a GPU. This imports no engine, so any can be chosen."""

import os
import sys
from pathlib import Path
from typing import NamedTuple


class Load(NamedTuple):
    requests: int
    streamed: bool = False
    mixed: bool = False  # each request that ends is replaced, and only the steps with a prompt in them count


LOADS = {
    "decode, 1 request": Load(1),
    "decode, 64": Load(64),
    "decode, 256": Load(256),
    "decode, 1,024": Load(1024),
    "streamed, 64": Load(64, streamed=True),
    "streamed, 256": Load(256, streamed=True),
    "mixed, 64": Load(64, streamed=True, mixed=True),
    "mixed, 256": Load(256, streamed=True, mixed=True),
}


class StepTime(NamedTuple):
    """Means over a round's steps."""

    engine_seconds: float  # the CPU time of the engine's thread
    reader_seconds: float  # that of all other threads, which read the streams
    launches: float
    waits: float


def use_checkout(folder: Path) -> None:
    """For a fresh process."""
    sys.path.insert(0, str(folder))
    os.environ["TRITON_INTERPRET"] = "1"  # which lets the cuda backend load without a GPU


def measure(model: Path, load: Load, seed: int) -> StepTime:
    from benchmarks.host_time import rounds

    if not sys.modules["engine"].__path__[0].startswith(sys.path[0]):
        raise ValueError(f"{sys.path[0]} holds no engine")
    return rounds.run(model, load, seed)
