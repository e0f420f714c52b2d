"""The weights and adapters that the server changes between. A small vocabulary makes a token cheap."""

import json

import torch
from transformers import AutoTokenizer

from tests.checkpoints import SMOLLM, load_reference, save_adapter, save_tiny

VOCABULARY = 2048
WEIGHTS = ("spring", "neap", "slack")  # version v of the server's weights is WEIGHTS[v % 3]
BROKEN_WEIGHTS = "not-a-number"
ADAPTERS = ("narrow", "wide")


@torch.no_grad()
def save_checkpoints(folder):
    first = save_tiny(folder / WEIGHTS[0], vocab_size=VOCABULARY)
    for name in (*WEIGHTS[1:], BROKEN_WEIGHTS):
        model = load_reference(first)
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        if name == BROKEN_WEIGHTS:
            model.lm_head.weight[7, 7] = torch.nan
        model.save_pretrained(folder / name)
    save_adapter(first, folder / ADAPTERS[0], r=4, lora_alpha=32)
    save_adapter(first, folder / ADAPTERS[1], r=8, lora_alpha=32, target_modules="all-linear")
    _save_tokenizer(folder / WEIGHTS[0])


def _save_tokenizer(folder):
    """SmolLM2's first tokens, with its chat template."""
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    file = folder / "tokenizer.json"
    tokenizer = json.loads(file.read_bytes())
    model = tokenizer["model"]
    model["vocab"] = kept = {token: index for token, index in model["vocab"].items() if index < VOCABULARY}
    model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= kept.keys()]
    file.write_text(json.dumps(tokenizer))
