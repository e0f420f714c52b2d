"""How much of this machine the process may use, under its affinity mask and cgroup limits."""

import math
import os
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def _numbers(path: Path) -> list[int]:
    """Empty if the file is missing or sets no limit."""
    try:
        numbers = [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number >= 0 for number in numbers) else []


def _own_cgroups(root: Path) -> list[Path]:
    """A limit on any ancestor applies too."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        lines = []
    own = Path(next((line.removeprefix("0::/") for line in lines if line.startswith("0::/")), ""))
    return [root / folder for folder in (own, *own.parents)]


def physical_cores() -> list[set[int]]:
    """The processors of each core. Two threads on one core share its multipliers, so they count once."""
    if not hasattr(os, "sched_getaffinity"):
        return [{n} for n in range(psutil.cpu_count(logical=False) or 1)]
    cores: dict[str, set[int]] = {}
    for n in sorted(os.sched_getaffinity(0)):
        try:
            name = Path(f"/sys/devices/system/cpu/cpu{n}/topology/core_cpus").read_text()
        except OSError:
            name = f"cpu{n}"
        cores.setdefault(name, set()).add(n)
    return list(cores.values())


def usable_cores(root: Path = _CGROUPS) -> int:
    quotas = [_numbers(folder / "cpu.max") for folder in _own_cgroups(root)]
    quotas.append(_numbers(root / "cpu/cpu.cfs_quota_us") + _numbers(root / "cpu/cpu.cfs_period_us"))
    return min([len(physical_cores()), *(math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)])


def free_memory(root: Path = _CGROUPS) -> int:
    limits = [limit for folder in _own_cgroups(root) for limit in _numbers(folder / "memory.max")]
    limits += _numbers(root / "memory/memory.limit_in_bytes")
    # A cgroup's own usage counts page cache that it would give back, so subtract ours instead.
    used = psutil.Process().memory_info().rss
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit in limits)]))
