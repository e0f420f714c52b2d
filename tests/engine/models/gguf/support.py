"""Writes tiny checkpoints as GGUF, with the `gguf` package's writer and its table of tensor names."""

import math
import re
from collections import defaultdict

import gguf
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine.models.checkpoint import Checkpoint
from tests.checkpoints import save_tiny

Type = gguf.GGMLQuantizationType
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 512}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}
LONG = {"rope_type": "longrope", "short_factor": [1, 1.5, 2, 3, 3, 4], "long_factor": [2, 3, 4, 5, 6, 7.5]}
OLMO = YARN | {"attention_factor": 1.4}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 6}
MINISTRAL = YARN | {ORIGINAL: 8, "factor": 256.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
# By name: the architecture in GGUF, the model type, and its settings.
MODELS = {
    "llama": ("llama", "llama", {"attention_bias": True, "mlp_bias": True, "rope_theta": 500.0}),
    "llama3": ("llama", "llama", {"rope_scaling": LLAMA3, "rope_theta": 5e5, "max_position_embeddings": 2**16}),
    "other-factors": ("llama", "llama", {"rope_scaling": LLAMA3 | {ORIGINAL: 64}, "tie_word_embeddings": True}),
    "mixtral": ("llama", "mixtral", EXPERTS),
    "ministral3": ("mistral3", "ministral3", {"rope_parameters": MINISTRAL | {"rope_theta": 1e3}, "head_dim": 32}),
    "smollm3": ("smollm3", "smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", "granite", {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}),
    "qwen2": ("qwen2", "qwen2", {"rope_scaling": YARN}),
    "qwen3": ("qwen3", "qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen2moe": ("qwen2moe", "qwen2_moe", QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen3moe": ("qwen3moe", "qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "gemma2": ("gemma2", "gemma2", GEMMA | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 8.0}),
    "gemma3": (
        "gemma3",
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi3": ("phi3", "phi3", {"rope_scaling": LONG, ORIGINAL: 512, "partial_rotary_factor": 0.75}),
    "olmo2": ("olmo2", "olmo2", {}),
    "olmo3": ("olmo2", "olmo3", {"sliding_window": 6, "num_hidden_layers": 4, "rope_scaling": OLMO}),
    "gpt-oss": ("gpt-oss", "gpt_oss", EXPERTS | {"head_dim": 16, "sliding_window": 6}),
}
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}


def save_source(folder, name, **changes):
    _, family, settings = MODELS[name]
    copied = {key: dict(value) if isinstance(value, dict) else value for key, value in settings.items()}
    return save_tiny(folder, family, **{"intermediate_size": 96} | copied | changes)


def as_gguf(folder, architecture="llama"):
    """The metadata and the tensors."""
    config = AutoConfig.from_pretrained(folder)
    settings, tensors = _rope(config)
    settings |= {key: getattr(config, name, None) for key, name in KEYS.items()}
    if settings["expert_used_count"]:
        settings["expert_count"] = getattr(config, "num_experts", None) or config.num_local_experts
    if architecture in ("qwen2moe", "qwen3moe", "gpt-oss"):
        settings["expert_feed_forward_length"] = getattr(config, "moe_intermediate_size", config.intermediate_size)
    metadata = {f"{architecture}.{key}": value for key, value in settings.items() if value}
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, tensor in _tensors(Checkpoint(folder).tensors).items():
        if architecture in ("llama", "mistral3", "smollm3", "granite") and re.search(r"[qk]_proj", name):
            size = settings["attention.key_length"] or config.hidden_size // config.num_attention_heads
            tensor = tensor.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
        is_offset = architecture.startswith("gemma") and name.endswith("norm.weight")
        tensors[names.get_name(name, (".weight", ".bias"))] = (tensor + is_offset).squeeze(0)
    return {"general.architecture": architecture} | metadata, tensors


def _rope(config):
    rope, tensors = config.rope_parameters.get("full_attention", config.rope_parameters), {}
    kind, settings = rope["rope_type"], {"freq_base": float(rope["rope_theta"])}
    if kind in ("linear", "yarn"):
        settings |= {"scaling.type": kind, "scaling.factor": rope["factor"]}
        settings |= {"scaling.yarn_log_multiplier": rope.get("mscale_all_dim")}
        settings |= {"scaling.attn_factor": rope.get("attention_factor")}
    if kind in ("yarn", "longrope"):
        settings["scaling.original_context_length"] = rope[ORIGINAL]
    if kind == "llama3":
        scaled = ROPE_INIT_FUNCTIONS[kind](config)[0]
        tensors["rope_freqs.weight"] = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled
    if kind == "longrope":
        tensors = {f"rope_factors_{each}.weight": torch.tensor(rope[f"{each}_factor"]) for each in ("short", "long")}
        settings["dimension_count"] = 2 * len(rope["long_factor"])
        settings["scaling.attn_factor"] = math.sqrt(math.log(config.max_position_embeddings, rope[ORIGINAL]))
    own = {"attention.temperature_scale": rope.get("llama_4_scaling_beta")}
    return own | {f"rope.{key}": value for key, value in settings.items()}, tensors


def _tensors(source):
    """With the experts of each projection in one stack."""
    tensors, stacks = {}, defaultdict(list)
    for name in sorted(source.names):
        tensor, (module, _, last) = source.read(name), name.rpartition(".")
        if re.search(r"experts\.\d", name):
            name = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", name)
            stacks[re.sub(r"experts\.\d", "experts", name)].append(tensor)
        elif module.endswith("experts"):
            kind, tensor = ("bias", tensor) if last.endswith("bias") else ("weight", tensor.transpose(1, 2))
            parts = {"down": tensor} if "down" in last else {"gate": tensor[:, ::2], "up": tensor[:, 1::2]}
            tensors |= {f"{module}.{part}_proj.{kind}": each for part, each in parts.items()}
        else:
            tensors[f"{name}.weight" if last == "sinks" else name] = tensor
    return tensors | {name: torch.stack(each) for name, each in stacks.items()}


def write(path, metadata, tensors, kind=Type.F32, **options):
    """A tensor may also be a pair of its bytes and their type."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if not isinstance(tensor, tuple):
            own = kind if tensor.ndim > 1 and name.endswith("weight") and "gate_inp" not in name else Type.F32
            tensor = gguf.quantize(tensor.float().contiguous().numpy(), own), own
        writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
