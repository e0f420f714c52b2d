"""Checkpoints that megatron-core saved give what it computed, in each layout that they come in."""

import argparse
import json
import pickle
import shutil

import pytest
import torch
import torch.utils.serialization
import yaml
from transformers import AutoTokenizer, Qwen2Tokenizer

from engine import DynamicInferenceEngine, SamplingParams
from engine.models.megatron import is_megatron
from engine.models.megatron.checkpoint import MegatronCheckpoint
from engine.models.megatron.families import build_config, choose_family
from engine.models.megatron.settings import Settings
from engine.models.megatron.storage import Folder
from engine.models.megatron.torch_dist import Chunk, StoredTensor
from engine.models.megatron.unpickling import STORAGES, read_saved_tensor
from tests.engine.models.megatron.support import (
    FAMILIES,
    FIXTURES,
    ITERATION,
    TOKENIZER,
    change_settings,
    copy_fixture,
    expected,
    pack,
)


def assert_generates_the_same(path, name, **options):
    truth = expected(name)
    params = SamplingParams(num_tokens_to_generate=12, top_k=1, return_log_probs=True, termination_id=-1)
    with DynamicInferenceEngine.from_pretrained(path, dtype="float32", device="cpu", **options) as engine:
        assert engine.stats().backend == ("transformers" if name in ("nemotron", "gpt") else "cpu")
        (result,) = engine.generate([truth["prompt"]], params)
    assert result.generated_tokens == truth["generated"]
    assert result.prompt_log_probs + result.generated_log_probs == pytest.approx(truth["log_probs"], abs=2e-4)


def assert_same_model(checkpoint, other):
    assert checkpoint.config.to_dict() == other.config.to_dict()
    assert checkpoint.tensors.names == other.tensors.names
    for name in other.tensors.names:
        assert torch.equal(checkpoint.tensors.read(name), other.tensors.read(name)), name


@pytest.mark.parametrize("name", FAMILIES)
def test_the_engine_gives_megatrons_tokens_and_log_probs(name, tmp_path):
    root = copy_fixture(name, tmp_path)
    config = MegatronCheckpoint(root).config
    assert (config.model_type, config.vocab_size, config.eos_token_id) == (FAMILIES[name], 258, 257)
    assert_generates_the_same(root, name)


def test_a_tokenizer_from_elsewhere_tells_where_the_padding_starts(caplog):
    assert_generates_the_same(FIXTURES / "tp2_pp2_untied", "tp2_pp2_untied", tokenizer=TOKENIZER)
    assert "tokenizer" not in caplog.text
    assert MegatronCheckpoint(FIXTURES / "tp2_pp2_untied").config.vocab_size == 320
    assert "has no tokenizer" in caplog.text and "trained with 'bytes'" in caplog.text


def test_an_archive_is_served_without_being_unpacked(tmp_path):
    archive = pack(root := copy_fixture("nemotron", tmp_path))
    shutil.rmtree(root)
    assert_generates_the_same(archive, "nemotron")
    assert list(tmp_path.iterdir()) == [archive]


def test_every_way_to_name_a_run_gives_the_same_model(tmp_path):
    root = copy_fixture("tp2_pp2_tied", tmp_path)
    model = MegatronCheckpoint(copy_fixture("tp2_pp2_tied", tmp_path / "original"))
    tracker = root / "latest_checkpointed_iteration.txt"
    assert_same_model(MegatronCheckpoint(root / ITERATION), model)
    (root / "iter_0000008").mkdir()  # is being saved
    for content in (b"7\r\n", b" 0000007 ", "7\n".encode("utf-16"), "7".encode("utf-8-sig")):
        tracker.write_bytes(content)
        assert MegatronCheckpoint(root).tensors.names == model.tensors.names
    (root / "iter_0000008").rmdir()
    tracker.unlink()
    assert_same_model(MegatronCheckpoint(root), model)
    tracker.write_text("release")
    (root / ITERATION).rename(root / "release")
    assert_same_model(MegatronCheckpoint(root), model)


def test_every_form_of_a_nemo_2_checkpoint_gives_the_same_model(tmp_path):
    model = MegatronCheckpoint(root := copy_fixture("windows", tmp_path))
    assert model.load_tokenizer().chat_template
    assert_same_model(MegatronCheckpoint(root / "weights"), model)
    assert_same_model(MegatronCheckpoint(pack(root)), model)
    assert_same_model(MegatronCheckpoint(pack(root, inside="model")), model)
    assert_same_model(MegatronCheckpoint(tmp_path), model)  # holds one archive

    objects = {}

    def add(kind, items, metadata=None):
        objects[key := f"object_{len(objects)}"] = {"type": {"name": kind}, "items": items, "metadata": metadata}
        return {"type": "ref", "key": key}

    def encode(value):
        if isinstance(value, list):
            return add("list", [[f"Index(index={number})", encode(item)] for number, item in enumerate(value)])
        if not isinstance(value, dict):
            return {"type": "leaf", "value": value}
        module, _, name = value.pop("_target_", "nemo.Other").rpartition(".")
        target = {"type": "pyref", "module": module, "name": name}
        if "_call_" in value:
            return target
        metadata = add("BuildableTraverserMetadata", [["Attr(name='fn_or_cls')", target]])
        return add("Config", [[f"Attr(name='{name}')", encode(item)] for name, item in value.items()], metadata)

    graph = {"root": encode({"model": yaml.safe_load((root / "context/model.yaml").read_text())}), "objects": objects}
    (root / "context/io.json").write_text(json.dumps(graph))
    (root / "context/model.yaml").unlink()
    (root / "context/generation_config.json").write_text('{"eos_token_id": [256, 257]}')
    assert_same_model(MegatronCheckpoint(root), model)
    assert MegatronCheckpoint(root).generation_config == {"eos_token_id": [256, 257]}


def test_bridges_nested_settings_give_the_same_model(tmp_path):
    model = MegatronCheckpoint(root := copy_fixture("tp2_pp2_tied", tmp_path))
    path = root / ITERATION / "run_config.yaml"
    layers = yaml.safe_load(path.read_text())["model"] | {"_target_": "a.TransformerConfig", "activation_func": "silu"}
    outer = {"_target_": "a.BridgeGPTModelConfig", "_builder_": "a.GPTModelBuilder", "seq_length": 256}
    path.write_text(yaml.safe_dump({"model": outer | {"transformer": layers}}))
    assert_same_model(MegatronCheckpoint(root), model)


@pytest.mark.parametrize("adds_a_space", [True, False])
def test_a_sentencepiece_model_splits_text_as_sentencepiece_does(adds_a_space, tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    root = shutil.copytree(FIXTURES / "nemotron", tmp_path / "model")
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        input=__file__,
        model_prefix=root / "0123_own",
        model_type="bpe",
        vocab_size=200,
        add_dummy_prefix=adds_a_space,
        **options,
    )
    original = sentencepiece.SentencePieceProcessor(str(root / "0123_own.model"))
    tokenizer = MegatronCheckpoint(pack(root)).load_tokenizer()
    tokenizer.save_pretrained(tmp_path / "saved")
    for loaded in (tokenizer, AutoTokenizer.from_pretrained(tmp_path / "saved")):
        assert loaded.eos_token_id == original.eos_id()
        for text in ("the same  model", " assert root"):
            assert loaded.encode(text) == original.encode(text)


def test_gpt_2s_tokenizer_files_and_named_chat_templates_are_read(tmp_path):
    folder = (root := copy_fixture("gpt", tmp_path)) / ITERATION / "tokenizer"
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    assert MegatronCheckpoint(root).load_tokenizer().chat_template["tool_use"] == "tools"
    for file in folder.glob("*.*"):
        file.unlink()
    (folder / "gpt2-vocab.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}))
    (folder / "gpt2-merges.txt").write_text("#version: 0.2\na b\n")
    model = MegatronCheckpoint(root)
    assert (model.load_tokenizer().encode("aab"), model.config.eos_token_id) == ([0, 2], 3)


def test_only_a_hugging_face_checkpoint_comes_before_megatrons(tmp_path):
    root = copy_fixture("gpt", tmp_path)
    (root / "config.json").write_text("{}")
    assert is_megatron(root) and is_megatron(root / ITERATION)
    (root / "model.safetensors").touch()
    assert not is_megatron(root) and not is_megatron(tmp_path / "absent.nemo") and not is_megatron(TOKENIZER)


def test_opening_reads_no_weights_and_a_tensor_reads_only_its_own_chunks(monkeypatch):
    loaded, load = [], Chunk.load
    monkeypatch.setattr(Chunk, "load", lambda chunk, dtype: loaded.append(chunk.shape) or load(chunk, dtype))
    tensors = pickle.loads(pickle.dumps(MegatronCheckpoint(FIXTURES / "tp2_pp2_untied").tensors))
    assert not loaded
    assert tensors.read("model.layers.1.mlp.up_proj.weight").shape == (48, 32)
    assert loaded == [(1, 24, 32)] * 2


@pytest.mark.parametrize("dtype", STORAGES)
@pytest.mark.parametrize("with_checksums", [True, False])
def test_a_saved_tensor_is_read_as_torch_reads_it(dtype, with_checksums, tmp_path):
    tensor = torch.randn(300, 200).to(dtype)[7:].t()
    with torch.utils.serialization.config.patch({"save.compute_crc32": with_checksums}):
        torch.save(tensor, tmp_path / "saved")
    assert torch.equal(read_saved_tensor(Folder(tmp_path).file("saved"), dtype), tensor)


def test_chunks_that_span_several_experts_are_cut_apart(monkeypatch):
    whole = torch.arange(4 * 6 * 2.0).reshape(4, 6, 2)
    blocks = {(expert, row): whole[expert : expert + 2, row : row + 3] for expert in (0, 2) for row in (0, 3)}
    monkeypatch.setattr(Chunk, "load", lambda chunk, dtype: blocks[chunk.span][chunk.index])
    stored = StoredTensor((4, 6, 2), torch.float32, tuple(Chunk(at, (2, 3, 2), (*at, 0)) for at in blocks))
    for expert, part in enumerate(stored.unbind()):
        for start, stop in ((0, 6), (1, 5), (3, 6), (4, 5)):
            assert torch.equal(part.rows(start, stop).read(), whole[expert, start:stop])


@pytest.mark.parametrize(("name", "norm"), [("tp2_pp2_tied", "self_attn.q_norm"), ("nemotron", "input_layernorm")])
def test_a_zero_centred_norm_has_a_scale_that_is_larger_by_one(name, norm, tmp_path):
    root, tensor = copy_fixture(name, tmp_path), f"model.layers.1.{norm}.weight"
    plain = MegatronCheckpoint(root).tensors.read(tensor)
    change_settings(root, layernorm_zero_centered_gamma=True)
    assert torch.equal(MegatronCheckpoint(root).tensors.read(tensor).float(), plain.float() + 1)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("windows", {"_target_": "a.Llama32Config1B", "scale_factor": 32, "old_context_len": 128}),
        ("windows", {"rope_scaling_factor": 32, "old_context_len": 128}),
        ("nemotron", {"scale_positional_embedding": True, "scale_factor": 32, "old_context_len": 128}),
    ],
)
def test_nemos_own_names_for_llama_3_scaling_are_honoured(name, changes, tmp_path):
    change_settings(root := copy_fixture(name, tmp_path), seq_len_interpolation_factor=None, **changes)
    rope = MegatronCheckpoint(root).config.rope_parameters
    assert (rope["rope_type"], rope["factor"], rope["original_max_position_embeddings"]) == ("llama3", 32, 128)


def test_settings_of_training_alone_change_nothing(tmp_path):
    model = MegatronCheckpoint(root := copy_fixture("tp2_pp2_tied", tmp_path))
    training = {"hidden_dropout": 0.1, "fp8": "hybrid", "sequence_parallel": True, "recompute_granularity": "full"}
    neutral = {"softmax_scale": 0.25, "softmax_type": "vanilla", "window_size": [-1, 0], "new_and_off": False}
    change_settings(root, layernorm_epsilon="1e-5", **training, **neutral)  # YAML reads that number as text
    assert_same_model(MegatronCheckpoint(root), model)

    model = MegatronCheckpoint(root := copy_fixture("gpt", tmp_path))
    sizes = {"num_layers": 2, "hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 4, "seq_length": 64}
    arguments = argparse.Namespace(**sizes, save=tmp_path, a_forks_schedule={1, 2}, loss_scale_window=1000)
    arguments.muon_split_qkv = True
    torch.save({"args": arguments, "step": torch.ones(2)}, root / ITERATION / "common.pt")
    assert_same_model(MegatronCheckpoint(root), model)


@pytest.mark.parametrize(
    ("changes", "family", "stated"),
    [
        ({"window_size": (7, 0)}, "mistral", {"sliding_window": 8}),
        ({"add_qkv_bias": True}, "qwen2", {"sliding_window": None}),
        ({"add_bias_linear": True}, "llama", {"attention_bias": True, "mlp_bias": True}),
        ({"activation_func": "gelu", "bias_activation_fusion": True}, "llama", {"hidden_act": "gelu_pytorch_tanh"}),
        ({"activation_func": "gelu", "use_te_activation_func": True}, "llama", {"hidden_act": "gelu_pytorch_tanh"}),
        ({"num_moe_experts": 4, "moe_router_pre_softmax": True}, "qwen2_moe", {"norm_topk_prob": False}),
        (
            {"num_moe_experts": 4, "qk_layernorm": True, "moe_layer_freq": 2},
            "qwen3_moe",
            {"mlp_only_layers": [1], "norm_topk_prob": True, "num_experts": 4},
        ),
    ],
)
def test_the_family_follows_from_the_settings(changes, family, stated):
    base = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "seq_length": 64, "add_bias_linear": False}
    base |= {"normalization": "RMSNorm", "activation_func": "silu", "gated_linear_unit": True}
    settings = Settings(position_embedding_type="rope", **base | changes)
    assert choose_family(None, settings, Qwen2Tokenizer()) == family
    config = build_config(family, settings)
    assert {name: getattr(config, name) for name in stated} == stated
    if family == "qwen2":  # which would force Qwen's tokenizer on an export
        assert choose_family(None, settings, AutoTokenizer.from_pretrained(TOKENIZER)) == "llama"


@pytest.mark.parametrize("inside", [f"tp2_pp2_tied/{ITERATION}", f"gpt/{ITERATION}", "windows"])
def test_a_checkpoint_may_itself_be_named_weights(inside, tmp_path):
    copy = shutil.copytree(FIXTURES / inside, tmp_path / "weights")
    assert_same_model(MegatronCheckpoint(copy), MegatronCheckpoint(FIXTURES / inside))


def test_freed_memory_is_returned_after_opening_and_between_experts(monkeypatch):
    trims = []
    for module in ("models.megatron.checkpoint", "backends.transformers.loading"):
        monkeypatch.setattr(f"engine.{module}.trim_heap", lambda module=module: trims.append(module))
    DynamicInferenceEngine.from_pretrained(FIXTURES / "ep2_tp2", backend="transformers", device="cpu").close()
    assert trims[0] == "models.megatron.checkpoint" and trims.count("backends.transformers.loading") > 8
