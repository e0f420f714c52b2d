"""What the server's processes hold while it is idle."""

from pathlib import Path
from typing import NamedTuple


class Holdings(NamedTuple):
    resident_mib: float  # each page counted once, however many processes share it
    shared_mib: float
    descriptors: int
    threads: int
    processes: int


def measure(processes):
    rollups = [Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:] for process in processes]
    kib = [line.split()[:2] for rollup in rollups for line in rollup]

    def mib(*names):
        return round(sum(int(size) for name, size in kib if name in names) / 1024, 1)

    # Not file pages: their share changes whenever another process maps the same library.
    return Holdings(
        mib("Pss_Anon:", "SwapPss:"),
        mib("Pss_Shmem:"),
        sum(process.num_fds() for process in processes),
        sum(process.num_threads() for process in processes),
        len(processes),
    )


def peaks(samples):
    """The peaks of the second and of the last third of a run. The first third is warm-up."""
    third = len(samples) // 3
    return [Holdings(*map(max, zip(*part, strict=True))) for part in (samples[third : 2 * third], samples[2 * third :])]


def growth(samples, memory_share):
    early, late = peaks(samples)
    # Thread pools and idle connections come and go by a few.
    allowed = Holdings(max(3, memory_share * early.resident_mib), max(2, memory_share * early.shared_mib), 8, 8, 0)
    return [
        f"{name} grew from {before} to {after}"
        for name, before, after, slack in zip(Holdings._fields, early, late, allowed, strict=True)
        if after > before + slack
    ]
