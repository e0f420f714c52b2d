"""The flags of `tideloop serve`. The short forms are those of NeMo's scripts."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from itertools import chain
from typing import Any

from deploy.cli.arguments import ArgumentParser, positive_int, positive_seconds, seconds
from deploy.cli.engine_flags import WIRE_FORMATS, add_engine_flags
from deploy.health import STALL_TIMEOUT_S
from deploy.launcher.nemo_flags import add_nemo_flags, apply_nemo_flags, with_long_forms
from deploy.launcher.ports import OPENAI_PORT, TRITON_PORTS, choose_listeners
from deploy.launcher.vllm_flags import add_vllm_flags
from deploy.settings import (
    API_KEY_VARIABLE,
    LOOPBACK,
    MAX_REQUEST_BYTES,
    check_api_key,
    check_model_name,
)


def parse_flags(argv: Sequence[str] | None, prog: str) -> argparse.Namespace:
    """The checked flags, with `listeners` and `notes` for the user added. Exits on a bad one."""
    parser = build_parser(prog)
    flags = parser.parse_args(with_long_forms(sys.argv[1:] if argv is None else argv))
    try:
        check_model_name(flags.triton_model_name)
        check_api_key(flags.api_key)
        apply_nemo_flags(flags)
        flags.hf_model_id_path = _chosen_model(flags)
        choose_listeners(flags)
        if flags.cors_origins:
            from deploy.openai.cors import checked_origins

            checked_origins(flags.cors_origins)
    except ValueError as error:
        parser.error(str(error))
    flags.primary_format = flags.primary_format or "nemo"
    return flags


def _chosen_model(flags: argparse.Namespace) -> str:
    names = ("model", "hf_model_id_path", "megatron_checkpoint", "model_path_id")
    models = list(dict.fromkeys(model for name in names if (model := getattr(flags, name)) is not None))
    if flags.positional_model not in (None, *models):
        models.append(flags.positional_model)
    if not models:
        raise ValueError("give a model: as the first argument, as --hf_model_id_path or as --megatron_checkpoint")
    if len(models) > 1:
        raise ValueError(f"one model can be served, but {' and '.join(map(repr, models))} were given")
    return models[0]


def _origins(text: str) -> list[str]:
    """vLLM takes them as one JSON list."""
    try:
        return list(map(str, json.loads(text))) if text.startswith("[") else [text]
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"is not a valid JSON list: {error}") from None


def build_parser(prog: str = "python -m deploy.serve_triton") -> ArgumentParser:
    parser = ArgumentParser(
        prog=prog,
        usage="%(prog)s MODEL [options]",
        description="Serve a language model through NVIDIA Triton and the OpenAI API.",
        epilog="Any flag can be typed with hyphens. vLLM's common flags are known too, as are those of NeMo's deploy "
        "scripts, and each says so if it cannot apply.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "positional_model",
        nargs="?",
        metavar="MODEL",
        help="a hub id, a GGUF file, or a Hugging Face, Megatron or NeMo checkpoint",
    )
    parser.set_defaults(notes=[])
    add_engine_flags(parser, model_required=False)
    _add_server_flags(parser)
    _add_openai_flags(parser)
    _add_operations_flags(parser)
    add_nemo_flags(parser)
    add_vllm_flags(parser)
    return parser


def _add_server_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("-tmn", "--triton_model_name", default="llm", metavar="NAME", help="name to serve as (default: llm)")
    add("-tmv", "--triton_model_version", type=positive_int, default=1, metavar="N", help="(default: 1)")
    add(
        "--primary_format",
        choices=WIRE_FORMATS,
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
    for names, meaning in (
        (("-trp", "--triton_port"), f"Triton's HTTP (default: {TRITON_PORTS['triton_port']})"),
        (("--grpc_port",), f"Triton's gRPC (default: {TRITON_PORTS['grpc_port']})"),
        (("--metrics_port",), f"Prometheus metrics (default: {TRITON_PORTS['metrics_port']})"),
        (("-sp", "--server_port"), f"the OpenAI API (default: {OPENAI_PORT})"),
        (("--port",), "the same, and Triton takes other ports if its default ones are not free"),
    ):
        add(*names, type=int, metavar="PORT", help=meaning)


def _add_openai_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("OpenAI API").add_argument
    add("--served_model_name", nargs="+", default=[], metavar="NAME", help="more names for the model, listed first")
    add(
        "--cors_origins",
        nargs="+",
        type=_origins,
        action=_Flatten,
        default=[],
        metavar="ORIGIN",
        help="web pages that may call the API, such as http://localhost:3000; * is any (default: none)",
    )
    add(
        "--generation_config",
        nargs="?",
        choices=("auto", "none", "vllm"),
        const="auto",
        default="none",
        metavar="{auto,none}",
        help="auto takes the sampling defaults from the model's generation_config.json (default: none)",
    )


class _Flatten(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, flags: Any, values: Any, name: str | None = None) -> None:
        setattr(flags, self.dest, list(chain(getattr(flags, self.dest), *values)))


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
