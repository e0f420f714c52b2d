"""Writes a Llama checkpoint with random bf16 weights: speed depends on the shape, not on the values."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.models import ModelShape


def write_random_checkpoint(shape: ModelShape, template: Path, folder: Path) -> None:
    """`template` is a Llama checkpoint that lends its tokenizer and the settings outside `shape`."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(_random_weights(shape), folder / "model.safetensors", metadata={"format": "pt"})

    config = json.loads((template / "config.json").read_text()) | {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocabulary,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    # Every id needs some text, or engines that detokenize would be spared that work.
    tokenizer = json.loads((template / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġword{token_id}": token_id for token_id in range(len(vocabulary), shape.vocabulary)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    for name in ("tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(template / name, folder / name)


def _random_weights(shape: ModelShape) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)

    def matrix(rows: int, columns: int) -> torch.Tensor:
        return torch.randn(rows, columns, generator=generator).mul_(0.02).bfloat16()

    def norm() -> torch.Tensor:
        return torch.ones(shape.hidden, dtype=torch.bfloat16)

    weights = {
        "model.embed_tokens.weight": matrix(shape.vocabulary, shape.hidden),
        "model.norm.weight": norm(),
    }
    for index in range(shape.layers):
        layer = {
            "input_layernorm": norm(),
            "self_attn.q_proj": matrix(shape.hidden, shape.hidden),
            "self_attn.k_proj": matrix(shape.kv_width, shape.hidden),
            "self_attn.v_proj": matrix(shape.kv_width, shape.hidden),
            "self_attn.o_proj": matrix(shape.hidden, shape.hidden),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": matrix(shape.intermediate, shape.hidden),
            "mlp.up_proj": matrix(shape.intermediate, shape.hidden),
            "mlp.down_proj": matrix(shape.hidden, shape.intermediate),
        }
        weights |= {f"model.layers.{index}.{name}.weight": weight for name, weight in layer.items()}
    return weights
