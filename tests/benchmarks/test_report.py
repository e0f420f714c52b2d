from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.harness.results import Measurement, Results, Series
from benchmarks.machine import MachineLimits
from benchmarks.models.shape import ModelShape
from benchmarks.report import render_report
from benchmarks.report.plot import save_plot
from benchmarks.report.targets import Verdict, judge
from benchmarks.runners.base import Completion

SMOL_135M = ModelShape(layers=30, hidden=576, intermediate=1536, heads=9, kv_heads=3, vocabulary=49152)


def batch_results(speeds: dict[str, list[float]], run: str = "first") -> Results:
    """On this machine the limit of `batch` is 268 tokens/s."""
    series = [
        Series("135m", "batch", engine, run, rounds=[Measurement(speed) for speed in rounds])
        for engine, rounds in speeds.items()
    ]
    return Results("a test CPU", MachineLimits(33e9, 190e9, 380e9), shapes={"135m": SMOL_135M}, series=series)


def verdict(results: Results, name: str) -> Verdict:
    return next(verdict for verdict in judge(results, "135m") if verdict.name == name)


def test_latencies_come_from_each_requests_own_tokens() -> None:
    completions = [Completion(3, token_times=[11, 12, 13]), Completion(3, token_times=[15, 16, 20])]
    measurement = Measurement.of(completions, arrivals=[10, 10], seconds=12, peak_memory_bytes=0, peak_kv_bytes=0)
    assert (measurement.tokens_per_second, measurement.first_token_p50, measurement.token_gap_p50) == (
        0.5,
        3,
        1,
    )
    assert measurement.token_gap_p99 == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize(
    ("ours", "peer", "status"),
    [(150, 100, "met"), (149, 100, "missed"), (200, 190, "met at the limit"), (200, 210, "missed")],
)
def test_batch_is_judged_against_the_best_16_bit_peer(ours: float, peer: float, status: str) -> None:
    speeds = {"tideloop": [1, ours, 999], "openvino": [peer], "llamacpp": [50], "llamacpp-q8": [900]}
    assert verdict(batch_results(speeds), "batch ÷ best peer but ik").status == status


@pytest.mark.parametrize(("ours", "peer", "status"), [(200, 100, "met"), (200, 190, "missed")])
def test_ik_is_outside_the_ratio_but_must_be_beaten_at_the_limit(ours: float, peer: float, status: str) -> None:
    results = batch_results({"tideloop": [ours], "openvino": [peer], "ik": [210]})
    assert verdict(results, "batch ÷ best peer but ik").status == status


@pytest.mark.parametrize(("megabytes", "status"), [(1220, "met"), (1225, "missed")])
def test_memory_allows_for_the_weights_and_the_kv_in_use(megabytes: int, status: str) -> None:
    results = batch_results({"tideloop": []})
    results.series[0].rounds = [Measurement(1, peak_memory_bytes=megabytes * 10**6, peak_kv_bytes=10**8)]
    assert verdict(results, "memory, tideloop").status == status


@pytest.mark.parametrize(("speed", "status"), [(90, "met"), (89, "missed")])
def test_the_openai_api_is_judged_against_the_engine_in_process(speed: float, status: str) -> None:
    results = batch_results({"tideloop": [100], "tideloop-openai": [speed]})
    results.series = [replace(series, workload="mixed") for series in results.series]
    assert verdict(results, "mixed through the OpenAI API ÷ in process").status == status


def results_of(workload: str, speeds: dict[str, list[float]]) -> Results:
    results = batch_results(speeds)
    return replace(results, series=[replace(series, workload=workload) for series in results.series])


def test_speculation_is_judged_against_plain_decoding_and_a_peers_best_drafter() -> None:
    speeds = {"tideloop": [100, 100], "tideloop-auto": [120, 160], "ik": [80, 80], "ik-draft": [100], "ik-q4": [200]}
    results = results_of("chat", speeds)
    results.series[1].rounds[0] = Measurement(120, drafted_tokens=40, accepted_tokens=30)
    assert judge(results, "135m")[:2] == [
        Verdict("chat ÷ best peer", "1.5x", "1.40x ik-draft", "missed"),
        Verdict("chat, auto ÷ off", "1.3x", "1.40x; by round 1.20 to 1.60", "met"),
    ]
    report = " ".join(render_report(results).split())
    assert "| chat | tideloop-auto | 140.0 | 120.0 to 160.0 | 2 | 1.40 | - | 75% |" in report


def test_speculation_on_random_ids_is_set_only_against_plain_decoding() -> None:
    results = batch_results({"tideloop": [100], "tideloop-auto": [96], "vllm": [50]})
    assert verdict(results, "batch, auto ÷ off") == Verdict("batch, auto ÷ off", "0.97x", "0.96x", "missed")
    assert "| tideloop-auto | 96.0 | 96.0 to 96.0 | 1 | - | - |" in " ".join(render_report(results).split())


def test_narrow_formats_are_judged_against_peers_of_their_width() -> None:
    single = results_of("single", {"tideloop-int4": [150], "ik-q4": [100], "llamacpp-q4": [90], "ik-q8": [120]})
    assert verdict(single, "single, int4 ÷ best Q4_0").measured == "1.50x ik-q4"
    batch = batch_results({"tideloop-w8a8": [180], "llamacpp-q8": [90], "openvino-int8": [100], "vllm": [170]})
    assert verdict(batch, "batch, w8a8 ÷ best 8-bit peer").status == "met"
    assert verdict(replace(batch, hardware="avx512_vnni"), "batch, w8a8 ÷ best 8-bit peer").status == "missed"


def test_gpt2_has_one_target() -> None:
    results = batch_results({"tideloop": [149], "transformers": [100]})
    results.series = [replace(series, model="gpt2", workload="mixed") for series in results.series]
    assert judge(results, "gpt2") == [Verdict("mixed ÷ transformers", "1.5x", "1.49x", "missed")]


def test_a_later_run_replaces_a_series_and_the_ratio_says_so() -> None:
    first = batch_results({"tideloop": [10, 10], "openvino": [100]})
    combined = first.updated_with(batch_results({"tideloop": [160], "openvino": []}, run="second"))
    assert verdict(combined, "batch ÷ best peer but ik").measured == "1.60x openvino, 60% of the limit (separate runs)"
    with pytest.raises(ValueError, match="different hardware"):
        first.updated_with(replace(first, hardware="another CPU"))


def test_the_report_and_plot_can_be_rebuilt_from_json(tmp_path: Path) -> None:
    results = batch_results({"tideloop": [190, 201, 205], "openvino": [100], "vllm": []})
    results.series[-1].failure = "loading: no answer in 600 s"
    results.save(tmp_path / "run.json")
    loaded = Results.load(tmp_path / "run.json")
    assert loaded == results

    report = " ".join(render_report(loaded).split())
    assert "| batch | tideloop | 201.0 | 190.0 to 205.0 | 3 | 2.01 | 75% |" in report
    assert "| vllm | - | **Dropped** after loading: no answer in 600 s |" in report
    save_plot(loaded, tmp_path / "run.png")
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_a_gpu_is_judged_by_medians_and_by_its_bandwidth() -> None:
    speeds = {("single", "tideloop"): [100, 900, 200], ("mixed", "tideloop"): [90], ("mixed", "transformers"): [20]}
    series = [Series("135m", *key, "first", rounds=list(map(Measurement, rounds))) for key, rounds in speeds.items()]
    series.append(Series("135m", "single", "transformers", "first", failure="single, round 1: no answer in 0 s"))
    limits = MachineLimits(500 * SMOL_135M.weight_bytes(16), 0, 0)
    results = Results("a test GPU", limits, shapes={"135m": SMOL_135M}, series=series, device="cuda")
    report = " ".join(render_report(results).split())
    assert "| single | tideloop | 200.0 | 100.0 to 900.0 |" in report
    assert "| mixed | tideloop | 90.0 | 90.0 to 90.0 |" in report
    assert "| transformers | - | **Dropped** after single" in report
    assert judge(results, "135m") == [
        Verdict("mixed ÷ transformers", "3.0x", "4.50x", "met"),
        Verdict("single, of the memory bandwidth", "60%", "40%", "missed"),
    ]
