import subprocess
import sys

from benchmarks.gpu.report import report


def test_the_benchmark_runs_on_the_cpu(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # on so small a model, threads only wait for each other
    options = "--model tiny --device cpu --rounds 1 --workloads single --engines tideloop transformers"
    run = subprocess.run([sys.executable, "-m", "benchmarks.gpu", *options.split()], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "| tideloop |" in run.stdout and "| transformers |" in run.stdout and "failed" not in run.stdout


def test_the_report_compares_medians():
    rates = {"tideloop": {"single": [100, 900, 200], "mixed": [90]}, "transformers": {"mixed": [20]}}
    text = report(rates, ["single", "mixed"], step_bytes=2 * 10**9, bandwidth=1e12)
    assert "| tideloop | 200 (100 to 900) | 90 (90 to 90) |" in text and "| transformers | failed |" in text
    assert "4.50 times transformers" in text and "40% of the memory bandwidth" in text
