"""The flags of `python -m deploy.serve_triton`. The short forms are those of NeMo's scripts."""

from deploy.cli import ArgumentParser, positive_int, positive_seconds
from deploy.settings import LOOPBACK


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="python -m deploy.serve_triton",
        description="Serve a Hugging Face language model through NVIDIA Triton.",
        allow_abbrev=False,
    )
    _add_model_flags(parser)
    _add_engine_flags(parser)
    _add_server_flags(parser)
    return parser


def _add_model_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("-hp", "--hf_model_id_path", required=True, metavar="MODEL", help="a hub id or a checkpoint folder")
    add(
        "-td",
        "--torch_dtype",
        choices=("auto", "float32", "bfloat16", "float16"),
        default="auto",
        help="the type to compute in (default: auto)",
    )
    add("--quantization", choices=("int8",), help="store the weights in fewer bits (default: off)")


def _add_engine_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("engine").add_argument
    add(
        "--engine",
        choices=("dynamic", "static"),
        default="dynamic",
        help="dynamic lets requests join the running batch; static finishes each batch first (default: dynamic)",
    )
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: auto)")
    add("--backend", default="auto", help="the kernels to run: cpu, cuda or torch (default: the fastest)")
    add(
        "--gpu_memory_utilization",
        type=float,
        default=0.9,
        metavar="SHARE",
        help="the share of a GPU's free memory to take, for weights and KV cache (default: 0.9)",
    )
    for names, default, meaning in (
        (("-mbs", "--max_batch_size"), 64, "prompts that run at once, and prompts in one call (default: 64)"),
        (("--max_seq_len",), None, "tokens in a prompt and its answer together (default: the model's)"),
        (("--kv_cache_bytes",), None, "size of the KV cache (default: chosen by the engine)"),
        (("--max_queued_requests",), 16384, "prompts that may wait; more are refused (default: 16384)"),
        (("--max_step_tokens",), None, "tokens in one step (default: 512 on a CPU, 4096 on a GPU)"),
        (("--num_threads",), None, "CPU threads for the model (default: chosen by the engine)"),
    ):
        add(*names, type=positive_int, default=default, metavar="N", help=meaning)


def _add_server_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("-tmn", "--triton_model_name", default="llm", metavar="NAME", help="name to serve as (default: llm)")
    add("-tmv", "--triton_model_version", type=positive_int, default=1, metavar="N", help="(default: 1)")
    add(
        "-tha",
        "--triton_http_address",
        default=LOOPBACK,
        metavar="ADDRESS",
        help=f"the address of every listener; 0.0.0.0 admits other machines (default: {LOOPBACK})",
    )
    add("-trp", "--triton_port", type=int, default=8000, metavar="PORT", help="HTTP port (default: 8000)")
    add("--grpc_port", type=int, default=8001, metavar="PORT", help="gRPC port (default: 8001)")
    add("--metrics_port", type=int, default=8002, metavar="PORT", help="Prometheus port (default: 8002)")
    add(
        "--request_timeout",
        type=positive_seconds,
        default=600.0,
        metavar="SECONDS",
        help="the longest a request may take, queueing included (default: 600)",
    )
    add("-dm", "--debug_mode", action="store_true", help="show Triton's verbose log, and tracebacks")
