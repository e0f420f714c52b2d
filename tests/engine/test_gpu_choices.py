"""What the engine decides from the GPU that it finds. None is needed: torch's answers about it are made up."""

import logging
from types import SimpleNamespace

import psutil
import pytest
import torch

from engine import DynamicInferenceEngine, ModelLoadError
from engine.backends.select import step_limits, with_gpu_defaults
from engine.backends.torch import device
from engine.config import EngineConfig
from engine.replicas.fleet import needs_fleet
from tests.engine.support import PROMPT, greedy


@pytest.fixture
def gpu(monkeypatch):
    card = SimpleNamespace(total_memory=80 * 10**9)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    return card


@pytest.mark.parametrize(
    ("gigabytes", "options", "expected"),
    [
        (80, {}, (8192, 1024)),
        (24, {}, (4096, 256)),
        (8, {}, (4096, 128)),
        (80, {"max_batch_size": 64}, (8192, 64)),
        (8, {"max_batch_size": 5000}, (5000, 5000)),
        (80, {"max_step_tokens": 256}, (256, 256)),
        (80, {"backend": "torch"}, (4096, 64)),
        (80, {"device": "cpu"}, (512, 64)),
    ],
)
def test_step_sizes_follow_the_card_unless_they_are_given(gpu, gigabytes, options, expected):
    gpu.total_memory = gigabytes * 10**9
    assert step_limits(with_gpu_defaults(EngineConfig(**options)), 100)[:2] == expected


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ("folder", {}, False),
        ("folder", {"engine_process": "auto"}, True),
        ("folder", {"engine_process": "auto", "device": "cpu"}, False),
        ("folder", {"engine_process": "auto", "tokenizer": object()}, False),
        (object(), {"engine_process": "auto"}, False),
        ("folder", {"engine_process": "same"}, False),
    ],
)
def test_auto_gives_a_gpu_its_own_process_where_the_model_can_be_loaded_there(gpu, model, options, expected):
    assert needs_fleet(model, EngineConfig(**options)) == expected


def test_replicas_cannot_run_in_the_same_process():
    with pytest.raises(ValueError, match="engine_process"):
        EngineConfig(engine_process="same", data_parallel_size=2)


def test_an_engine_in_its_own_process_gives_the_same_answer(tiny_ids_model, build):
    local, before = build(model=tiny_ids_model), set(psutil.Process().children())
    with DynamicInferenceEngine.from_pretrained(tiny_ids_model, device="cpu", engine_process="own") as engine:
        assert len(set(psutil.Process().children()) - before) == 1
        assert engine.max_batch_size == engine.config.max_batch_size == 64
        actual, expected = (each.generate([PROMPT], greedy(5))[0].generated_tokens for each in (engine, local))
    assert actual == expected


@pytest.mark.parametrize(("build_for", "fix"), [("13.0", "too old.*update the driver"), (None, "make install CUDA=1")])
def test_a_gpu_that_torch_cannot_use_is_reported_with_the_fix(
    tiny_ids_model, tmp_path, monkeypatch, caplog, build_for, fix
):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040)")

    def warnings(**options):
        caplog.clear()
        DynamicInferenceEngine.from_pretrained(tiny_ids_model, **options).close()
        return [record.message for record in caplog.records if record.levelno == logging.WARNING]

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(device, "_GPU_FILES", str(tmp_path / "nvidia[0-9]*"))
    for name, answer in {"is_available": lambda: False, "device_count": lambda: 0, "init": refuse}.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(torch.version, "cuda", build_for)
    assert warnings() == []
    (tmp_path / "nvidia0").touch()
    with pytest.raises(ModelLoadError, match=fix) as refusal:
        DynamicInferenceEngine.from_pretrained(tiny_ids_model, device="cuda")
    (warning,) = warnings()
    assert "WILL RUN ON THE CPU" in warning and warning.endswith(str(refusal.value).partition("used: ")[2])
    assert warnings(device="cpu") == []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert warnings() == []


@pytest.mark.parametrize("backend", ["cpu", "torch", "transformers"])
def test_an_engine_that_was_loaded_in_inference_mode_steps_and_wakes(tiny_ids_model, backend):
    with torch.inference_mode():
        engine = DynamicInferenceEngine.from_pretrained(tiny_ids_model, device="cpu", backend=backend)
    with engine:
        (first,) = engine.generate([PROMPT], greedy(3))
        engine.sleep(2)
        engine.wake_up()
        (second,) = engine.generate([PROMPT], greedy(3))
    assert first.finish_reason == "length" and first.generated_tokens == second.generated_tokens
