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
from deploy.launcher.model_flags import (
    DEFAULT_NAME,
    add_several_models_flags,
    chosen_source,
    forget_sources,
    models_of,
    name_models,
    sources,
    split_by_model,
)
from deploy.launcher.nemo_flags import add_nemo_flags, apply_nemo_flags, with_long_forms
from deploy.launcher.ports import OPENAI_PORT, TRITON_PORTS, choose_listeners
from deploy.launcher.vllm_flags import add_vllm_flags
from deploy.settings import (
    API_KEY_VARIABLE,
    LOOPBACK,
    MAX_REQUEST_BYTES,
    check_admin,
    check_api_key,
    check_model_name,
)

# These stand among the server's flags in `--help`, but each model has its own.
_NAMING = ("triton_model_name", "served_model_name")
_PER_MODEL = (*_NAMING, "primary_format", "generation_config")


def parse_flags(argv: Sequence[str] | None, prog: str) -> argparse.Namespace:
    """The checked flags, with `listeners`, `added_models` and `notes` for the user added. Exits on a bad one."""
    parser = build_parser(prog)
    first, *sections = map(with_long_forms, split_by_model(sys.argv[1:] if argv is None else argv))
    flags, added = parser.parse_args(first), []
    try:
        if flags.config is not None:
            from deploy.launcher.config_file import apply_entries, read_config

            config, typed, flags = read_config(flags.config), flags, parser.parse_args([])
            apply_entries(parser, flags, config.settings)
            if sources(typed):  # it wins, under whichever flag the file names its own
                forget_sources(flags)
            parser.parse_args(first, flags)
            for name, entries in config.models.items():
                apply_entries(parser, model := _inherited(parser, flags, name), entries)
                added.append(_added_model(parser, flags, name, model))
        for words in sections:
            name, _ = parser.parse_args(words).add_model
            added.append(_added_model(parser, flags, name, parser.parse_args(words, _inherited(parser, flags, name))))
        if sources(flags) or not added:
            _check_model(flags)
        flags.added_models = added
        name_models(models_of(flags))
        check_api_key(flags.api_key)
        flags.admin_folder = flags.admin_folder and os.path.expanduser(flags.admin_folder)
        check_admin(flags.admin_routes, flags.admin_folder, flags.api_key)
        choose_listeners(flags)
        if flags.cors_origins:
            from deploy.openai.cors import checked_origins

            checked_origins(flags.cors_origins)
    except ValueError as error:
        parser.error(str(error))
    return flags


def _check_model(flags: argparse.Namespace) -> None:
    check_model_name(flags.triton_model_name)
    apply_nemo_flags(flags)
    flags.hf_model_id_path = chosen_source(flags)
    flags.primary_format = flags.primary_format or "nemo"


def _inherited(parser: ArgumentParser, flags: argparse.Namespace, name: str) -> argparse.Namespace:
    """What an added model starts from."""
    if sources(flags):
        values = vars(parser.parse_args([])) | {each: getattr(flags, each) for each in _server_settings()}
    elif named := [each for each in _NAMING if getattr(flags, each) != parser.get_default(each)]:
        raise ValueError(f"--{named[0]} names one model, so it cannot be given for all of them")
    else:
        values = vars(flags)
    return argparse.Namespace(**values | {"triton_model_name": name, "notes": []})


def _added_model(
    parser: ArgumentParser, flags: argparse.Namespace, name: str, model: argparse.Namespace
) -> argparse.Namespace:
    try:
        for each in _server_settings():
            if getattr(model, each) != getattr(flags, each):
                raise ValueError(f"--{each} is for the whole server, so it must come before the models")
        if model.triton_model_name != name:
            raise ValueError("--triton_model_name would rename it; use --served_model_name for more names")
        _check_model(model)
    except ValueError as error:
        raise ValueError(f"the model {name}: {error}") from None
    flags.notes = [*flags.notes, *(f"{name}: {note}" for note in model.notes)]
    return model


def _server_settings() -> list[str]:
    parser = ArgumentParser()
    for add_flags in (_add_server_flags, _add_openai_flags, _add_operations_flags):
        add_flags(parser)
    return ["config", *(name for name in vars(parser.parse_args([])) if name not in _PER_MODEL)]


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
        description="Serve language models through NVIDIA Triton and the OpenAI API.",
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
    add_several_models_flags(parser)
    _add_server_flags(parser)
    _add_openai_flags(parser)
    _add_operations_flags(parser)
    add_nemo_flags(parser)
    add_vllm_flags(parser)
    return parser


def _add_server_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("-tmn", "--triton_model_name", default=DEFAULT_NAME, metavar="NAME", help="name to serve as (default: llm)")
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
        "--admin_routes",
        action="store_true",
        help="open the OpenAI port's routes for adapters, sleep, new weights and the prefix cache; needs a key",
    )
    add("--admin_folder", metavar="FOLDER", help="the one folder from which those routes may read (default: none)")
    add(
        "--triton_admin_routes",
        action="store_true",
        help="open Triton's shared memory, trace, logging and repository index routes, behind the key",
    )
    add("--no_request_log", action="store_true", help="do not log a line for each request")
    add("--log_prompts", action="store_true", help="log the start of each prompt and of its answer")
    add("-dm", "--debug_mode", action="store_true", help="show Triton's verbose log, and tracebacks")
