"""A damaged, unfinished or unsupported checkpoint gets one line that names the cause, and never runs code."""

import argparse
import io
import os
import pickle
import random
import re
import shutil
import tarfile

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, TokenizersBackend

from engine import ModelLoadError
from engine.models.megatron import storage
from engine.models.megatron.checkpoint import MegatronCheckpoint
from engine.models.megatron.settings import Settings
from engine.models.megatron.tokenizer import fit_vocabulary
from tests.engine.models.megatron.support import ITERATION, TOKENIZER, change_settings, copy_fixture, pack


def assert_refused(path, message, tokenizer=None):
    with pytest.raises(ModelLoadError, match=message) as caught:
        MegatronCheckpoint(path, tokenizer)
    assert "\n" not in str(caught.value)


@pytest.fixture
def run(tmp_path):
    return copy_fixture("tp2_pp2_tied", tmp_path)


def change_index(run, change):
    path = run / ITERATION / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    change(metadata)
    path.write_bytes(pickle.dumps(metadata))


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("__2_0.distcp", None, r"the shard .*/__2_0.distcp is missing"),
        ("__2_0.distcp", 2000, r"__2_0.distcp is cut short: it has 2,000 bytes"),
        (".metadata", None, r"\.metadata is missing: the save did not finish"),
        (".metadata", 2000, r"\.metadata: .*truncated"),
        (".metadata", pickle.dumps([1]), r"cannot load .*\.metadata"),
        ("metadata.json", None, r"metadata.json is missing, so this checkpoint's save did not finish"),
        ("metadata.json", b'{"sharded_backend": "zarr"}', r"metadata.json names the legacy format 'zarr'"),
        ("metadata.json", b'{"sharded_backend": "torch_dist", "sharded_backend_version": 2}', r"version 2"),
        ("mp_rank_00", b"", r"mp_rank_00 is in Megatron's legacy format"),
        ("run_config.yaml", None, r"has weights but no settings"),
        ("run_config.yaml", b"", r"run_config.yaml: it is not a YAML mapping"),
        ("run_config.yaml", b"a: 1\n b: 2", r"run_config.yaml, line 2"),
        ("run_config.yaml", b"train: {}", r"run_config.yaml has no section named model"),
        ("run_config.yaml", b"model: {num_layers: 2}", r"run_config.yaml lacks the setting hidden_size"),
        ("run_config.yaml", b"{model: {}, peft: {dim: 8}}", r"holds only an adapter"),
        ("tokenizer/tokenizer.json", 100, r"cannot load the tokenizer in .*iter_0000007/tokenizer"),
        ("../latest_checkpointed_iteration.txt", b"9", r"names iter_0000009, which is missing; .* is iter_0000007"),
        ("../latest_checkpointed_iteration.txt", b"", r"iteration.txt must hold an iteration's number"),
        ("../latest_checkpointed_iteration.txt", b"../other", r"iteration.txt must hold an iteration's number"),
        ("../iter_0000007-unfinished", b"", r"is unfinished"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_missing_or_damaged_file_is_named(run, file, content, message):
    path = run / ITERATION / file
    if content is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:content] if isinstance(content, int) else content)
    assert_refused(run, message)


def test_several_iterations_need_a_tracker_or_a_choice(run):
    (run / "latest_checkpointed_iteration.txt").unlink()
    (run / "iter_0000009").mkdir()
    assert_refused(run, "has no latest_checkpointed_iteration.txt .* such as .*iter_0000009")
    assert_refused(run / "iter_0000009", "iter_0000009 has no weights")


def test_a_shard_that_changes_after_opening_is_named(run):
    tensors = MegatronCheckpoint(run).tensors
    for shard in run.rglob("*.distcp"):
        shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(ModelLoadError, match=r"cannot load .*\.distcp"):
        tensors.read("model.norm.weight")


def test_a_changed_bit_in_the_weights_is_noticed(run):
    tensors, name = MegatronCheckpoint(run).tensors, "model.norm.weight"
    data = tensors.read(name).view(torch.uint8).numpy().tobytes()
    for shard in run.rglob("*.distcp"):
        shard.write_bytes(shard.read_bytes().replace(data, bytes([data[0] ^ 1]) + data[1:]))
    with pytest.raises(ModelLoadError, match=r"\.distcp: BadZipFile: Bad CRC-32"):
        tensors.read(name)


def test_settings_past_the_size_limit_are_not_read(run, monkeypatch):
    monkeypatch.setattr(storage, "MAX_SETTINGS_BYTES", 200)
    assert_refused(run, r"run_config.yaml has \d+ bytes, and the limit is 200")


@pytest.mark.parametrize(
    "changes",
    [
        {"multi_latent_attention": True},
        {"attn_logit_softcapping": 50.0},
        {"softmax_type": "learnable"},
        {"softmax_scale": 0.5},
        {"softmax_scale": -0.25},
        {"normalize_attention_scores": False},
        {"mup_output_mult": 0},
        {"moe_expert_capacity_factor": 0.0},
        {"activation_func": {"_target_": "torch.nn.functional.gelu", "_partial_": True, "approximate": "tanh"}},
        {"transformer_layer_spec": "ours.layers"},
        {"transformer_layer_spec": {"q_layernorm": {"_target_": "megatron.core.transformer.torch_norm.L2Norm"}}},
        {"vocab_size": -3},
        {"moe_router_score_function": "sigmoid"},
        {"moe_router_load_balancing_type": ["aux_loss", "sinkhorn"]},
        {"moe_expert_capacity_factor": 1.0},
        {"apply_residual_connection_post_layernorm": True},
        {"rotary_percent": 0.5},
        {"window_size": [4, 4]},
        {"normalization": "LayerNorm"},
        {"gated_linear_unit": False},
        {"position_embedding_type": "mrope"},
        {"position_embedding_type": "learned_absolute"},
        {"yarn_rotary_scaling_factor": 4.0},
        {"seq_len_interpolation_factor": 2, "rope_scaling": True},
        {"activation_func": "tanh"},
        {"a_setting_of_next_year": 3},
        {"hidden_size": "large"},
        {"num_layers": 10**9},
        {"num_layers": 3},
        {"num_query_groups": 3},
        {"no_rope_freq": [1]},
        {"vocab_size": 321},
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(run, changes):
    change_settings(run, **changes)
    assert_refused(run, rf"\b{next(iter(changes))}\b")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"_target_": "megatron.bridge.models.gemma.GemmaModelProvider"}, "the model class .*GemmaModelProvider"),
        ({"transformer_layer_spec": {"submodules": [{"_target_": "ours.Attention"}]}}, "with 'ours.Attention'"),
        ({"qk_layernorm": False}, r"has the tensor .*k_layernorm.weight, for which the model's settings have no place"),
        ({"share_embeddings_and_output_weights": False}, "lacks the tensor output_layer.weight"),
        ({"ffn_hidden_size": 64}, r"linear_fc2.weight in .* has shape \(32, 48\), but the settings imply \(32, 64\)"),
    ],
)
def test_other_code_or_other_tensors_than_the_settings_describe_are_refused(run, changes, message):
    change_settings(run, **changes)
    assert_refused(run, message)


def test_megatron_lms_and_nemo_1s_settings_are_refused_by_name(tmp_path):
    root = copy_fixture("gpt", tmp_path)
    scales = dict.fromkeys(["final_logit_softcapping", "logits_scaling", "clip_qkv", "scale_emb", "scale_depth"], 30)
    for name, value in {"hybrid_override_pattern": "M*", "spec": ["a", "b"], **scales}.items():
        torch.save({"args": argparse.Namespace(**{name: value})}, root / ITERATION / "common.pt")
        assert_refused(root, f"common.pt sets .*{name}")
    change_settings(root := copy_fixture("nemotron", tmp_path), apply_embedding_scaling=True)
    assert_refused(root, "model_config.yaml sets apply_embedding_scaling=True")


def test_nothing_in_a_checkpoint_runs(tmp_path):
    marker = tmp_path / "ran"
    payload, not_allowed = MakesFolder(marker), r"refers to '\w+.mkdir', which is not allowed"
    root = copy_fixture("gpt", tmp_path) / ITERATION
    (root / "tokenizer/own.py").write_text(f"import os; os.mkdir({str(marker)!r})")
    (root / "tokenizer/tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["own.Own", null]}}')
    assert_refused(root, "cannot load the tokenizer")
    shutil.rmtree(root / "tokenizer")

    tensors = MegatronCheckpoint(root).tensors
    for place in pickle.loads((root / ".metadata").read_bytes()).storage_data.values():
        torch.save(payload, saved := io.BytesIO())
        with (root / place.relative_path).open("r+b") as shard:
            shard.seek(place.offset)
            shard.write(saved.getvalue()[: place.length].ljust(place.length, b"\0"))
    with pytest.raises(ModelLoadError, match=f"distcp {not_allowed}"):
        tensors.read("transformer.ln_f.weight")

    torch.save({"args": payload}, root / "common.pt")
    assert_refused(root, f"common.pt {not_allowed}")
    (root / "run_config.yaml").write_text(f"model: !!python/object/apply:os.mkdir ['{marker}']")
    assert_refused(root, "run_config.yaml, line 1")
    (root / ".metadata").write_bytes(pickle.dumps(payload))
    assert_refused(root, f"metadata {not_allowed}")
    # A name in an allowed package is not called either.
    (root / ".metadata").write_bytes(b"ctorch\nsave\n(I1\nV%s\ntR." % bytes(marker))
    assert_refused(root, "cannot load .*metadata")
    assert not marker.exists()


def test_the_index_cannot_point_outside_its_folder_or_leave_gaps(run):
    original = (run / ITERATION / ".metadata").read_bytes()

    def escape(metadata):
        for place in metadata.storage_data.values():
            place.relative_path = f"../{ITERATION}/{place.relative_path}"

    def drop_a_chunk(metadata):
        metadata.state_dict_metadata["embedding.word_embeddings.weight"].chunks.pop()

    def quantize(metadata):
        metadata.state_dict_metadata["embedding.word_embeddings.weight"].properties.dtype = torch.uint8

    for change, message in ((escape, "is not a file in"), (drop_a_chunk, "do not make up"), (quantize, "torch.uint8")):
        (run / ITERATION / ".metadata").write_bytes(original)
        change_index(run, change)
        assert_refused(run, message)


def test_a_shard_of_optimizer_state_may_be_missing(tmp_path):
    def move_optimizer(metadata):
        places = [place for item, place in metadata.storage_data.items() if item.fqn.startswith("optimizer.")]
        assert places
        for place in places:
            place.relative_path = "absent.distcp"

    change_index(root := copy_fixture("tp2_pp2_untied", tmp_path), move_optimizer)
    assert "lm_head.weight" in MegatronCheckpoint(root).tensors.names


def test_an_index_with_changed_bytes_is_refused_or_read(run):
    shutil.rmtree(run / ITERATION / "tokenizer")
    path, generator, refusals = run / ITERATION / ".metadata", random.Random(0), 0
    original = path.read_bytes()
    for _ in range(60):
        damaged = bytearray(original)
        damaged[generator.randrange(len(damaged))] ^= 1 << generator.randrange(3)
        path.write_bytes(damaged)
        try:
            tensors = MegatronCheckpoint(run).tensors
            for name in tensors.names:
                tensors.read(name)
        except ModelLoadError:
            refusals += 1
    assert refusals > 20


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("../tokenizer.json", tarfile.REGTYPE, "leads out of the archive"),
        ("{folder}/tokenizer.json", tarfile.REGTYPE, "leads out of the archive"),
        ("tokenizer.json", tarfile.SYMTYPE, "is a link"),
    ],
)
def test_an_archive_with_a_path_that_leads_out_is_refused(tmp_path, name, kind, message):
    path = pack(root := copy_fixture("nemotron", tmp_path))
    with tarfile.open(path, "a") as archive:
        entry = tarfile.TarInfo(name.format(folder=tmp_path))
        entry.type, entry.linkname = kind, str(TOKENIZER / "tokenizer.json")
        archive.addfile(entry)
    assert_refused(path, message)
    assert set(tmp_path.iterdir()) == {path, root}


def test_a_cut_compressed_or_legacy_archive_is_named(tmp_path):
    path = pack(root := copy_fixture("nemotron", tmp_path))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert_refused(path, "nemotron.nemo is cut short")
    assert_refused(pack(root, mode="w:gz"), "nemotron.nemo is compressed; unpack it")
    shutil.rmtree(root / "model_weights")
    (root / "model_weights.ckpt").touch()
    assert_refused(pack(root), "nemotron.nemo/model_weights.ckpt is in Megatron's legacy format")


def word_tokenizer(size):
    words = Tokenizer(models.WordLevel({f"word{number}": number for number in range(size)}, "word0"))
    return TokenizersBackend(tokenizer_object=words, name_or_path="words")


def test_another_models_tokenizer_is_refused(run):
    assert_refused(run, "the tokenizer words is another model's: most of its ids differ", word_tokenizer(258))
    shutil.rmtree(run / ITERATION / "tokenizer")
    assert_refused(run, "words is another model's: it has 300 tokens, .* vocabulary has 258", word_tokenizer(300))
    word_tokenizer(400).save_pretrained(run / ITERATION / "tokenizer")
    assert_refused(run, re.escape(f"{run / ITERATION}/tokenizer is another model's"))
    assert MegatronCheckpoint(run, AutoTokenizer.from_pretrained(TOKENIZER)).config.vocab_size == 258


def test_a_tokenizer_that_leaves_most_of_the_vocabulary_unused_is_refused():
    settings = Settings(num_layers=1, hidden_size=8, num_attention_heads=1, seq_length=8, activation_func="gelu")
    assert fit_vocabulary(word_tokenizer(300), settings, rows=1024) == 300
    with pytest.raises(ModelLoadError, match="it has 300 tokens, and this model's vocabulary has 32,000"):
        fit_vocabulary(word_tokenizer(300), settings, rows=32000)


def test_a_few_special_tokens_past_the_end_only_get_a_warning(run, caplog):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens([f"<extra_{number}>" for number in range(3)], special_tokens=True)
    assert MegatronCheckpoint(run, tokenizer).config.vocab_size == 258
    assert "3 special tokens past the end of the model's vocabulary, such as '<extra_2>'" in caplog.text
