"""New weights in a running engine, against the model that they came from."""

import copy
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import DynamicInferenceEngine, EngineSuspendedError, InvalidRequestError, ModelLoadError, SamplingParams
from engine.replicas import fleet, supervisor
from tests.checkpoints import assert_matches, load_reference, random_prompts, save_adapter, save_tiny
from tests.engine.support import OPTIONS
from tests.engine.threaded_replicas import ThreadTransport
from tests.families import CHECKPOINTS
from tests.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SCORED = SamplingParams(top_k=1, num_tokens_to_generate=8, termination_id=-1, return_log_probs=True)
CACHED = SamplingParams(top_k=1, num_tokens_to_generate=8, termination_id=-1, return_logits=True)
PROMPTS = random_prompts(70, 3)


def start(model, **options):
    return DynamicInferenceEngine.from_pretrained(model, **{"device": "cpu", "num_threads": 1} | options)


@torch.no_grad()
def trained(model, seed=0):
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn(parameter.shape, generator=generator)
    return model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def models(base):
    first = load_reference(base)
    return [first, *(trained(first, seed) for seed in range(5))]


@pytest.fixture
def replicas(monkeypatch):
    monkeypatch.setattr(fleet, "_choose_transport", (transport := ThreadTransport()).choose)
    monkeypatch.setattr(supervisor, "FIRST_BACKOFF", 0.01)
    return transport


def assert_serves(engine, model, version):
    results = engine.generate(PROMPTS, SCORED)
    assert_matches(results, model)
    assert {engine.weights_version, *(result.weights_version for result in results)} == {version}


@pytest.mark.parametrize("backend", ["cpu", "torch", "transformers"])
def test_tensors_a_part_of_them_and_a_path_each_give_that_model(base, models, tmp_path, backend):
    with start(base, backend=backend) as engine:
        assert_serves(engine, models[0], 0)
        model = copy.deepcopy(models[1])
        assert engine.update_weights(model.state_dict().items()) == 1
        assert_serves(engine, model, 1)

        part = {name: tensor for name, tensor in models[2].named_parameters() if "layers.1" in name}
        model.load_state_dict(part, strict=False)
        assert engine.update_weights(part) == 2
        engine.sleep(2)
        engine.wake_up()
        assert_serves(engine, model, 2)

        models[3].save_pretrained(tmp_path)
        assert engine.update_weights(tmp_path) == 3
        assert_serves(engine, models[3], 3)
        for level in (1, 2):
            engine.sleep(level)
            engine.update_weights(models[3 + level].named_parameters())
            engine.wake_up()
            assert_serves(engine, models[3 + level], 3 + level)


@pytest.mark.parametrize("name", ["mixtral", "qwen2-moe", "granite-moe", "gpt-oss", "phi3"])
def test_names_in_memory_reach_the_tensors_of_the_files(name, tmp_path):
    family, options = CHECKPOINTS[name]
    with start(save_tiny(tmp_path, family, **options)) as engine:
        engine.update_weights(model := trained(load_reference(tmp_path)))
        assert_serves(engine, model, 1)


@pytest.mark.parametrize("options", [{"quantization": "int4"}, {"speculation": "self", "dtype": "bfloat16"}])
def test_the_prefix_cache_quantized_weights_and_the_draft_copy_follow(base, models, tmp_path, options):
    def run(engine):
        before = engine.stats()
        (result,) = engine.generate(PROMPTS[:1], CACHED)
        accepted = engine.stats().accepted_tokens - before.accepted_tokens
        return result.cached_tokens, result.generated_logits.tobytes(), accepted > 0 or "speculation" not in options

    models[1].save_pretrained(tmp_path)
    with start(tmp_path, **options) as fresh, start(base, **options) as engine:
        run(engine)
        engine.update_weights(models[1])
        assert run(engine) == (*run(fresh)[:2], True)


@pytest.mark.parametrize(("dtype", "bytes_per_number"), [("auto", 2), ("float32", 4)])
def test_float32_tensors_are_rounded_only_where_the_engine_would(
    models, tmp_path, monkeypatch, dtype, bytes_per_number
):
    narrow = save_tiny(tmp_path / "narrow", tie_word_embeddings=True, dtype=torch.bfloat16)
    models[1].save_pretrained(tmp_path / "wide")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with start(narrow, dtype=dtype) as engine:
        logits = []
        for weights in (models[1], tmp_path / "wide"):
            engine.update_weights(weights)
            if not logits:
                (file,) = tmp_path.glob("tideloop-weights-*")
                assert round(file.stat().st_size / models[1].num_parameters()) == bytes_per_number
            logits.append(engine.generate(PROMPTS[:1], CACHED)[0].generated_logits.tobytes())
        assert logits[0] == logits[1]


def test_the_caller_may_change_its_tensors_at_once_and_no_file_is_left(base, models, tmp_path, monkeypatch):
    def in_one_buffer(model):
        buffer = torch.empty(2**16)
        for name, tensor in model.named_parameters():
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor.detach())
        buffer.fill_(torch.nan)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with start(base) as engine:
        for model in models[1:3]:
            engine.update_weights(in_one_buffer(model))
        engine.sleep(2)
        engine.wake_up()
        assert_serves(engine, models[2], 2)
        wait_until(lambda: len(list(tmp_path.glob("tideloop-weights-*"))) == 1)
    assert not list(tmp_path.glob("tideloop-weights-*"))


def test_bad_weights_are_refused_by_name_and_the_old_ones_serve_on(base, models, tmp_path, with_and_without_replicas):
    good, name = models[1].state_dict(), "model.layers.1.mlp.up_proj.weight"
    (poisoned := copy.deepcopy(models[1])).state_dict()[name][3, 3] = torch.inf
    poisoned.save_pretrained(tmp_path / "poisoned")
    save_adapter(base, tmp_path / "adapter")
    models[1].save_pretrained(tmp_path / "short", state_dict={key: good[key] for key in good if key != name})
    models[1].save_pretrained(tmp_path / "turned", state_dict=good | {name: good[name].T.contiguous()})
    cases = [
        (rf"{name} has shape \(64, 104\)", tmp_path / "turned"),
        ("no tensor model.layers.2.up", good | {"model.layers.2.up": good[name]}),
        (rf"{name} has shape \(64, 104\), and this model's has \(104, 64\)", good | {name: good[name].T}),
        (f"{name} has the value nan", good | {name: good[name].sqrt()}),
        (f"{name} is of torch.int64", good | {name: good[name].long()}),
        (f"{name} twice", [(name, good[name])] * 2),
        (f"{name}.*meta", {name: good[name].to("meta")}),
        ("lm_head.weight is tied", good | {"lm_head.weight": -good["lm_head.weight"]}),
        ("no tensor", []),
        ("pairs of a name and a tensor", 7),
        (f"{name} in .* has the value inf", tmp_path / "poisoned"),
        (f"lacks the tensor {name}", tmp_path / "short"),
        ("another architecture.*hidden_size", save_tiny(tmp_path / "wide", hidden_size=32)),
        ("is an adapter", tmp_path / "adapter"),
    ]
    with start(base, **OPTIONS) as engine:
        for is_asleep in (False, True):
            if is_asleep:
                engine.sleep(2)
            for cause, weights in cases:
                with pytest.raises(ModelLoadError, match=cause):
                    engine.update_weights(weights)
            engine.wake_up()
            assert_serves(engine, models[0], 0)


def test_a_part_is_refused_once_the_rest_was_overwritten(base, models, tmp_path):
    with start(folder := shutil.copytree(base, tmp_path / "model")) as engine:
        models[1].save_pretrained(folder)
        with pytest.raises(ModelLoadError, match="has changed since the engine read it"):
            engine.update_weights({"model.norm.weight": torch.ones(64)})
        assert_serves(engine, models[0], 0)
        engine.update_weights(folder)
        assert_serves(engine, models[1], 1)


def test_waking_notices_a_change_in_any_one_tensor_and_refuses_nan(base, tmp_path):
    tensors = load_file(file := shutil.copytree(base, tmp_path / "model") / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    with start(file.parent) as engine:
        for version, tensor in enumerate(tensors.values(), 1):
            engine.sleep(2)
            tensor += 0.01
            save_file(tensors, file)
            engine.wake_up()
            assert engine.weights_version == version
        engine.sleep(2)
        save_file(tensors | {"model.norm.weight": torch.full([64], torch.nan)}, file)
        with pytest.raises(ModelLoadError, match=r"model\.norm\.weight in .* has the value nan"):
            engine.wake_up()


def test_a_draft_model_that_was_saved_again_wakes(base, models, tmp_path):
    with start(base, draft_model=shutil.copytree(base, tmp_path / "draft")) as engine:
        engine.sleep(2)
        models[1].save_pretrained(tmp_path / "draft")
        engine.wake_up()
        assert_serves(engine, models[0], 0)


def test_the_weights_can_wake_before_the_cache(base, models, with_and_without_replicas):
    with start(base, **OPTIONS) as engine:
        engine.sleep(2)
        held = engine.stream(PROMPTS[0], SamplingParams(**vars(SCORED) | {"timeout": 600}))
        engine.wake_up(["weights"])
        assert engine.is_sleeping() and engine._core.executor.sleep_level == 1
        engine.update_weights(models[1])
        for tags in ("weights", ["cache"]):
            with pytest.raises(InvalidRequestError, match="tags must be"):
                engine.wake_up(tags)
        engine.wake_up(["kv_cache"])
        assert_matches([list(held)[-1].result], models[1])
        engine.wake_up(["weights"])
        assert_serves(engine, models[1], 1)


def test_tensors_are_refused_if_a_path_with_other_names_overtakes_them(base, models, tmp_path):
    def overtaken():
        engine.update_weights(renamed)
        yield "model.norm.weight", torch.ones(64)

    file = (renamed := shutil.copytree(base, tmp_path / "renamed")) / "model.safetensors"
    save_file({f"language_model.{name}": each for name, each in load_file(f"{base}/{file.name}").items()}, file)
    with start(base) as engine:
        with pytest.raises(ModelLoadError, match=r"renamed has no tensor model\.norm\.weight"):
            engine.update_weights(overtaken())
        assert_serves(engine, models[0], 1)


def test_requests_that_wait_for_step_calls_end_on_the_old_weights(base, models):
    with start(base) as engine:
        future = engine.add_request(0, PROMPTS[0], SCORED)
        engine.step_modern()
        engine.suspend()
        with pytest.raises(EngineSuspendedError, match="suspended with requests"):
            engine.update_weights(models[1])
        engine.resume()
        engine.update_weights(models[1])
        assert_matches([future.result()], models[0])
        engine.suspend()
        engine.update_weights(models[2])
        engine.resume()
        assert_serves(engine, models[2], 2)


def test_updates_under_load_with_killed_replicas_mix_no_weights(base, models, replicas):
    done, answered = threading.Event(), []

    def ask():
        while not done.is_set():
            answered.extend(engine.generate(PROMPTS, SCORED))

    with start(base, data_parallel_size=2) as engine, ThreadPoolExecutor() as threads:
        askers = [threads.submit(ask) for _ in range(3)]
        try:
            for version, model in enumerate(models[1:], 1):
                replicas.links[version % 2].kill()  # it starts again while the update is under way
                engine.update_weights(model)
                wait_until(lambda n=version: (engine.stats().replica_deaths, engine.stats().replicas) == (n, 2))
                count = len(answered)
                wait_until(lambda count=count: len(answered) > count + 20)
        finally:
            done.set()
        for asker in askers:
            asker.result()
    distinct = {(each.weights_version, *each.generated_log_probs): each for each in answered}
    assert {key[0] for key in distinct} >= {1, 2, 3, 4, 5}
    for result in distinct.values():
        assert_matches([result], models[result.weights_version])


def test_a_replica_comes_back_with_the_weights_and_adapters_of_the_others(base, models, tmp_path, replicas, caplog):
    def restart():
        deaths = engine.stats().replica_deaths
        replicas.links[0].kill()
        wait_until(lambda: (engine.stats().replica_deaths, engine.stats().replicas) == (deaths + 1, 1))

    for index in (1, 2):
        models[index].save_pretrained(tmp_path / str(index))
    adapted = save_adapter(tmp_path / "2", tmp_path / "adapter")
    (link := tmp_path / "latest").symlink_to(base)
    with start(link, engine_process="own") as engine:
        link.unlink()
        link.symlink_to(tmp_path / "1")
        restart()
        assert_serves(engine, models[0], 0)

        engine.load_adapter("a", tmp_path / "adapter")
        shutil.rmtree(tmp_path / "adapter")
        engine.update_weights(models[2])
        engine.sleep(2)
        restart()
        engine.wake_up()
        assert_matches(engine.generate(PROMPTS, SamplingParams(**vars(SCORED) | {"lora_name": "a"})), adapted)


def test_a_replica_stays_down_while_its_files_hold_other_weights(base, models, tmp_path, replicas, caplog):
    with start(folder := shutil.copytree(base, tmp_path / "model"), data_parallel_size=2) as engine:
        models[1].save_pretrained(folder)
        replicas.links[0].kill()
        wait_until(lambda: "has changed since the engine read it" in caplog.text)
        assert engine.stats().replicas == 1
        assert_serves(engine, models[0], 0)
        engine.update_weights(folder)
        wait_until(lambda: engine.stats().replicas == 2)
        assert_serves(engine, models[1], 1)
