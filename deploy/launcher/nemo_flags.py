"""The flags of NeMo's deploy scripts that have no twin here.

One that cannot change what is served is accepted with a note. One that asks for something else is refused.
"""

import argparse

from deploy.cli.arguments import positive_int

_SWITCHES_WITHOUT_EFFECT = {
    ("-cg", "--enable_cuda_graphs"): "the cuda backend always uses CUDA graphs",
    ("-fd", "--enable_flash_decode"): "each backend has its own attention kernels",
    ("-lc", "--legacy_ckpt"): "only Hugging Face checkpoints are loaded",
    ("--legacy_model_format",): "only Hugging Face checkpoints are loaded",
    ("--sequence_parallel",): "sequences are not split over devices",
    ("--no-sequence_parallel",): "sequences are not split over devices",
    ("-eps", "--account_for_embedding_in_pipeline_split"): "there is no pipeline parallelism",
    ("-lps", "--account_for_loss_in_pipeline_split"): "there is no pipeline parallelism",
}
_VALUES_WITHOUT_EFFECT = {
    ("-tpp", "--tp_plan"): "use --tensor_parallel_size to split the model",
    ("-mt", "--model_type"): "the type is read from the checkpoint",
    ("-mb", "--micro_batch_size"): "use --max_batch_size and --max_step_tokens to size a step",
    ("-nlfps", "--num_layers_in_first_pipeline_stage"): "there is no pipeline parallelism",
    ("-nllps", "--num_layers_in_last_pipeline_stage"): "there is no pipeline parallelism",
}
_SIZES_THAT_MUST_BE_ONE = (
    ("-pps", "--pipeline_model_parallel_size"),
    ("-emps", "--expert_model_parallel_size"),
    ("-cps", "--context_parallel_size"),
    ("--expert_tensor_parallel_size",),
)
_SPREADING_DEVICE_MAPS = ("balanced", "balanced_low_0", "sequential")


def add_nemo_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "NeMo", "The other flags of NeMo's deploy scripts are known too, and each says so if it cannot apply."
    ).add_argument
    add("-ng", "--num_gpus", type=positive_int, metavar="N", help="GPUs on each node; sets --tensor_parallel_size")
    add("-nn", "--num_nodes", type=positive_int, default=1, metavar="N", help="above 1 it needs --ray_address")
    add("-dvm", "--device_map", default="auto", metavar="DEVICE", help="auto, or one device as for --device")
    add("-t", "--task", choices=("text-generation",), help=argparse.SUPPRESS)
    add("-mc", "--megatron_checkpoint", type=_refuse_megatron_checkpoint, help=argparse.SUPPRESS)
    names: tuple[str, ...]
    for names in _SIZES_THAT_MUST_BE_ONE:
        add(*names, type=_only_one, help=argparse.SUPPRESS)
    for names in _SWITCHES_WITHOUT_EFFECT:
        add(*names, dest=names[-1], action="store_const", const=True, help=argparse.SUPPRESS)
    for names in _VALUES_WITHOUT_EFFECT:
        add(*names, dest=names[-1], nargs="?", const=True, help=argparse.SUPPRESS)


def apply_nemo_flags(flags: argparse.Namespace) -> list[str]:
    """Sets our flags from NeMo's. Returns a note on each that has no effect, or raises `ValueError`."""
    _apply_gpu_count(flags)
    notes = [
        f"{names[-1]} has no effect: {reason}"
        for names, reason in (_SWITCHES_WITHOUT_EFFECT | _VALUES_WITHOUT_EFFECT).items()
        if getattr(flags, names[-1]) is not None
    ]
    if flags.device_map in _SPREADING_DEVICE_MAPS:
        notes.append(f"--device_map {flags.device_map} has no effect: use --tensor_parallel_size to split the model")
    elif flags.device_map != "auto":
        if flags.device not in ("auto", flags.device_map):
            raise ValueError(f"--device_map {flags.device_map} contradicts --device {flags.device}")
        flags.device = flags.device_map
    return notes


def _apply_gpu_count(flags: argparse.Namespace) -> None:
    if flags.num_nodes > 1 and flags.ray_address is None:
        raise ValueError("--num_nodes above 1 needs --ray_address: other machines are reached through a Ray cluster")
    if flags.num_gpus is None and flags.num_nodes == 1:
        return
    # A copy of the model stays within one machine, so each further node holds further copies.
    gpus = flags.num_nodes * (flags.num_gpus or flags.tensor_parallel_size or 1)
    copies = flags.data_parallel_size or max(flags.num_nodes, gpus // (flags.tensor_parallel_size or gpus))
    split = flags.tensor_parallel_size or gpus // copies
    if split * copies != gpus:
        raise ValueError(
            f"--num_gpus and --num_nodes give {gpus} GPUs, which is not "
            f"--tensor_parallel_size {split} times --data_parallel_size {copies}"
        )
    flags.tensor_parallel_size, flags.data_parallel_size = split, copies


def _only_one(text: str) -> int:
    if positive_int(text) > 1:
        raise argparse.ArgumentTypeError(
            "must be 1; to use more GPUs, set --tensor_parallel_size or --data_parallel_size"
        )
    return 1


def _refuse_megatron_checkpoint(_path: str) -> None:
    raise argparse.ArgumentTypeError(
        "only Hugging Face checkpoints can be served; export this one with Megatron Bridge "
        "(AutoBridge.export_ckpt) and pass the folder as --hf_model_id_path"
    )
