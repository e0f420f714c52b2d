import psutil
import pytest

from engine import host


def cgroups(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "6400000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_a_quota_caps_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(host, "physical_cores", lambda: [{n, n + 8} for n in range(8)])
    assert host.usable_cores(cgroups(tmp_path, files)) == cores


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_memory_limit_counts_what_this_process_holds(tmp_path, name):
    limit = psutil.Process().memory_info().rss + 2**28
    assert host.free_memory(cgroups(tmp_path, {name: str(limit)})) == pytest.approx(2**28, rel=0.1)
    assert host.free_memory(cgroups(tmp_path, {name: "1"})) == 0
