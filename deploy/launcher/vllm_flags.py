"""The common flags of `vllm serve`, with the short forms that NeMo's vLLM script gives them."""

import argparse
from typing import Any

from deploy.cli.arguments import ArgumentParser, json_object
from deploy.launcher.foreign_flags import add_refused, add_without_effect

_ALIASES = {
    "--tokenizer_id_path": "--tokenizer",
    "--lora_adapters": "--lora_modules",
    "--torch_dtype": "-dt --dtype",
    "--quantization": "-q",
    "--tool_format": "--tool_call_parser",
    "--reasoning_format": "--reasoning_parser",
    "--max_seq_len": "--max_model_len",
    "--max_batch_size": "--max_num_seqs",
    "--max_step_tokens": "--max_num_batched_tokens",
    "--kv_cache_bytes": "--kv_cache_memory_bytes",
    "--gpu_memory_utilization": "-gmu",
    "--tensor_parallel_size": "-tp",
    "--data_parallel_size": "-dp",
    "--server_address": "--host",
    "--cors_origins": "--allowed_origins",
    "--no_request_log": "--disable_log_requests --no_enable_log_requests",
}
_SWITCHES_WITHOUT_EFFECT = {
    "--enable_auto_tool_choice": "tool calls are always parsed",
    "--enable_lora": "adapters need no switch",
    "--enable_sleep_mode": "the engine can always sleep, and --admin_routes lets clients ask for that",
    "--enable_prefix_caching": "prefixes are cached unless --prefix_cache_bytes is 0",
    "--enable_chunked_prefill": "long prompts always run in chunks of --max_step_tokens",
    "--enable_expert_parallel": "experts are not spread over devices",
    "--enable_log_requests": "requests are logged unless --no_request_log is given",
    "--disable_log_stats": "statistics are on the metrics page, and not in the log",
    "-ee --enforce_eager": "the cuda backend always uses CUDA graphs, and --backend torch never does",
}
_VALUES_WITHOUT_EFFECT = {
    "-s --seed --random_seed": "a seed belongs to a request, so send one with each",
    "--swap_space": "a request that loses its place in the KV cache is recomputed",
    "--max_loras --max_cpu_loras --max_lora_rank": "any adapters can share a batch, up to --max_adapter_bytes",
    "--block_size": "the KV cache has one size of block",
}
_REFUSED = {
    "--chat_template": "save it as chat_template.jinja in a copy of the tokenizer, and give that as --tokenizer",
    "--tokenizer_revision --code_revision": "--revision applies to the model's tokenizer and code too",
    "-sc --speculative_config --speculative_model": "on a CPU, use --speculation, or --draft_model for a smaller model",
    "--num_speculative_tokens --ngram_prompt_lookup_min --ngram_prompt_lookup_max": (
        "on a CPU, --speculation chooses these lengths in each step"
    ),
}


def add_vllm_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", "--model_path", help=argparse.SUPPRESS)
    parser.add_argument(
        "--no_enable_prefix_caching", dest="prefix_cache_bytes", action="store_const", const=0, help=argparse.SUPPRESS
    )
    parser.add_alias("--rope_scaling", "--hf_overrides", type=_rope_override)
    for flag, names in _ALIASES.items():
        parser.add_alias(flag, *names.split())
    add_without_effect(parser, _SWITCHES_WITHOUT_EFFECT, nargs=0)
    add_without_effect(parser, _VALUES_WITHOUT_EFFECT)
    add_refused(parser, _REFUSED, nargs="+")
    offload = {"-cog --cpu_offload_gb": "the weights stay on their device; try --quantization int8"}
    add_refused(parser, offload, type=float, neutral=0)
    add_refused(parser, {"--kv_cache_dtype": "the KV cache has the type that the model computes in"}, neutral="auto")


def _rope_override(text: str) -> Any:
    """Of all that vLLM's `--hf-overrides` can change, only the RoPE scaling has an option here."""
    overrides = json_object(text)
    if others := overrides.keys() - {"rope_scaling", "rope_parameters"}:
        advice = "use --max_seq_len" if min(others) == "max_position_embeddings" else "edit a copy of config.json"
        raise argparse.ArgumentTypeError(f"cannot change {min(others)}: {advice}")
    if len(overrides) != 1:
        raise argparse.ArgumentTypeError("must have either rope_scaling or rope_parameters")
    (scaling,) = overrides.values()
    return {"rope_type": "default"} if scaling is None else scaling
