"""What this machine is, and the most it can do. Uses only the standard library, as runners import it."""

import json
import os
import platform
import subprocess
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path

CORES_VARIABLE = "TIDELOOP_BENCH_CORES"


@dataclass(frozen=True)
class MachineLimits:
    """Vector units and memory on all usable cores. Matrix units (AMX, SME) are not measured.

    A GPU has only its rated bandwidth, and 0 for the rest.
    """

    bytes_per_second: float
    float_ops_per_second: float  # the faster of fp32 and bf16
    int8_ops_per_second: float

    def best_with(self, other: "MachineLimits") -> "MachineLimits":
        return MachineLimits(*map(max, astuple(self), astuple(other)))


def measure_limits(device: str) -> MachineLimits:
    if device == "cuda":
        from triton.testing import get_dram_gbps

        return MachineLimits(get_dram_gbps() * 1e9, 0, 0)
    source = Path(__file__).with_name("limits.cpp")
    flags = ["-std=c++20", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch) / source.stem
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
        return MachineLimits(**json.loads(subprocess.check_output([program, str(usable_cores())])))


def usable_cores() -> int:
    """As the engine counts them, so that every peer gets as many. A peer's worker is told instead."""
    if CORES_VARIABLE in os.environ:
        return int(os.environ[CORES_VARIABLE])
    from engine import host

    return host.usable_cores()


def has_bf16_arithmetic() -> bool:
    return "avx512_bf16" in _cpu_info().get("flags", "").split()


def describe_hardware(device: str = "cpu") -> str:
    if device == "cuda":
        import torch

        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = _cpu_info()
    name = info.get("model name", platform.machine())
    # Virtual machines often hide the product name; family and model still identify the core.
    if "cpu family" in info:
        name += f" (family {info['cpu family']}, model {info['model']})"
    notable = ("avx2", "avx512f", "avx512_bf16", "avx512_vnni", "avx_vnni", "amx_bf16")
    features = [flag for flag in notable if flag in info.get("flags", "").split()]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return ", ".join([name, f"{usable_cores()} cores", *features, f"{memory / 2**30:.0f} GiB"])


def _cpu_info() -> dict[str, str]:
    fields = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}
