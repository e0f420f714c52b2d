"""`export --format hf` writes what transformers loads, whole or not at all."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoTokenizer

from deploy.export import ExportError, export, huggingface, main
from tests.checkpoints import load_reference, reference_log_probs
from tests.engine.models.megatron.support import FAMILIES, FIXTURES, TOKENIZER, assert_computes_the_same

MODEL = FIXTURES / "tp2_pp2_tied"


def assert_same_log_probs(folder, reference):
    tokens = list(range(3, 20))
    torch.testing.assert_close(
        reference_log_probs(load_reference(folder), tokens), reference_log_probs(reference, tokens), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_transformers_computes_what_megatron_did(name, tmp_path):
    out = export(FIXTURES / name, tmp_path / "new" / "out", tokenizer=TOKENIZER, progress=False)
    model = load_reference(out)
    assert model.generation_config.eos_token_id == [257]
    assert_computes_the_same(model, name)
    chat = [{"role": "user", "content": "It's 12345 o'clock"}]
    ours, theirs = (AutoTokenizer.from_pretrained(folder).apply_chat_template(chat) for folder in (out, TOKENIZER))
    assert ours == theirs
    assert list(out.parent.iterdir()) == [out]
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1 and out.stat().st_mode == out.parent.stat().st_mode


def test_a_large_model_is_written_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface, "SHARD_BYTES", 20_000)
    out = export(MODEL, tmp_path / "out", progress=False)
    shards = set(json.loads((out / "model.safetensors.index.json").read_text())["weight_map"].values())
    assert len(shards) > 2 and shards == {file.name for file in out.glob("*.safetensors")}
    assert_computes_the_same(load_reference(out), MODEL.name)


def test_a_hugging_face_folder_or_a_model_in_memory_is_exported(tiny_ids_model, tmp_path):
    reference = load_reference(tiny_ids_model)
    for name, model in {"folder": tiny_ids_model, "memory": reference}.items():
        assert_same_log_probs(export(model, tmp_path / name, progress=False), reference)


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_is_merged(tiny_ids_model, tmp_path, use_dora):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, use_dora=use_dora)
    adapted = peft.get_peft_model(load_reference(tiny_ids_model), settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    out = export(tiny_ids_model, tmp_path / "out", adapter=tmp_path / "adapter", progress=False)
    assert_same_log_probs(out, adapted)


def test_only_a_model_is_replaced_and_only_when_asked(tmp_path):
    (out := tmp_path / "out").mkdir()
    export(MODEL, out, progress=False)
    (out / "notes").touch()
    shutil.copytree(MODEL, out / "source")
    with pytest.raises(ExportError, match="exists already"):
        export(MODEL, out)
    with pytest.raises(ValueError, match="overwrite must be True or False"):
        export(MODEL, out, overwrite="false")
    for model, target, message in [
        (out / "source", out, "which the export reads"),
        (MODEL, tmp_path, "does not hold a model"),
        (MODEL, out / "notes", "is not a folder"),
        (MODEL, out / "notes" / "below", "cannot write"),
        (MODEL, Path.cwd(), "working folder"),
    ]:
        with pytest.raises(ExportError, match=message):
            export(model, target, overwrite=target != Path.cwd())
    assert (out / "notes").exists()
    export(FIXTURES / "gpt", out, overwrite=True, progress=False)
    assert not (out / "notes").exists() and '"gpt2"' in (out / "config.json").read_text()
    assert list(tmp_path.iterdir()) == [out]


def fill_the_disk(*arguments, **options):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("interruption", "status"),
    [
        (fill_the_disk, 1),
        (lambda *arguments, **options: signal.raise_signal(signal.SIGINT), 130),
        (lambda *arguments, **options: signal.raise_signal(signal.SIGTERM), 143),
    ],
)
def test_a_failed_export_leaves_the_old_one_and_nothing_else(tmp_path, monkeypatch, interruption, status):
    out = export(MODEL, tmp_path / "out", progress=False)
    before = {file: file.read_bytes() for file in out.iterdir()}
    monkeypatch.setattr(huggingface, "save_file", interruption)
    with pytest.raises(SystemExit) as caught:
        main(["--format", "hf", "--overwrite", str(FIXTURES / "gpt"), str(out)])
    assert caught.value.code == status
    assert list(tmp_path.iterdir()) == [out] and {file: file.read_bytes() for file in out.iterdir()} == before


def test_a_folder_that_is_filled_during_the_export_is_kept(tmp_path, monkeypatch):
    out = tmp_path / "out"
    monkeypatch.setattr(huggingface, "_write_weights", lambda *arguments: (out / "theirs").mkdir(parents=True))
    with pytest.raises(ExportError, match="cannot write"):
        export(MODEL, out)
    assert list(tmp_path.rglob("*")) == [out, out / "theirs"]


def test_the_command_shows_progress_and_fails_in_one_line(tmp_path, capfd):
    arguments = ["--format", "hf", "--tokenizer_id_path", str(TOKENIZER), str(MODEL), str(tmp_path / "out")]
    main(arguments)
    printed = capfd.readouterr()
    assert printed.out == f"Wrote {tmp_path / 'out'}\n" and "Exporting: 100%" in printed.err
    assert (tmp_path / "out" / "chat_template.jinja").exists()
    for wrong, message in [
        (arguments, "exists already"),
        (["--format", "onnx", "a", "b"], "invalid choice"),
        (["--format", "hf", str(tmp_path / "absent"), str(tmp_path / "other")], "absent"),
    ]:
        with pytest.raises(SystemExit):
            main(wrong)
        error = capfd.readouterr().err
        assert error.startswith("error: ") and error.count("\n") == 1 and message in error
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]
