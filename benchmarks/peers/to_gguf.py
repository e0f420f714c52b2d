"""Writes a Llama, Gemma 3 or Qwen3-MoE checkpoint as GGUF: f16, bf16, q8_0, q4_0 or q4_k_m."""

import ctypes
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from safetensors import deserialize

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}


def write_16_bit(source: Path, destination: Path, weight_format: str) -> None:
    config = json.loads((source / "config.json").read_text())
    family = config["model_type"]
    if family not in ARCHITECTURES or config.get("rope_scaling"):
        raise ValueError(f"{source} is not a checkpoint of {', '.join(ARCHITECTURES)} with plain RoPE")
    writer = gguf.GGUFWriter(destination, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[family]])
    _describe(writer, config)
    _add_vocabulary(writer, config, json.loads((source / "tokenizer.json").read_text()))
    names = gguf.get_tensor_name_map(ARCHITECTURES[family], config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]

    for name, bits in _read_tensors(source / "model.safetensors").items():
        if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates the two halves of a head; llama.cpp rotates neighbouring pairs.
            bits = bits.reshape(-1, 2, head_size // 2, bits.shape[1]).swapaxes(1, 2).reshape(bits.shape)
        gguf_name = str(names.get_name(name, try_suffixes=(".weight",)))
        is_matrix = bits.ndim > 1 and not name.endswith("mlp.gate.weight")  # llama.cpp keeps routers in float32
        if is_matrix and weight_format == "bf16":
            writer.add_tensor(gguf_name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            values = (bits.astype(np.uint32) << 16).view(np.float32)
            if family == "gemma3_text" and name.endswith("norm.weight"):
                values += 1
            writer.add_tensor(gguf_name, values.astype(np.float16) if is_matrix else values)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _read_tensors(path: Path) -> dict[str, np.ndarray]:
    """As the bits of bfloat16 numbers, with each layer's experts stacked."""
    parts: dict[str, dict[int, np.ndarray]] = {}
    for name, tensor in sorted(deserialize(path.read_bytes())):
        if tensor["dtype"] != "BF16":
            raise ValueError(f"{name} is {tensor['dtype']}, not BF16")
        expert = re.search(r"(?<=experts\.)(\d+)\.", name)
        own = parts.setdefault(re.sub(r"(?<=experts\.)\d+\.", "", name), {})
        own[int(expert[1]) if expert else 0] = np.frombuffer(tensor["data"], np.uint16).reshape(tensor["shape"])
    return {name: np.stack([own[i] for i in sorted(own)]) if len(own) > 1 else own[0] for name, own in parts.items()}


def _describe(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config.get("moe_intermediate_size") or config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if config["model_type"] != "llama":
        writer.add_key_length(config["head_dim"])
        writer.add_value_length(config["head_dim"])
    if config["model_type"] == "gemma3_text":
        writer.add_sliding_window(config["sliding_window"])
    if config["model_type"] == "qwen3_moe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])


def _add_vocabulary(writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    """Prompts are ids, but a server turns its answers into text. Every model here has SmolLM's tokenizer."""
    pieces = {token: piece for piece, token in tokenizer["model"]["vocab"].items()}
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    special = {added["id"] for added in tokenizer["added_tokens"]}
    tokens = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([pieces[token] for token in tokens])
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def write_quantized(source: Path, destination: Path, weight_format: str) -> None:
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        exact = Path(scratch) / "bf16.gguf"
        write_16_bit(source, exact, "bf16")
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{weight_format.upper()}")
        if llama_cpp.llama_model_quantize(bytes(exact), bytes(destination), ctypes.byref(params)):
            raise RuntimeError(f"llama.cpp could not quantize {source}")


def main(source: str, destination: str, weight_format: str) -> None:
    write = write_16_bit if weight_format in ("f16", "bf16") else write_quantized
    write(Path(source), Path(destination) / "model.gguf", weight_format)


if __name__ == "__main__":
    main(*sys.argv[1:])
