import pytest

from benchmarks import __main__ as command
from benchmarks.harness.engines import engines_on
from benchmarks.machine import MachineLimits

AS_ON_A_GPU = ["--models=tiny", "--sequential", "--rounds=1", "--workloads=single"]


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(command, "measure_limits", lambda device: MachineLimits(33e9, 190e9, 380e9))
    monkeypatch.setenv("TIDELOOP_BENCH_CORES", "1")  # on so small a model, threads only wait for each other

    def run(*flags):
        status = command.main([*AS_ON_A_GPU, f"--output={tmp_path}", *flags])
        return status, " ".join(capsys.readouterr().out.split())

    return run


def test_engines_run_one_at_a_time_on_a_model_with_no_tokenizer(run):
    status, report = run("--engines", "tideloop", "transformers")
    assert status == 0, report
    assert "| single | tideloop |" in report and "| single | transformers |" in report and "Dropped" not in report


def test_an_engine_that_runs_past_the_deadline_is_dropped(run):
    status, report = run("--engines=tideloop", "--seconds=0.001")
    assert status == 1 and "| tideloop | - | **Dropped** after loading: no answer" in report


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--engines=other"], "must be among tideloop,"),
        (["--engines=tideloop-triton:single"], "tideloop-triton runs only mixed"),
        (["--engines=ik"], "ik is not installed; set TIDELOOP_IK_SERVER"),
        (["--workloads=other"], "must be among single,"),
        (["--workloads=single:0"], "single:0: the number of rounds must be a positive integer"),
        (["--workloads=chat", "--models=1b"], "chat runs only on the models 135m and 360m"),
        (["--workloads=edit:5", "--prompts=5"], "edit has only 24 prompts"),
        (["--device=cuda", "--engines=llamacpp"], "on cuda must be among tideloop, transformers"),
    ],
)
def test_what_cannot_run_is_refused(monkeypatch, capsys, flags, message):
    monkeypatch.delenv("TIDELOOP_IK_SERVER", raising=False)
    with pytest.raises(SystemExit, match="2"):
        command.main(flags)
    assert message in capsys.readouterr().err


def test_every_engine_on_a_gpu_has_the_same_weights():
    assert {(each.device, each.weight_format) for each in engines_on("cuda").values()} == {("cuda", "bfloat16")}
