"""The settings of tiny checkpoints, in odd shapes, that between them have every feature of our decoder."""


def rope(kind, **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **options}}


def long_rope(pairs, start, **options):
    factors = {"short_factor": [1 + i / 9 for i in range(pairs)], "long_factor": [1.0 + i for i in range(pairs)]}
    length = {"original_max_position_embeddings": start}
    return rope("longrope", **factors, **length, **options) | length


def typed_ropes(full):
    sliding = {"rope_type": "default", "rope_theta": 300.0}
    return {"rope_parameters": {"sliding_attention": sliding, "full_attention": full["rope_parameters"]}}


def layers(pattern, window=20):
    kinds = [{"s": "sliding_attention", "f": "full_attention"}[letter] for letter in pattern]
    return {"layer_types": kinds, "num_hidden_layers": len(kinds), "sliding_window": window}


def odd(hidden, heads, kv_heads, mlp):
    names = ("hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
    return dict(zip(names, (hidden, heads, kv_heads, mlp), strict=True))


def experts(count, per_token, size=None):
    return {"num_experts": count, "num_experts_per_tok": per_token} | ({"moe_intermediate_size": size} if size else {})


SHORT = {"original_max_position_embeddings": 64}
YARN = rope("yarn", factor=32.0, **SHORT)
BIASES, TIED, UNTIED = {"attention_bias": True}, {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
CAPS = {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0, "query_pre_attn_scalar": 11}
GEMMA3 = layers("ssf") | typed_ropes(rope("linear", factor=8.0)) | {"head_dim": 24, "query_pre_attn_scalar": 40}
MULTIPLIERS = {
    "embedding_multiplier": 3,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 0.7,
}
MINISTRAL3 = rope("yarn", factor=64.0, original_max_position_embeddings=32, llama_4_scaling_beta=0.4) | {"head_dim": 16}
GPT_OSS = layers("sf") | experts(5, 2) | {"head_dim": 16, "swiglu_limit": 1.5, "swiglu_alpha": 1.3}

CHECKPOINTS = {
    "llama2-sharded": ("llama", {"num_key_value_heads": 4, "shard_size": "50KB"}),
    "llama3": ("llama", rope("llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "llama-tied-linear-rope": ("llama", TIED | rope("linear", factor=4.0)),
    "llama-biases-dynamic-rope": ("llama", BIASES | {"mlp_bias": True} | rope("dynamic", factor=2.0)),
    "mistral-window": ("mistral", {"sliding_window": 20, "num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 128}),
    "ministral": ("ministral", layers("fs") | {"head_dim": 16}),
    "ministral3": ("ministral3", MINISTRAL3),
    "ministral3-odd": ("ministral3", MINISTRAL3 | odd(51, 3, 1, 77) | TIED | {"sliding_window": 33}),
    "qwen2-yarn": ("qwen2", YARN),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 48}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "gemma2": ("gemma2", layers("sf") | CAPS | {"head_dim": 16}),
    "gemma2-odd": ("gemma2", layers("fss", 33) | CAPS | odd(57, 3, 1, 45) | BIASES | UNTIED | {"head_dim": 38}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3-odd": ("gemma3_text", GEMMA3 | odd(66, 6, 3, 33) | BIASES | UNTIED | {"final_logit_softcapping": 4.0}),
    "gemma3-wide-head": ("gemma3_text", layers("ss", 7) | odd(40, 2, 1, 50) | UNTIED | {"head_dim": 256}),
    "phi3": ("phi3", {"sliding_window": 20}),
    "phi3-odd": ("phi3", odd(90, 5, 1, 37) | {"partial_rotary_factor": 0.45}),
    "phi4-mini": ("phi3", odd(72, 3, 3, 51) | TIED | long_rope(9, 128, partial_rotary_factor=0.75)),
    "granite": ("granite", MULTIPLIERS | TIED),
    "granite-odd": ("granite", MULTIPLIERS | odd(54, 3, 1, 35) | BIASES | {"mlp_bias": True}),
    "granite-moe": ("granitemoe", MULTIPLIERS | TIED | {"num_local_experts": 6, "num_experts_per_tok": 4}),
    "granite-moe-odd": ("granitemoe", MULTIPLIERS | odd(54, 3, 1, 35) | BIASES | {"num_local_experts": 3}),
    "olmo2": ("olmo2", {}),
    "olmo2-odd": ("olmo2", odd(70, 5, 5, 99) | BIASES | TIED),
    "olmo3": ("olmo3", layers("ssf") | typed_ropes(YARN)),
    "olmo3-odd": ("olmo3", layers("fs", 45) | odd(84, 6, 2, 21) | BIASES),
    "mixtral": ("mixtral", experts(4, 2)),
    "mixtral-odd": ("mixtral", experts(7, 3) | odd(54, 3, 1, 35) | {"sliding_window": 20}),
    "qwen3-moe": ("qwen3_moe", experts(40, 8, 16) | {"norm_topk_prob": True}),
    "qwen3-moe-odd": ("qwen3_moe", experts(3, 3, 19) | odd(51, 3, 1, 77) | {"decoder_sparse_step": 2, "head_dim": 22}),
    "qwen3-moe-window": (
        "qwen3_moe",
        experts(5, 1, 40) | BIASES | {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 9},
    ),
    "qwen2-moe": ("qwen2_moe", experts(6, 2, 24) | {"shared_expert_intermediate_size": 131}),
    "qwen2-moe-odd": ("qwen2_moe", experts(3, 2, 45) | odd(54, 3, 1, 35) | {"shared_expert_intermediate_size": 7}),
    "gpt-oss": ("gpt_oss", GPT_OSS | rope("yarn", factor=32.0, truncate=False, **SHORT)),
    "gpt-oss-odd": ("gpt_oss", GPT_OSS | layers("ssf", 33) | odd(51, 6, 2, 51) | experts(9, 4) | rope("default")),
}
