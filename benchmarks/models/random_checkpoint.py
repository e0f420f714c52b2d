"""Writes a checkpoint with random bf16 weights: speed depends on the shape, not on the values."""

import json
import shutil
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.models.shape import ModelShape

_BARE_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "max_position_embeddings": 4096}
_LENT_TO_ANY_FAMILY = ("max_position_embeddings", "rms_norm_eps", "rope_theta", "bos_token_id", "eos_token_id")
_FAMILY_SETTINGS: dict[str, dict[str, bool]] = {"gemma3_text": {}, "qwen3_moe": {"norm_topk_prob": True}}


def write_random_checkpoint(shape: ModelShape, folder: Path, device: str, template: Path | None = None) -> None:
    """`template` is a Llama checkpoint that lends its tokenizer and other settings. Without one, prompts are ids."""
    settings = json.loads((template / "config.json").read_text()) if template else _BARE_LLAMA | {"dtype": "bfloat16"}
    if shape.family != "llama":
        settings = {name: settings[name] for name in _LENT_TO_ANY_FAMILY if name in settings}
        settings |= {"model_type": shape.family} | _FAMILY_SETTINGS[shape.family]
    config = json.dumps(settings | shape.as_config() | {"initializer_range": 0.02}, indent=2)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(config)), dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="5GB")  # the host holds one shard of a GPU's weights at a time
    del model
    torch.cuda.empty_cache()
    (folder / "config.json").write_text(config)  # with the template's keys, which peers' older libraries know
    if template:
        # Every id needs some text, or engines that detokenize would be spared that work.
        tokenizer = json.loads((template / "tokenizer.json").read_text())
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary |= {f"Ġword{token_id}": token_id for token_id in range(len(vocabulary), shape.vocabulary)}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        for name in ("tokenizer_config.json", "generation_config.json"):
            shutil.copyfile(template / name, folder / name)
