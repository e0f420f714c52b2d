"""Llama checkpoints with random weights and no tokenizer: speed depends on the shape, not on the values."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig


def _llama(layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocabulary: int, tied: bool) -> LlamaConfig:
    return LlamaConfig.from_dict(
        {
            "architectures": ["LlamaForCausalLM"],
            "dtype": "bfloat16",
            "num_hidden_layers": layers,
            "hidden_size": hidden,
            "intermediate_size": mlp,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "vocab_size": vocabulary,
            "tie_word_embeddings": tied,
            "max_position_embeddings": 4096,
        }
    )


SHAPES = {
    "1b": _llama(16, 2048, 8192, 32, 8, 128256, tied=True),
    "8b": _llama(32, 4096, 14336, 32, 8, 128256, tied=False),
    "tiny": _llama(2, 64, 128, 2, 1, 512, tied=False),  # for trying the benchmark itself
}


def write_checkpoint(config: LlamaConfig, folder: Path, device: str) -> int:
    """Writes a file per tensor, so memory holds one at a time. Returns the bytes that each decode step reads."""
    with torch.device("meta"):
        parameters = dict(AutoModelForCausalLM.from_config(config).named_parameters())
    for name, parameter in parameters.items():
        weight = torch.ones(parameter.shape, dtype=torch.bfloat16, device=device)
        if weight.ndim > 1:
            weight.normal_(std=0.02)
        save_file({name: weight.cpu()}, folder / f"{name}.safetensors", metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in parameters}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)
    if not config.tie_word_embeddings:
        del parameters["model.embed_tokens.weight"]  # a step reads one row of it
    return 2 * sum(parameter.numel() for parameter in parameters.values())
