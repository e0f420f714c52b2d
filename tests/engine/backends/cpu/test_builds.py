"""The C++ under sanitizers, and for another processor."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import nanobind
import pytest

from tests.engine.support import INSTRUCTION_SETS

HERE = Path(__file__).parent
SOURCE = HERE.parents[3] / "engine/backends/cpu/native"
CROSS_COMPILER = "aarch64-linux-gnu-g++"

pytestmark = pytest.mark.timeout(600)


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


def build(folder, *settings):
    run(sys.executable, "-m", "cmake", "-S", SOURCE, "-B", folder, "-DCMAKE_CXX_FLAGS=-Werror", *settings)
    run(sys.executable, "-m", "cmake", "--build", folder, "--parallel", min(os.cpu_count(), 8))


@pytest.mark.parametrize(("sanitizer", "runtime"), [("address", "libasan.so"), ("thread", "libtsan.so")])
def test_sanitizers_find_nothing(sanitizer, runtime, tmp_path):
    # Addresses depend on the width of vectors, so the widest and the narrowest are built. Threads do not.
    kernels = INSTRUCTION_SETS[:1] if sanitizer == "thread" else sorted({INSTRUCTION_SETS[0], "portable"})
    python = [f"-Dnanobind_DIR={nanobind.cmake_dir()}", f"-DPython_EXECUTABLE={sys.executable}"]
    build(tmp_path, "-DCMAKE_CXX_COMPILER=g++", f"-DSANITIZE={sanitizer}", f"-DKERNELS={';'.join(kernels)}", *python)
    environment = os.environ | {
        "LD_PRELOAD": " ".join(run("g++", f"-print-file-name={name}") for name in (runtime, "libstdc++.so")),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python's own
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    # The sanitizers' fixed address ranges can collide with randomized ones.
    unrandomized = ["setarch", platform.machine(), "-R", "env", f"LD_PRELOAD={environment.pop('LD_PRELOAD')}"]
    assert run(*unrandomized, sys.executable, HERE / "exercise.py", tmp_path, env=environment) == "exercised"

    # A function shared between two builds of the kernels could run AVX-512 on a processor without it.
    objects = list(tmp_path.rglob("kernels.cpp.o"))
    assert len(objects) == len(kernels)
    for path in objects:
        symbols = run("nm", "--defined-only", "--extern-only", "--demangle", path).splitlines()
        assert [symbol for symbol in symbols if symbol.split()[1] in "TW"] == []


@pytest.mark.skipif(not shutil.which(CROSS_COMPILER), reason=f"needs {CROSS_COMPILER}")
def test_the_portable_path_compiles_for_aarch64(tmp_path):
    target = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", "-DKERNELS=portable"]
    build(tmp_path, f"-DCMAKE_CXX_COMPILER={CROSS_COMPILER}", "-DCMAKE_BUILD_TYPE=Debug", *target)
    [portable] = tmp_path.glob("**/portable.dir/**/kernels.cpp.o")
    assert "AArch64" in run("readelf", "--file-header", portable)
