"""The flags of `python -m deploy.serve_triton`. The short forms are those of NeMo's scripts."""

import argparse
import os
from collections.abc import Sequence

from deploy.cli.arguments import ArgumentParser, positive_int, positive_seconds, seconds
from deploy.cli.engine_flags import add_engine_flags
from deploy.health import STALL_TIMEOUT_S
from deploy.launcher.nemo_flags import add_nemo_flags, apply_nemo_flags
from deploy.settings import (
    API_KEY_VARIABLE,
    LOOPBACK,
    MAX_REQUEST_BYTES,
    Listener,
    check_api_key,
    check_listeners,
    check_model_name,
)


def parse_flags(argv: Sequence[str] | None, prog: str) -> argparse.Namespace:
    """The checked flags, with `listeners` and `notes` for the user added. Exits on a bad one."""
    parser = build_parser(prog)
    flags = parser.parse_args(argv)
    address = flags.triton_http_address
    flags.server_address = flags.server_address or address
    flags.listeners = [
        Listener("HTTP", address, flags.triton_port),
        Listener("gRPC", address, flags.grpc_port),
        Listener("metrics", address, flags.metrics_port),
        Listener("OpenAI", flags.server_address, flags.server_port),
    ]
    try:
        check_model_name(flags.triton_model_name)
        check_api_key(flags.api_key)
        check_listeners(flags.listeners)
        flags.notes = apply_nemo_flags(flags)
    except ValueError as error:
        parser.error(str(error))
    return flags


def build_parser(prog: str = "python -m deploy.serve_triton") -> ArgumentParser:
    parser = ArgumentParser(
        prog=prog,
        usage="%(prog)s --hf_model_id_path MODEL [options]",
        description="Serve a Hugging Face language model through NVIDIA Triton and the OpenAI API.",
        allow_abbrev=False,
    )
    add_engine_flags(parser)
    _add_server_flags(parser)
    _add_operations_flags(parser)
    add_nemo_flags(parser)
    return parser


def _add_server_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("-tmn", "--triton_model_name", default="llm", metavar="NAME", help="name to serve as (default: llm)")
    add("-tmv", "--triton_model_version", type=positive_int, default=1, metavar="N", help="(default: 1)")
    add(
        "--primary_format",
        choices=("nemo", "nemo_stream", "nemo_vllm", "vllm_backend"),
        default="nemo",
        help="which of the four Triton models also gets the bare name (default: nemo)",
    )
    add(
        "-tha",
        "--triton_http_address",
        default=LOOPBACK,
        metavar="ADDRESS",
        help=f"the address to listen on; 0.0.0.0 admits other machines (default: {LOOPBACK})",
    )
    add("-sa", "--server_address", metavar="ADDRESS", help="another address for the OpenAI API (default: the same)")
    for names, default, meaning in (
        (("-trp", "--triton_port"), 8000, "Triton's HTTP"),
        (("--grpc_port",), 8001, "Triton's gRPC"),
        (("--metrics_port",), 8002, "Prometheus metrics"),
        (("-sp", "--server_port"), 8080, "the OpenAI API"),
    ):
        add(*names, type=int, default=default, metavar="PORT", help=f"{meaning} (default: {default})")


def _add_operations_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("operations").add_argument
    add(
        "--api_key",
        default=os.environ.get(API_KEY_VARIABLE),
        metavar="KEY",
        help=f"a key that every request for inference must carry (default: ${API_KEY_VARIABLE}, else none)",
    )
    for name, kind, default, meaning in (
        ("--request_timeout", positive_seconds, 600.0, "the longest a request may take, queueing included"),
        ("--drain_timeout", seconds, 25.0, "how long SIGTERM waits for the requests in flight"),
        ("--stall_timeout", positive_seconds, STALL_TIMEOUT_S, "a step this long makes the server not ready"),
    ):
        add(name, type=kind, default=default, metavar="SECONDS", help=f"{meaning} (default: {default:g})")
    add(
        "--max_request_bytes",
        type=positive_int,
        default=MAX_REQUEST_BYTES,
        metavar="N",
        help=f"the largest request to Triton, after decompression (default: {MAX_REQUEST_BYTES})",
    )
    add(
        "--triton_admin_routes",
        action="store_true",
        help="open Triton's shared memory, trace, logging and repository index routes, behind the key",
    )
    add("--no_request_log", action="store_true", help="do not log a line for each request")
    add("--log_prompts", action="store_true", help="log the start of each prompt and of its answer")
    add("-dm", "--debug_mode", action="store_true", help="show Triton's verbose log, and tracebacks")
