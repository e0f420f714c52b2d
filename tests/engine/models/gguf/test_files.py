"""Finding a GGUF model, and refusing one that would be misread."""

import struct
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import DynamicInferenceEngine, ModelLoadError, SamplingParams
from engine.config import EngineConfig
from engine.models.checkpoint import Checkpoint
from tests.engine.models.gguf.support import Type, as_gguf, save_source, write
from tests.hub import local_hub

HEAD = "lm_head.weight"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return as_gguf(save_source(tmp_path_factory.mktemp("source"), "llama"))


@pytest.fixture(scope="module")
def repository(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("repository")
    write(folder / "tiny-F16.gguf", *model, Type.F16)
    write(folder / "tiny-BF16.gguf", *model, Type.BF16)
    write(folder / "F32" / "tiny.gguf", *model, split_max_tensors=15)
    (folder / "mmproj-F16.gguf").touch()
    return folder


def stored_as(source, **options):
    return Checkpoint(source, EngineConfig(**options)).tensors.read(HEAD).dtype


def test_a_model_is_named_by_its_file_its_folder_or_any_part(repository, model, tmp_path):
    parts = sorted(repository.glob("F32/*"))
    (tmp_path / "latest.gguf").symlink_to(parts[0])
    blob = write(tmp_path / "sha256-0123", *model)
    assert len(parts) == 3
    for source in (*parts, repository / "F32", f"{repository}:f32", tmp_path / "latest.gguf", blob):
        tensors = Checkpoint(source).tensors
        assert len(tensors.names) == len(model[1]) and torch.equal(tensors.read(HEAD), model[1]["output.weight"])
    with pytest.raises(ValueError, match="revision cannot apply"):
        stored_as(f"{repository}:F16", revision="main")


def test_one_of_several_is_chosen_by_its_type_or_name(repository, tmp_path, monkeypatch):
    with local_hub(tmp_path, monkeypatch) as hub:
        hub.push("some/model", repository)
        assert stored_as("some/model:F16") == torch.float16 and set(hub.fetched) == {"tiny-F16.gguf"}
        for source, is_offline in (("some/model", False), ("some/model", True), (repository, True)):
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
            choices = ("f16", "tiny-BF16.gguf", "F32")
            assert [stored_as(f"{source}:{each}") for each in choices] == [torch.float16, torch.bfloat16, torch.float32]
            with pytest.raises(
                ModelLoadError, match=r"several .* from F32/tiny-00001\S+, tiny-BF16.gguf, tiny-F16.gguf$"
            ):
                Checkpoint(source)
        with pytest.raises(ModelLoadError, match=r"no GGUF model 'Q4_0'; it has F32/tiny"):
            Checkpoint(f"{repository}:Q4_0")
        with pytest.raises(ModelLoadError, match="did not give it"):
            Checkpoint("some/model:Q4_0")


def test_waking_reads_the_file_again(model, tmp_path):
    metadata, tensors = model
    path, params = write(tmp_path / "model.gguf", *model), SamplingParams(top_k=1, num_tokens_to_generate=1)
    with DynamicInferenceEngine.from_pretrained(path, num_threads=1) as engine:
        (first,) = engine.generate([[5, 6]], params)[0].generated_tokens
        engine.sleep(2)
        write(path, metadata, tensors | {"output.weight": tensors["output.weight"].flip(0)})
        engine.wake_up()
        assert engine.generate([[5, 6]], params)[0].generated_tokens == [514 - first]


def test_a_common_model_is_opened_without_transformers(repository):
    code = "import sys; from engine.models.checkpoint import Checkpoint as C; assert 'gguf' not in sys.modules; "
    code += "C(sys.argv[1]).load_tokenizer(); assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, repository / "tiny-F16.gguf"], check=True)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'; GGUF is read for gemma2"),
        ({"general.type": "adapter"}, {}, "is a GGUF adapter"),
        ({"llama.attention.max_alibi_bias": 8.0}, {}, "sets llama.attention.max_alibi_bias to 8.0"),
        ({"llama.attention.causal": False}, {}, "sets llama.attention.causal to False"),
        ({"llama.pooling_type": 1}, {}, "sets llama.pooling_type"),
        ({"llama.rope.dimension_count": 8}, {}, "sets llama.rope.dimension_count"),
        ({"llama.rope.scaling.type": "abacus"}, {}, "sets llama.rope.scaling.type to 'abacus'"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, r"sets llama.attention.head_count_kv to \[2, 1\]"),
        ({"llama.context_length": "long"}, {}, "sets llama.context_length to 'long'"),
        ({"llama.embedding_length": None}, {}, "lacks the setting llama.embedding_length"),
        ({"llama.block_count": 1}, {}, "has the tensor blk.1"),
        ({"llama.block_count": 3}, {}, "lacks the tensor model.layers.2"),
        ({"llama.block_count": 2**30}, {}, "but has only"),
        ({"llama.feed_forward_length": 64}, {}, "gate_proj.* has shape"),
        ({"split.count": 2}, {}, "is one of 2 parts"),
        ({}, {"blk.0.attn_q_norm.weight": torch.ones(16)}, "has the tensor blk.0.attn_q_norm.weight"),
        ({}, {"output_norm.bias": torch.ones(64)}, "has the tensor output_norm.bias"),
        ({}, {"rope_freqs.weight": torch.ones(3)}, "RoPE factors"),
    ],
)
def test_what_would_be_misread_is_refused_by_name(model, tmp_path, metadata, tensors, message):
    path = write(tmp_path / "model.gguf", model[0] | metadata, model[1] | tensors, Type.Q8_0)
    with pytest.raises(ModelLoadError, match=message):
        DynamicInferenceEngine.from_pretrained(path, num_threads=1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs", "Git LFS pointer"),
        (lambda data: data[:200], "truncated or damaged"),
        (lambda data: data[:-100], "truncated: it ends before the tensor"),
        (lambda data: data[:4] + struct.pack("<I", 1) + data[8:], "of version 1"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "big-endian"),
    ],
)
def test_a_damaged_file_is_named(repository, tmp_path, damage, message):
    (path := tmp_path / "model.gguf").write_bytes(damage((repository / "tiny-F16.gguf").read_bytes()))
    with pytest.raises(ModelLoadError, match=rf"model\.gguf .*{message}"):
        Checkpoint(path)


def test_a_file_that_is_replaced_while_it_loads_is_not_misread(model, tmp_path):
    tensors = Checkpoint(write(tmp_path / "model.gguf", *model, Type.F16)).tensors
    write(tmp_path / "model.gguf", *model)
    with pytest.raises(ModelLoadError, match="changed while it was being loaded"):
        tensors.read(HEAD)


def test_a_missing_part_is_named(model, tmp_path):
    write(tmp_path / "model.gguf", *model, split_max_tensors=20)
    (tmp_path / "model-00002-of-00002.gguf").unlink()
    with pytest.raises(ModelLoadError, match="model-00002-of-00002"):
        Checkpoint(tmp_path)


@settings(max_examples=100)
@given(st.integers(4, 1200), st.binary(min_size=1, max_size=8))
def test_any_header_is_read_or_refused(repository, tmp_path_factory, position, junk):
    data = (repository / "tiny-F16.gguf").read_bytes()
    path = tmp_path_factory.getbasetemp() / "damaged.gguf"
    path.write_bytes(data[:position] + junk + data[position + len(junk) :])
    try:
        assert Checkpoint(path).vocab_size > 0
    except ModelLoadError as error:
        assert "damaged.gguf" in str(error) or "has shape" in str(error)
