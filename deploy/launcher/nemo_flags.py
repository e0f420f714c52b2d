"""The flags of NeMo Export-Deploy's launch scripts that are not simply ours."""

import argparse
import re
from collections.abc import Sequence

from deploy.cli.arguments import ArgumentParser, positive_int
from deploy.launcher.foreign_flags import add_refused, add_without_effect

_ALIASES = {
    "--hf_model_id_path": "-hfp",
    "--tensor_parallel_size": "--tensor_parallelism_size --num_gpus_per_replica",
    "--data_parallel_size": "--num_replicas",
    "--served_model_name": "--model_id",
    "--server_address": "-sha --service_http_address",
    "--server_port": "--service_port",
    "--request_timeout": "-trt --triton_request_timeout",
}
# The vLLM script, which alone has --model_path_id, gives these short forms other meanings than the other scripts do.
_IN_THE_VLLM_SCRIPT = {"-t": "--tokenizer", "-lc": "--lora_ckpt", "-sp": "--swap_space"}

_JOINED = "a checkpoint loads whatever parallelism it was saved under; use --tensor_parallel_size to split the model"
_NO_PIPELINE = "there is no pipeline parallelism"
_SIZES_WITHOUT_EFFECT = {
    "-pps -pp --pipeline_model_parallel_size --pipeline_parallelism_size --pipeline_parallel_size": _JOINED,
    "-emps --expert_model_parallel_size": _JOINED,
    "--expert_tensor_parallel_size": _JOINED,
    "-cps --context_parallel_size": "sequences are not split over devices, and a long prompt runs in chunks",
}
_SWITCHES_WITHOUT_EFFECT = {
    "-cg --enable_cuda_graphs": "the cuda backend always uses CUDA graphs",
    "-fd --enable_flash_decode": "each backend has its own attention kernels",
    "-lc --legacy_ckpt": "Transformer Engine's state is never read, so its version does not matter",
    "--legacy_model_format": "use --engine static for static batching",
    "--sequence_parallel --no-sequence_parallel": "sequences are not split over devices",
    "-eps --account_for_embedding_in_pipeline_split": _NO_PIPELINE,
    "-lps --account_for_loss_in_pipeline_split": _NO_PIPELINE,
    "--use_vllm_backend": "every model runs on tideloop's engine",
    "--include_dashboard": "no Ray cluster is started; use --ray_address to join one",
}
_VALUES_WITHOUT_EFFECT = {
    "-tpp --tp_plan": "use --tensor_parallel_size to split the model",
    "-mt --model_type": "the type is read from the checkpoint",
    "-mb --micro_batch_size": "use --max_batch_size and --max_step_tokens to size a step",
    "-nlfps --num_layers_in_first_pipeline_stage": _NO_PIPELINE,
    "-nllps --num_layers_in_last_pipeline_stage": _NO_PIPELINE,
    "-srs --start_rest_service": "the OpenAI API is always served",
    "-ofr --openai_format_response": "the OpenAI API always answers in OpenAI's format",
    "--num_cpus --num_cpus_per_replica": "use --num_threads to set the model's CPU threads",
    "--batch_wait_timeout_s": "a request joins the running batch without waiting",
    "--max_ongoing_requests": "use --max_batch_size and --max_queued_requests to bound the requests",
}
_REFUSED = {
    "--cuda_visible_devices": "set the variable CUDA_VISIBLE_DEVICES instead",
    "--max_memory": "use --gpu_memory_utilization to limit the memory",
    "--runtime_env": "set the environment up on the Ray cluster itself",
}
_SPREADING_DEVICE_MAPS = ("balanced", "balanced_low_0", "sequential")


def add_nemo_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("NeMo").add_argument
    add("-mc", "--megatron_checkpoint", metavar="PATH", help="the model; --max_seq_len then defaults to at most 4096")
    add("-ng", "--num_gpus", type=positive_int, metavar="N", help="GPUs on each node; sets --tensor_parallel_size")
    add("-nn", "--num_nodes", type=positive_int, default=1, metavar="N", help="above 1 it needs --ray_address")
    add("-dvm", "--device_map", default="auto", metavar="DEVICE", help="auto, or one device as for --device")
    add("-t", "--task", choices=("text-generation",), help=argparse.SUPPRESS)
    add("-mpi", "--model_path_id", help=argparse.SUPPRESS)
    add("-mf", "--model_format", choices=("hf", "megatron_bridge", "megatron", "nemo"), help=argparse.SUPPRESS)
    add("--lora_ckpt", nargs="+", default=[], help=argparse.SUPPRESS)
    for flag, names in _ALIASES.items():
        parser.add_alias(flag, *names.split())
    add_without_effect(parser, _SIZES_WITHOUT_EFFECT, type=positive_int, neutral=1)
    add_without_effect(parser, _SWITCHES_WITHOUT_EFFECT, nargs=0)
    add_without_effect(parser, _VALUES_WITHOUT_EFFECT, nargs="?")
    add_refused(parser, _REFUSED)


def with_long_forms(words: Sequence[str]) -> list[str]:
    """Spells out the short forms whose meaning depends on the script that the line was written for."""
    parts = [word.partition("=") for word in words]
    if not any(name.replace("-", "_") in ("_mpi", "__model_path_id") for name, _, _ in parts):
        return list(words)
    return [_IN_THE_VLLM_SCRIPT.get(name, name) + equals + value for name, equals, value in parts]


def apply_nemo_flags(flags: argparse.Namespace) -> None:
    """Sets our flags from NeMo's, and adds to `notes`. Raises `ValueError`."""
    _apply_gpu_count(flags)
    _apply_device_map(flags)
    if flags.model_format is not None:
        flags.notes.append("--model_format has no effect: the format is read from the checkpoint")
    if flags.model_path_id is not None:
        flags.primary_format = flags.primary_format or "nemo_vllm"
        # Beside --model_path_id, this names the model that the checkpoint was converted from.
        source, flags.hf_model_id_path = flags.hf_model_id_path, None
        if source is not None and (flags.model_format == "hf" or flags.tokenizer_id_path is not None):
            flags.notes.append("--hf_model_id_path has no effect: beside --model_path_id it only supplies a tokenizer")
        elif source is not None:
            flags.tokenizer_id_path = source
    if flags.lora_ckpt:
        adapters = {*flags.lora_ckpt, flags.hf_peft_model_id_path} - {None}
        if len(adapters) > 1:
            raise ValueError(
                "--lora_ckpt can name only one adapter, which is merged at load; use --lora_adapters for several"
            )
        (flags.hf_peft_model_id_path,) = adapters


def _apply_gpu_count(flags: argparse.Namespace) -> None:
    from engine.nemo_options import parallel_sizes

    try:
        vars(flags).update(parallel_sizes(flags.num_gpus, flags.num_nodes, vars(flags)))
    except ValueError as error:
        in_flags = re.sub(r"\w+_\w+", r"--\g<0>", str(error).replace("num_devices", "num_gpus"))
        raise ValueError(in_flags) from None


def _apply_device_map(flags: argparse.Namespace) -> None:
    if flags.device_map in _SPREADING_DEVICE_MAPS:
        reason = "use --tensor_parallel_size to split the model"
        flags.notes.append(f"--device_map {flags.device_map} has no effect: {reason}")
    elif flags.device_map != "auto":
        if flags.device not in ("auto", flags.device_map):
            raise ValueError(f"--device_map {flags.device_map} contradicts --device {flags.device}")
        flags.device = flags.device_map
