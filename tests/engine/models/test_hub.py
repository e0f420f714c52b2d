"""Revisions, shards and failures, against a hub on a loopback port."""

import contextlib
import json
import shutil
import socket
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from deploy.export import export
from engine import DynamicInferenceEngine, ModelLoadError, SamplingParams
from engine.config import EngineConfig
from engine.models.checkpoint import Checkpoint
from engine.models.files import find_folder
from tests.checkpoints import assert_matches, load_reference, random_prompts, save_adapter, save_tiny
from tests.hub import local_hub
from triton_models import HuggingFaceLLMDeploy

NAME, NORM = "some/model", "model.norm.weight"
SCORED = SamplingParams(top_k=1, num_tokens_to_generate=3, termination_id=-1, return_log_probs=True)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with local_hub(tmp_path / "cache", monkeypatch) as hub:
        yield hub


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return Path(save_tiny(tmp_path_factory.mktemp("old"), shard_size="200KB"))


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return Path(save_tiny(tmp_path_factory.mktemp("new"), initializer_range=0.1))


def holds(folder, model=NAME, **options):
    ours, theirs = Checkpoint(model, EngineConfig(**options)).tensors, Checkpoint(folder).tensors
    return all(torch.equal(ours.read(name), theirs.read(name)) for name in theirs.names)


def test_a_revision_is_a_branch_or_a_commit_and_is_found_offline(hub, old, new, monkeypatch):
    first = hub.push(NAME, old)
    hub.push(NAME, old, "refs/pr/1")
    hub.push(NAME, new)
    with pytest.raises(ModelLoadError, match="has no revision 'v9'"):
        holds(old, revision="v9")
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert holds(new) and not holds(old) and holds(old, revision=first) and holds(old, revision="refs/pr/1")
    with pytest.raises(ModelLoadError, match="did not give it"):
        holds(old, revision="v9")


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_engine_keeps_its_revision_through_sleep(hub, old, new, replicas):
    hub.push(NAME, old, "v1")
    hub.push(NAME, new)
    with DynamicInferenceEngine.from_pretrained(
        NAME, revision="v1", data_parallel_size=replicas, num_threads=1
    ) as ours:
        ours.sleep(2)
        hub.push(NAME, new, "v1")
        ours.wake_up()
        assert_matches(ours.generate(random_prompts(5, 6), SCORED), load_reference(old))


def test_an_export_takes_the_revision(hub, old, new, tmp_path):
    hub.push(NAME, old, "v1")
    hub.push(NAME, new)
    assert holds(old, export(NAME, tmp_path / "out", revision="v1", progress=False))


def test_a_deployable_gives_the_revision_to_transformers_with_its_other_arguments(hub, old, new, tiny_model):
    hub.push(NAME, new, "v1")
    hub.push(NAME, old)
    deployable = HuggingFaceLLMDeploy(NAME, revision="v1", tokenizer=tiny_model, use_cache=True, num_threads=1)
    with contextlib.closing(deployable):
        assert_matches(deployable.engine.generate(random_prompts(5), SCORED), load_reference(new))


@pytest.mark.parametrize("revision", ["", 3, "../main", "/main", "a b"])
def test_a_revision_is_a_name(revision):
    with pytest.raises(ValueError, match="revision must be"):
        EngineConfig(revision=revision)


def test_only_a_hub_id_has_revisions(old):
    for model in (old, str(old), load_reference(old)):
        with pytest.raises(ValueError, match="revision cannot apply"):
            DynamicInferenceEngine.from_pretrained(model, revision="main")


def test_an_adapter_gets_the_revision_that_it_was_trained_on(hub, old, new, tmp_path):
    hub.push(NAME, old, "v1")
    hub.push(NAME, new)
    save_adapter(old, adapter := tmp_path / "adapter")
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": NAME, "revision": "v1"}))
    hub.push("some/adapter", adapter, "tuned")
    assert holds(old, adapter) and holds(old, adapter=adapter) and holds(old, "some/adapter", revision="tuned")
    assert holds(new, adapter=adapter, revision="main")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"revision": "unsloth"}))
    assert holds(new, adapter)


def test_only_the_files_that_the_index_names_are_downloaded(hub, old, new, tmp_path):
    folder = shutil.copytree(old, tmp_path / "repository")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-0", "part-0"))
    for shard in list(folder.glob("model-0*")):
        shard.rename(folder / shard.name.replace("model", "part"))
    needed = {path.name for path in folder.iterdir()}
    shutil.copy(new / "model.safetensors", folder / "model-00001-of-00001.safetensors")
    shutil.copytree(new, folder / "original")
    hub.push(NAME, folder)
    assert holds(old) and set(hub.fetched) == needed


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
@pytest.mark.parametrize("name", ["lm_head.weight", NORM])
def test_a_stale_copy_of_a_tensor_is_not_read(old, tmp_path, name, backend):
    folder = shutil.copytree(old, tmp_path / "model")
    for shard in folder.glob("*.safetensors"):
        save_file({name: Checkpoint(old).tensors.read(name) * 2} | load_file(old / shard.name), shard)
    with DynamicInferenceEngine.from_pretrained(folder, backend=backend, num_threads=1) as engine:
        assert_matches(engine.generate(random_prompts(5), SCORED), load_reference(old))


def test_a_copy_without_the_original_folder_loads_offline(hub, old, tmp_path, monkeypatch, caplog):
    """As transformers leaves it: the cache has the list of all files, and only those that it needs."""
    from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

    commit = hub.push(NAME, old)
    assert holds(old)
    listed = dict.fromkeys(["config.json", "original/config.json"], TreeCacheEntry(size=1, blob_id="0"))
    write_tree_cache(str(find_folder(NAME).parents[1]), commit, listed)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert holds(old) and not caplog.text


def test_a_failed_update_leaves_the_earlier_copy_in_use(hub, old, new, monkeypatch, caplog):
    hub.push(NAME, old)
    assert holds(old)
    hub.push(NAME, new)
    hub.failures["model.safetensors"] = 400, ""
    assert holds(old) and "Using an earlier download of some/model" in caplog.text
    find_folder(NAME)  # as for a tokenizer
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert holds(old)
    hub.failures.clear()
    assert holds(new)


def test_a_download_that_lacks_a_shard_is_no_copy_to_fall_back_on(hub, old):
    commit = hub.push(NAME, old)
    hub.failures[max(old.glob("*.safetensors")).name] = 400, ""
    with pytest.raises(ModelLoadError, match="did not give it"):
        holds(old, revision=commit)


def test_a_silent_hub_ends_in_an_error_or_the_earlier_download(hub, old, monkeypatch):
    hub.push(NAME, old)
    assert holds(old)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr("engine.models.hub.HUB_TIMEOUT_SECONDS", 0.1)
        assert holds(old)
        with pytest.raises(ModelLoadError, match="the Hugging Face hub did not give it"):
            Checkpoint("nobody/nothing")


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_or_private_model_asks_for_a_token(hub, new, status):
    with pytest.raises(ModelLoadError, match="private and needs HF_TOKEN"):
        Checkpoint(NAME)
    hub.push(NAME, new)
    hub.failures["config.json"] = status, "GatedRepo"
    with pytest.raises(ModelLoadError, match=r"accept its terms.*HF_TOKEN"):
        Checkpoint(NAME)


@pytest.mark.parametrize("name", ["model.nemo", "context/model.yaml", "latest_checkpointed_iteration.txt"])
def test_a_megatron_checkpoint_must_be_downloaded_first(hub, tmp_path, name):
    (path := tmp_path / "repository" / name).parent.mkdir(parents=True)
    path.touch()
    hub.push(NAME, tmp_path / "repository")
    with pytest.raises(ModelLoadError, match="Megatron or NeMo checkpoint; download it"):
        Checkpoint(NAME)
