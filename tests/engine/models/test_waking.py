"""Waking from level 2 reads what the model's path holds by then."""

import json
import shutil

import pytest
import torch

from engine import DynamicInferenceEngine, ModelLoadError, SamplingParams
from tests.checkpoints import assert_matches, load_reference, random_prompts, save_adapter, save_tiny

SCORED = SamplingParams(top_k=1, num_tokens_to_generate=4, termination_id=-1, return_log_probs=True)
each_backend = pytest.mark.parametrize("backend", ["cpu", "torch", "transformers"])


def start(model, **options):
    return DynamicInferenceEngine.from_pretrained(model, device="cpu", num_threads=1, **options)


def point(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)
    return link


def assert_wakes_as(engine, reference):
    engine.wake_up()
    assert_matches(engine.generate(random_prompts(3, 40), SCORED), reference)


@each_backend
def test_a_link_that_points_elsewhere_wakes_with_the_new_weights(tiny_ids_model, tmp_path, monkeypatch, backend):
    trained = save_tiny(tmp_path / "trained", initializer_range=0.1, use_cache=False, attention_dropout=0.1)
    link = point(tmp_path / "latest", tiny_ids_model)
    monkeypatch.chdir(tmp_path)
    with start("latest", backend=backend) as engine:
        assert_wakes_as(engine, load_reference(tiny_ids_model))
        engine.sleep(2)
        point(link, trained)
        monkeypatch.chdir("trained")
        assert_wakes_as(engine, load_reference(trained))


@each_backend
def test_another_architecture_is_refused_and_the_engine_sleeps_on(tiny_ids_model, tmp_path, backend):
    folder = shutil.copytree(tiny_ids_model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    changes = {  # none of them alters a tensor's shape
        "layers": {"num_hidden_layers": 1},
        "norm_eps": {"rms_norm_eps": 0.1},
        "layers|rope": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        "gelu|hidden_act": {"hidden_act": "gelu"},
        "max_position": {"max_position_embeddings": 16},
    }
    with start(folder, backend=backend) as engine:
        engine.sleep(2)
        for cause, change in changes.items():
            (folder / "config.json").write_text(json.dumps(config | change))
            with pytest.raises(ModelLoadError, match=f"another architecture.*({cause})"):
                engine.wake_up()
            assert engine.is_sleeping()
        (folder / "config.json").write_text(json.dumps(config))
        assert_wakes_as(engine, load_reference(folder))


@each_backend
def test_the_same_model_in_other_shards_wakes(tmp_path, backend):
    folder = save_tiny(tmp_path / "model")
    with start(folder, backend=backend) as engine:
        engine.sleep(2)
        shutil.rmtree(folder)
        assert_wakes_as(engine, load_reference(save_tiny(folder, shard_size="50KB")))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_is_read_again_too(tiny_ids_model, tmp_path):
    save_adapter(tiny_ids_model, tmp_path / "first")
    trained = save_adapter(tiny_ids_model, tmp_path / "second", target_modules=["up_proj"])
    with start(tiny_ids_model, adapter=point(tmp_path / "latest", tmp_path / "first")) as engine:
        engine.sleep(2)
        point(tmp_path / "latest", tmp_path / "second")
        assert_wakes_as(engine, trained)


def test_a_model_in_memory_wakes_with_parameters_that_were_replaced(tiny_ids_model):
    model = load_reference(tiny_ids_model)
    with start(model) as engine:
        engine.sleep(2)
        model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight.detach())
        assert_wakes_as(engine, model)
