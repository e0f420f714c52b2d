"""The flags of `python -m deploy.serve_triton`. The short forms are those of NeMo's scripts."""

from deploy.cli import ArgumentParser, positive_int, positive_seconds
from deploy.engine_flags import add_engine_flags
from deploy.settings import LOOPBACK


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="python -m deploy.serve_triton",
        description="Serve a Hugging Face language model through NVIDIA Triton.",
        allow_abbrev=False,
    )
    add_engine_flags(parser)
    _add_server_flags(parser)
    return parser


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
    add("-sp", "--server_port", type=int, default=8080, metavar="PORT", help="OpenAI API port (default: 8080)")
    add("--metrics_port", type=int, default=8002, metavar="PORT", help="Prometheus port (default: 8002)")
    add(
        "--request_timeout",
        type=positive_seconds,
        default=600.0,
        metavar="SECONDS",
        help="the longest a request may take, queueing included (default: 600)",
    )
    add("-dm", "--debug_mode", action="store_true", help="show Triton's verbose log, and tracebacks")
