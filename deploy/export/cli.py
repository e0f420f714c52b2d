"""The flags of `tideloop export`."""

import argparse
import logging
import signal
import sys
from collections.abc import Sequence
from typing import Any

from deploy.cli.arguments import ArgumentParser, fail, positive_seconds, quiet_ctrl_c, write_out
from deploy.cli.engine_flags import WIRE_FORMATS, add_runtime_flags, engine_options, flag_of
from deploy.export.destination import ExportError
from deploy.export.formats import WRITERS, export


@quiet_ctrl_c()
def main(argv: Sequence[str] | None = None, prog: str = "python -m deploy.export") -> None:
    parser = _build_parser(prog)
    flags = parser.parse_args(argv)
    from engine.errors import EngineError  # not before, so that --help is quick

    options = _given_options(parser, flags)
    logging.basicConfig(format="warning: %(message)s")
    # As an exception, the signal lets the temporary folder be removed.
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        out = export(
            flags.model, flags.out, flags.format, overwrite=flags.overwrite, progress=not flags.quiet, **options
        )
    except (ExportError, EngineError, ValueError) as error:
        fail(str(error))
    finally:
        signal.signal(signal.SIGTERM, previous)
    write_out(f"Wrote {out}\n")


def _given_options(parser: ArgumentParser, flags: argparse.Namespace) -> dict[str, Any]:
    own = {name: getattr(flags, name) for name in ("triton_model_name", "primary_format", "request_timeout", "engine")}
    options = engine_options(flags) | own
    return {name: value for name, value in options.items() if value != parser.get_default(flag_of(name))}


def _build_parser(prog: str) -> ArgumentParser:
    parser = ArgumentParser(prog=prog, description="Write a model in another format.", allow_abbrev=False)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id, a Hugging Face folder, a GGUF file, or a Megatron or NeMo checkpoint")
    add("out", metavar="OUT", help="the folder to make")
    add("--format", choices=WRITERS, required=True, help="a folder for transformers, or a repository for Triton")
    add("--overwrite", action="store_true", help="replace the model in OUT, once the new one is written")
    add("--revision", help="a branch, tag or commit of a model on the hub (default: main)")
    add("--tokenizer_id_path", metavar="TOKENIZER", help="(default: the model's)")
    add("--hf_peft_model_id_path", metavar="ADAPTER", help="a LoRA adapter to merge into the weights")
    add("-trc", "--trust_remote_code", action="store_true", help="run Python code that comes with the checkpoint")
    add("-q", "--quiet", action="store_true", help="show no progress")
    add = parser.add_argument_group(
        "--format triton", "These, and the flags below, set up the served model."
    ).add_argument
    add("-tmn", "--triton_model_name", metavar="NAME", help="(default: as `tideloop serve` names that format)")
    add("--primary_format", choices=WIRE_FORMATS, help="the tensors that it takes (default: vllm_backend)")
    add("--request_timeout", type=positive_seconds, metavar="SECONDS", help="the longest a request may take")
    add_runtime_flags(parser)
    return parser
