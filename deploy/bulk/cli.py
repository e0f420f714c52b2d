"""The command: `python -m deploy.bulk`."""

import argparse
import asyncio
import gc
import json
import os
import pkgutil
import runpy
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, fields
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any, get_args

from deploy.bulk.errors import BulkError
from deploy.bulk.job import Job
from deploy.bulk.options import CHOICES, Options
from deploy.bulk.source import open_source
from deploy.cli.arguments import ArgumentParser, fail, quiet_ctrl_c, write_out
from deploy.cli.engine_flags import add_engine_flags, load_engine
from deploy.errors import ServerError

_FLAGS = [option for option in fields(Options) if get_args(option.type)]
# The option that opens each section of --help.
_SECTIONS = {
    "input_file": "files",
    "base_url": "target: --base_url, --triton_url, or --hf_model_id_path below",
    "prompt_config": "prompts",
    "tokens_to_generate": "generation",
    "generation_key": "output rows",
    "max_concurrent_requests": "pace",
}
# NeMo-Skills has these under `inference.`, too.
_INFERENCE = "tokens_to_generate temperature top_k top_p min_p repetition_penalty random_seed top_logprobs timeout"
_METAVARS = {int: "N", float: "X", os.PathLike[str]: "FILE"}
# With Python's 700, the collector keeps walking the objects of thousands of requests in flight.
_ALLOCATIONS_PER_COLLECTION = 50_000


@quiet_ctrl_c()
def main(argv: Sequence[str] | None = None, prog: str = "python -m deploy.bulk") -> None:
    parser = build_parser(prog)
    flags = parser.parse_args(argv)
    try:
        options = Options(engine=_engine_loader(flags), **{flag.name: getattr(flags, flag.name) for flag in _FLAGS})
        job = Job(options, show=lambda text: write_out(f"{text}\n"))
    except ValueError as error:
        parser.error(str(error))
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    previous_handler = signal.signal(signal.SIGTERM, _as_ctrl_c)
    problem, status = None, 1
    try:
        job.run()
    except (BulkError, ServerError) as error:
        problem = str(error)
    except KeyboardInterrupt:
        problem, status = job.with_resume_hint("interrupted"), 130
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    if job.has_begun or not (problem or flags.dry_run):
        print(job.summary, file=sys.stderr)
    if problem:
        fail(problem, status)


def build_parser(prog: str) -> ArgumentParser:
    parser = ArgumentParser(
        prog=prog,
        usage="%(prog)s --input_file FILE --output_file FILE --base_url URL [options]",
        description="Generate an answer for every row of a file.",
        allow_abbrev=False,
    )
    for option in _FLAGS:
        if option.name in _SECTIONS:
            section = parser.add_argument_group(_SECTIONS[option.name])
        names = [f"--{option.name}", *([f"--inference.{option.name}"] if option.name in _INFERENCE.split() else [])]
        section.add_argument(*names, **_argument(option))
    add_engine_flags(parser, model_required=False)
    return parser


def _argument(option: Field[Any]) -> dict[str, Any]:
    (declared, _, meaning), name, default = get_args(option.type), option.name, option.default
    shared = {"help": meaning, "default": default}
    if declared in (bool, bool | None):
        return {**shared, "action": "store_true" if default is False else argparse.BooleanOptionalAction}
    if default == ():
        return {**shared, "action": "extend", "nargs": "+", "default": [], "metavar": name.split("_")[-1].upper()}
    if default not in (None, MISSING):
        shared["help"] = f"{meaning} (default: {default})"
    if name in CHOICES:
        return {**shared, "choices": CHOICES[name]}
    kind, *_ = get_args(declared) or [declared]  # of `int | None`, `int`
    readers = {"extra_body": _json, "response_format": _response_format, "postprocess": _imported}
    return {
        **shared,
        "type": readers.get(name, kind if kind in (int, float) else str),
        "required": default is MISSING,
        "metavar": "JSON" if name == "extra_body" else _METAVARS.get(kind, "TEXT"),
    }


def _engine_loader(flags: argparse.Namespace) -> Callable[[], Any] | None:
    if flags.hf_model_id_path is not None:
        return partial(load_engine, flags)
    engine_flags = argparse.ArgumentParser()
    add_engine_flags(engine_flags, model_required=False)
    for name, default in vars(engine_flags.parse_args([])).items():
        if getattr(flags, name) != default:
            raise ValueError(f"--{name} is for a model in this process, and needs --hf_model_id_path")
    return None


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"is not valid JSON: {error}") from None


def _response_format(text: str) -> Any:
    if text.lstrip().startswith("{"):
        return _json(text)
    if ":" in text and not os.path.exists(text):
        return _imported(text)
    try:
        with open_source(text) as source:
            rows = list(islice(source.rows(), 2))
    except BulkError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if rows and rows[0].problem:
        raise argparse.ArgumentTypeError(f"{text}, line {rows[0].line}: {rows[0].problem}")
    if len(rows) != 1:
        raise argparse.ArgumentTypeError(f"{text} must hold exactly one JSON object")
    return rows[0].fields


def _imported(text: str) -> Any:
    module, _, name = text.rpartition(":")
    if "" not in sys.path:
        sys.path.append("")  # `python -m` has the working folder there, and an installed command does not
    try:
        return runpy.run_path(module)[name] if module.endswith(".py") else pkgutil.resolve_name(text)
    except Exception as error:  # the user's module can raise anything
        raise argparse.ArgumentTypeError(f"cannot load {text}: {type(error).__name__}: {error}") from None


def _as_ctrl_c(number: int, frame: FrameType | None) -> None:
    handler = signal.getsignal(signal.SIGINT)  # while the loop runs, this one cancels the job cleanly
    if callable(handler):
        handler(number, frame)
        return
    # Ctrl-C is ignored, as in a shell's background job. Raising here could land in the middle of any task.
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        raise KeyboardInterrupt from None
    loop.call_soon_threadsafe(signal.default_int_handler, number, None)
