"""LoRA adapters that requests choose, against PEFT."""

import dataclasses
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import DynamicInferenceEngine, InvalidRequestError, ModelLoadError, SamplingParams, UnknownAdapterError
from engine.models.lora import Lora
from tests.checkpoints import assert_matches, load_reference, random_prompts, save_adapter, save_tiny
from tests.engine.support import OPTIONS, busy, last
from tests.families import CHECKPOINTS, odd
from tests.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SCORED = SamplingParams(top_k=1, num_tokens_to_generate=12, termination_id=-1, return_log_probs=True)
SETTINGS = {
    "all": {"target_modules": "all-linear", "r": 37, "use_rslora": True},
    "some": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "r": 1},
    "patterns": {
        "target_modules": ["q_proj", "k_proj", "down_proj"],
        "rank_pattern": {"k_proj": 7},
        "alpha_pattern": {"layers.0.self_attn.q_proj": 30},
    },
}
NAMES = [None, "all", "some", "patterns", "all", None, "patterns"]
PROMPTS = random_prompts(40, 40, 1, 70, 5, 2, 33)


def using(name, **changes):
    return dataclasses.replace(SCORED, lora_name=name, **changes)


def answers(results):
    return [(result.generated_tokens, result.generated_log_probs, result.prompt_log_probs) for result in results]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), attention_bias=True, **odd(108, 6, 2, 77))


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    """Their folders, and PEFT's models."""
    folders = {name: tmp_path_factory.mktemp(name) for name in SETTINGS}
    models = {name: save_adapter(base, folders[name], **settings) for name, settings in SETTINGS.items()}
    return folders, models | {None: load_reference(base)}


@pytest.fixture
def start(base, adapters):
    def start(**options):
        defaults = {"device": "cpu", "lora_adapters": adapters[0], "max_step_tokens": 64, "num_threads": 1}
        return DynamicInferenceEngine.from_pretrained(base, **defaults | options)

    return start


def assert_each_is_pefts(engine, models):
    for name, result in zip(NAMES, engine.generate(PROMPTS, list(map(using, NAMES))), strict=True):
        assert_matches([result], models[name])


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_three_adapters_and_the_base_in_one_batch_equal_peft_also_after_sleep(start, adapters, backend):
    with start(backend=backend) as engine:
        assert engine.adapters == tuple(SETTINGS)
        assert_each_is_pefts(engine, adapters[1])
        engine.sleep(2)
        engine.unload_adapter("some")
        engine.load_adapter("some", adapters[0]["some"])
        engine.wake_up()
        assert_each_is_pefts(engine, adapters[1])


def test_slow_tensor_parallel_ranks_equal_peft_before_and_after_an_update(start, adapters):
    with start(tensor_parallel_size=2) as engine:
        assert_each_is_pefts(engine, adapters[1])
        engine.update_weights({"lm_head.weight": -adapters[1][None].lm_head.weight})
        (negated,) = engine.generate(PROMPTS[:1], using("all", return_logits=True))
    with torch.no_grad():
        expected = -adapters[1]["all"](torch.tensor(PROMPTS[:1])).logits[0, -1]
    np.testing.assert_allclose(negated.generated_logits[0], expected, atol=3e-4)


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [({}, 1e-4), ({"dtype": "bfloat16"}, 0.08), ({"quantization": "int8"}, 0.1), ({"quantization": "int4"}, 0.8)],
    ids=["float32", "bfloat16", "int8", "int4"],
)
def test_a_request_gets_the_same_bits_as_alone(start, adapters, instruction_set, precision, tolerance):
    with start(**precision, num_threads=3, speculation="self") as engine:
        together = engine.generate(PROMPTS, list(map(using, NAMES)))
        assert engine.stats().accepted_tokens
    with start(**precision, speculation="off", lora_adapters=None) as engine:
        alone = {0: engine.generate(PROMPTS[:1], SCORED)[0]}
        for index in (1, 2, 3):
            engine.load_adapter(NAMES[index], adapters[0][NAMES[index]])
            (alone[index],) = engine.generate([PROMPTS[index]], using(NAMES[index]))
    assert answers(alone.values()) == answers(together[:4])
    with torch.no_grad():
        truth = adapters[1]["all"](torch.tensor([PROMPTS[1]])).logits[0].log_softmax(-1)[range(39), PROMPTS[1][1:]]
    assert np.abs(alone[1].prompt_log_probs - truth.numpy()).mean() < tolerance


@pytest.mark.parametrize(
    ("name", "targets"), [("phi3-odd", "all-linear"), ("gemma3-odd", "all-linear"), ("mixtral", ["q_proj", "o_proj"])]
)
def test_other_families(name, targets, tmp_path):
    model = save_tiny(tmp_path / "base", CHECKPOINTS[name][0], **CHECKPOINTS[name][1])
    reference = save_adapter(model, tmp_path / "adapter", target_modules=targets)
    with DynamicInferenceEngine.from_pretrained(model, lora_adapters={"a": tmp_path / "adapter"}) as engine:
        assert_matches(engine.generate(PROMPTS[:1], using("a")), reference)


def test_the_prefix_cache_never_crosses_adapters(start, adapters):
    def cached(name):
        (result,) = engine.generate(PROMPTS[3:4], using(name, return_log_probs=False))
        return result.cached_tokens

    with start() as engine:
        assert [cached(name) for name in (None, "all", "some", "all", None)] == [0, 0, 0, 64, 64]
        engine.unload_adapter("all")
        engine.load_adapter("all", adapters[0]["patterns"])
        assert [cached("all"), cached("all")] == [0, 64]
        engine.reset_prefix_cache()
        assert cached("all") == 0


def test_unloading_waits_for_its_requests_and_for_no_others(start, adapters, with_and_without_replicas):
    with start(**OPTIONS) as engine, ThreadPoolExecutor() as threads:
        other = engine.stream(PROMPTS[2], using("some", num_tokens_to_generate=2000))
        with busy(engine):
            own = engine.stream(PROMPTS[0], using("all"))
            unloaded = threads.submit(engine.unload_adapter, "all")
        wait_until(lambda: "all" not in engine.adapters)
        (late,) = engine.generate(PROMPTS[:1], using("all"))
        assert isinstance(late.exception, UnknownAdapterError)
        assert late.error == "lora_name 'all' is unknown; the loaded adapters are 'some', 'patterns'"
        unloaded.result()
        assert_matches([list(own)[-1].result], adapters[1]["all"])
        other.close()
        with pytest.raises(UnknownAdapterError, match="'all' is unknown"):
            engine.unload_adapter("all")


def test_replacing_leaves_running_requests_on_the_old_adapter(start, adapters):
    folders, models = adapters
    with start() as engine:
        earlier = engine.add_request(0, PROMPTS[0], using("all"))
        engine.step_modern()
        engine.load_adapter("all", folders["some"], replace=True)
        assert_matches([earlier.result()], models["all"])
        assert_matches(engine.generate(PROMPTS[:1], using("all")), models["some"])
        assert len(engine._core.executor.adapters) == len(engine.adapters) == 3


def test_requests_that_wait_for_waking_hold_up_no_change_and_get_what_their_name_means_then(start, adapters):
    folders, models = adapters
    with start() as engine:
        engine.sleep()
        replaced, unloaded = (engine.stream(PROMPTS[3], using(name, timeout=600)) for name in ("all", "patterns"))
        engine.load_adapter("all", folders["some"], replace=True)
        engine.unload_adapter("patterns")
        engine.wake_up()
        assert_matches([last(replaced)], models["some"])
        assert isinstance(last(unloaded).exception, UnknownAdapterError)
        assert engine.generate(PROMPTS[3:4], using("all", return_log_probs=False))[0].cached_tokens == 64


def test_unloading_runs_requests_that_wait_for_step_calls(start):
    with start() as engine:
        future = engine.add_request(0, PROMPTS[0], using("all"))
        engine.unload_adapter("all")
        assert future.result().generated_length == 12


def test_adapter_memory_is_bounded(start, adapters):
    size = 4 * sum(map(torch.numel, load_file(adapters[0]["all"] / "adapter_model.safetensors").values()))
    with start(lora_adapters={"first": adapters[0]["all"]}, max_adapter_bytes=size + 100) as engine:
        with pytest.raises(ModelLoadError, match="more than the 100 bytes left of max_adapter_bytes"):
            engine.load_adapter("second", adapters[0]["some"])
        engine.unload_adapter("first")
        engine.load_adapter("second", adapters[0]["some"])


def test_an_adapter_for_only_the_first_layer_loads(start, base, tmp_path):
    for index, settings in enumerate([{"layers_to_transform": 0}, {"target_modules": ["0.self_attn.q_proj"]}]):
        reference = save_adapter(base, tmp_path / str(index), **settings)
        with start(lora_adapters={"a": tmp_path / str(index)}) as engine:
            assert_matches(engine.generate(PROMPTS[:1], using("a")), reference)


def test_another_hub_id_as_the_base_is_a_warning(adapters, tmp_path, caplog):
    config = shutil.copytree(adapters[0]["some"], tmp_path / "a") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "org/Small"}))
    for model in ("mirror/small", "/a/folder", None, "org/Small-Instruct"):
        Lora(config.parent, 2**20).warn_if_not_for(model)
    (message,) = caplog.messages
    assert message.endswith("on org/Small-Instruct, although it was trained on org/Small")


def test_a_bad_adapter_is_refused_by_name_and_the_others_go_on(start, base, adapters, tmp_path):
    def edited(name, settings=None, value=None):
        folder = shutil.copytree(adapters[0]["some"], tmp_path / name)
        config = json.loads((folder / "adapter_config.json").read_text())
        (folder / "adapter_config.json").write_text(json.dumps(config | (settings or {})))
        if value is not None:
            tensors = load_file(adapters[0]["some"] / "adapter_model.safetensors")
            tensors[max(tensors)][3] = value
            save_file(tensors, folder / "adapter_model.safetensors")
        return folder

    def trained(name, model, **settings):
        save_adapter(model, tmp_path / name, **settings)
        return tmp_path / name

    wider, deeper = save_tiny(tmp_path / "w"), save_tiny(tmp_path / "d", num_hidden_layers=3, **odd(108, 6, 2, 77))
    shallower = save_tiny(tmp_path / "s", num_hidden_layers=1, **odd(108, 6, 2, 77))
    cases = {
        "another base model: that had 1 layers, and this model has 2": trained("shallower", shallower),
        r"another base model: its self_attn.q_proj in layer 0 has the shape \(64, 64\)": trained("wider", wider),
        "another base model: it adapts layer 2": trained("deeper", deeper),
        "the setting use_dora": trained("dora", base, use_dora=True),
        "the tensor .*lm_head": trained("head", base, target_modules=["lm_head"]),
        "the tensor .*norm": trained("norm", base, modules_to_save=["norm"]),
        "states the rank 2": edited("rank", {"r": 2}),
        "v_proj .* has the value nan": edited("nan", value=torch.nan),
        r"v_proj .* has the value 1.2e\+07": edited("large", value=1e6),
        "is not a PEFT adapter": base,
    }
    with start() as engine:
        for cause, folder in cases.items():
            with pytest.raises(ModelLoadError, match=cause):
                engine.load_adapter("bad", folder)
        with pytest.raises(ModelLoadError, match="'all' is loaded already"):
            engine.load_adapter("all", adapters[0]["some"])
        with pytest.raises(InvalidRequestError, match="name must not be empty"):
            engine.load_adapter("", adapters[0]["some"])
        assert engine.adapters == tuple(SETTINGS)
        assert_each_is_pefts(engine, adapters[1])
    with pytest.raises(ModelLoadError, match="need our own decoder"):
        start(backend="transformers")
