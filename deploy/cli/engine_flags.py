"""The flags that choose a model and set up its engine. The short forms are those of NeMo's scripts."""

import argparse
import dataclasses
from typing import TYPE_CHECKING, Any

from deploy.cli.arguments import json_object, name_and_value, positive_int, whole_number
from deploy.errors import ServerError

if TYPE_CHECKING:
    from engine import InferenceEngine

WIRE_FORMATS = ("nemo", "nemo_stream", "nemo_vllm", "vllm_backend")
# Every other field of `EngineConfig` has a flag of its own name.
_FLAG_OF_OPTION = {"dtype": "torch_dtype", "tokenizer": "tokenizer_id_path", "adapter": "hf_peft_model_id_path"}
_SHORT_DTYPES = {"half": "float16", "float": "float32"}


def add_engine_flags(parser: argparse.ArgumentParser, model_required: bool = True) -> None:
    _add_model_flags(parser, model_required)
    add_runtime_flags(parser)


def add_runtime_flags(parser: argparse.ArgumentParser) -> None:
    """Those that say how a model runs, and not which one."""
    _add_engine_group(parser)
    _add_hardware_flags(parser)


def engine_options(flags: argparse.Namespace) -> dict[str, Any]:
    """The options of `from_pretrained` that the flags set."""
    from engine.config import EngineConfig

    values = {each.name: getattr(flags, flag_of(each.name), None) for each in dataclasses.fields(EngineConfig)}
    return {name: value for name, value in values.items() if value is not None}


def flag_of(option: str) -> str:
    return _FLAG_OF_OPTION.get(option, option)


def load_engine(flags: argparse.Namespace) -> "InferenceEngine":
    """Raises `ServerError` if the model cannot be loaded as the flags ask."""
    # Imported here, so that `--help` and a bad flag do not wait for torch.
    from engine import DynamicInferenceEngine, EngineError, StaticInferenceEngine
    from engine.nemo_options import default_seq_len

    options = {"engine_process": "auto", **engine_options(flags)}
    engine_class = DynamicInferenceEngine if flags.engine == "dynamic" else StaticInferenceEngine
    try:
        if getattr(flags, "megatron_checkpoint", None) is not None and flags.max_seq_len is None:
            options["max_seq_len"] = default_seq_len(flags.hf_model_id_path, options)
        return engine_class.from_pretrained(flags.hf_model_id_path, **options)
    except (EngineError, ValueError) as error:
        raise ServerError(str(error)) from error


def _add_model_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    add = parser.add_argument_group("model").add_argument
    add("-hp", "--hf_model_id_path", required=required, metavar="MODEL", help="a hub id or a checkpoint")
    add("--revision", help="a branch, tag or commit of a model on the hub (default: main)")
    add("--hf_peft_model_id_path", metavar="ADAPTER", help="a LoRA adapter to merge at load: a hub id or a folder")
    add(
        "--lora_adapters",
        nargs="+",
        type=_named_adapter,
        action=_AddAdapters,
        metavar="NAME=ADAPTER",
        help="LoRA adapters that each request can choose from by name: hub ids or folders",
    )
    add(
        "--max_adapter_bytes",
        type=positive_int,
        metavar="N",
        help="the memory that those adapters may take together (default: 1 GiB)",
    )
    add("--tokenizer_id_path", metavar="TOKENIZER", help="a hub id or a folder (default: the model's)")
    add("--pooling", metavar="MODE", help="embed with mean, cls, lasttoken or another mode (default: the model's)")
    add("-trc", "--trust_remote_code", action="store_true", help="run Python code that comes with the checkpoint")


def _named_adapter(text: str) -> tuple[str, str]:
    """vLLM also takes a JSON object."""
    if not text.startswith("{"):
        return name_and_value(text)
    match json_object(text):
        # The base model's name only labels the adapter in vLLM's list of models.
        case {"name": str(name), "path": str(path), **rest} if name and path and rest.keys() <= {"base_model_name"}:
            return name, path
    raise argparse.ArgumentTypeError(f"must have a name, a path and at most a base_model_name, got {text!r}")


class _AddAdapters(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, flags: Any, values: Any, flag: str | None = None) -> None:
        adapters = dict(getattr(flags, self.dest) or {})
        for name, path in values:
            if adapters.setdefault(name, path) != path:
                raise argparse.ArgumentError(self, f"two adapters are called {name}")
        setattr(flags, self.dest, adapters)


def _add_engine_group(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("engine").add_argument
    add(
        "-td",
        "--torch_dtype",
        type=lambda name: _SHORT_DTYPES.get(name, name),
        choices=("auto", "float32", "bfloat16", "float16"),
        default="auto",
        help="the type to compute in (default: auto)",
    )
    add("--tool_format", metavar="FORMAT", help="how the model writes tool calls (default: read from its template)")
    add("--reasoning_format", metavar="FORMAT", help="how it marks its reasoning (default: read from its template)")
    add("--quantization", choices=("int8", "w8a8", "int4"), help="store the weights in fewer bits (default: off)")
    add(
        "--speculation",
        choices=("auto", "off", "lookup", "self"),
        help="how to guess tokens ahead (default: auto, which on a GPU guesses only with --draft_model)",
    )
    add("--draft_model", metavar="MODEL", help="a smaller model with the same vocabulary, to make those guesses")
    add(
        "--prefill_slowdown",
        type=float,
        metavar="FACTOR",
        help="how many times slower running requests may get while a prompt is read on a CPU (default: 4)",
    )
    add(
        "--engine",
        choices=("dynamic", "static"),
        default="dynamic",
        help="dynamic lets requests join the running batch; static finishes each batch first (default: dynamic)",
    )
    for names, default, meaning in (
        (("-mbs", "--max_batch_size"), None, "prompts that run at once (default: 64; on a GPU up to 1024)"),
        (
            ("--max_seq_len", "-imsl", "--inference_max_seq_length"),
            None,
            "tokens in a prompt and its answer together (default: the model's)",
        ),
        (("--max_queued_requests",), 16384, "prompts that may wait; more are refused (default: 16384)"),
        (("--max_step_tokens",), None, "tokens in one step (default: 512 on a CPU, 4096 or 8192 on a GPU)"),
        (("--kv_cache_bytes",), None, "size of the KV cache (default: chosen by the engine)"),
    ):
        add(*names, type=positive_int, default=default, metavar="N", help=meaning)
    add(
        "--kv_cache_memory_share",
        type=float,
        metavar="SHARE",
        help="without --kv_cache_bytes, the share of the free memory that it may grow to on a CPU (default: 0.5)",
    )
    add(
        "--rope_scaling",
        type=json_object,
        metavar="JSON",
        help='replaces the RoPE scaling in config.json, such as {"rope_type": "yarn", "factor": 4}',
    )
    add(
        "--prefix_cache_bytes",
        type=whole_number,
        metavar="N",
        help="how much of the KV cache may keep finished prompts for reuse; 0 is none (default: chosen by the engine)",
    )


def _add_hardware_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("hardware").add_argument
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: auto)")
    add("--backend", default="auto", help="cpu, cuda, torch or transformers (default: the fastest for the model)")
    add(
        "--gpu_memory_utilization",
        type=float,
        metavar="SHARE",
        help="the share of a GPU's free memory to take, for weights and KV cache (default: 0.9)",
    )
    for names, meaning in (
        (("--num_threads",), "CPU threads for the model (default: chosen by the engine)"),
        (("--data_parallel_size",), "copies of the model that share the requests (default: 1)"),
        (
            ("--tensor_parallel_size", "-tps", "--tensor_model_parallel_size"),
            "devices that each copy is split over (default: 1)",
        ),
    ):
        add(*names, type=positive_int, metavar="N", help=meaning)
    add(
        "--engine_process",
        choices=("auto", "own", "same"),
        help="whether the model runs in a process of its own (default: auto, which on a GPU is own)",
    )
    add("--ray_address", metavar="ADDRESS", help="run the model on this Ray cluster (default: on this machine)")
