"""The checkpoints that megatron-core saved (see make_fixtures.py), and ways to change a copy of one."""

import json
import shutil
import tarfile
from pathlib import Path

import torch
import yaml

from tests.checkpoints import reference_greedy, reference_log_probs

FIXTURES = Path(__file__).parent / "fixtures"
TOKENIZER = FIXTURES / "tokenizer"
ITERATION = "iter_0000007"
FAMILIES = {
    "tp2_pp2_untied": "llama",
    "tp2_pp2_tied": "qwen3",
    "ep2_tp2": "mixtral",
    "shared_expert": "qwen2_moe",
    "windows": "smollm3",
    "interleaved": "qwen3",
    "nemotron": "nemotron",
    "gpt": "gpt2",
}


def expected(name):
    """What Megatron itself computed in float32."""
    return json.loads((FIXTURES / name / "expected.json").read_text())


def assert_computes_the_same(reference, name):
    truth = expected(name)
    tokens = truth["prompt"] + truth["generated"]
    assert reference_greedy(reference, truth["prompt"], 12, eos_token_id=None) == truth["generated"]
    log_probs = reference_log_probs(reference, tokens[:-1])[range(len(tokens) - 1), tokens[1:]]
    torch.testing.assert_close(log_probs, torch.tensor(truth["log_probs"]), atol=2e-4, rtol=0)


def copy_fixture(name, folder):
    """With the tokenizer where that framework keeps it."""
    root = Path(shutil.copytree(FIXTURES / name, folder / name))
    if (root / "model_config.yaml").exists():
        for file in TOKENIZER.iterdir():
            shutil.copy(file, root / f"{'0123abcd' * 4}_{file.name}")
    else:
        shutil.copytree(TOKENIZER, root / ("context/nemo_tokenizer" if name == "windows" else f"{ITERATION}/tokenizer"))
    return root


def change_settings(root, **changes):
    (path,) = root.rglob("*.yaml")
    document = yaml.safe_load(path.read_text())
    (document.get("model") or document.get("config") or document).update(changes)
    path.write_text(yaml.safe_dump(document))


def pack(root, inside=".", mode="w"):
    with tarfile.open(path := root.with_suffix(".nemo"), mode) as archive:
        archive.add(root, inside)
    return path
