import os

import pytest

from benchmarks import gpu_load
from benchmarks.machine import MachineLimits
from tests import gpu_check
from tests.engine.support import ROOT

INTERPRETER_ONLY = {"test_graphs.py"}


def test_every_test_of_a_device_is_in_a_stage():
    staged = {os.path.basename(part) for stage in gpu_check.STAGES.values() for part in stage if part.endswith(".py")}
    files = {path.name for path in (ROOT / gpu_check.CUDA_TESTS / "device").glob("test_*.py")}
    assert staged == files - INTERPRETER_ONLY


def test_a_stage_that_fails_or_hangs_leaves_its_results_and_the_next_one_runs(tmp_path, monkeypatch):
    stages = {"fails": ["no_such_module"], "hangs": ["timeit", "import time; time.sleep(60)"], "passes": ["this"]}
    monkeypatch.setattr(gpu_check, "STAGES", stages)
    assert gpu_check.main(["hangs", "--seconds", "0.1", "--output", str(tmp_path)]) == 1
    assert gpu_check.main(["fails", "passes", "--output", str(tmp_path)]) == 1
    endings = [line.partition(" after")[0] for line in (tmp_path / "summary.txt").read_text().splitlines()]
    assert endings == ["hangs: ran out of time", "fails: failed with status 1", "passes: passed"]
    assert "no_such_module" in (tmp_path / "fails/log.txt").read_text()
    with pytest.raises(SystemExit):
        gpu_check.main(["unknown"])


def test_the_load_benchmark_prints_a_row_for_each_load(monkeypatch, capsys):
    monkeypatch.setattr(gpu_load, "measure_limits", lambda device: MachineLimits(1e9, 0, 0))
    monkeypatch.setattr(gpu_load, "LOADS", [load for load in gpu_load.LOADS if len(load.lengths) == 1])
    gpu_load.main(["--model", "tiny", "--device", "cpu", "--rounds", "1", "--shorten", "64"])
    names = [line.split(" | ")[0] for line in capsys.readouterr().out.splitlines() if " to " in line]
    assert names == [f"| {load.name}" for load in gpu_load.LOADS]
