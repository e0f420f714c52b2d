"""The flags of `python -m deploy.verify`, and its table."""

import argparse
import sys
from collections.abc import Sequence

from deploy.cli.arguments import ArgumentParser, fail, positive_int, quiet_ctrl_c, utf8, write_out
from deploy.errors import ServerError
from deploy.triton_client import add_client_flags, read_client_flags
from deploy.verify.checks import Checks
from deploy.verify.reference import Reference

PROMPTS = (
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Ein kleiner Fuchs 🦊 lief über die Straße und",
    "A harbour master keeps a log of every ship: its name, its cargo, the tide on which it came and the berth "
    "that it was given. One foggy morning she found an entry in a hand that was not her own. It said that",
)


@quiet_ctrl_c()
def main(argv: Sequence[str] | None = None, prog: str = "python -m deploy.verify") -> None:
    parser = _build_parser(prog)
    flags = parser.parse_args(argv)
    if not flags.tolerance >= 0:
        parser.error(f"--tolerance must be at least 0, got {flags.tolerance}")
    try:
        connect = read_client_flags(flags)
    except ValueError as error:
        parser.error(str(error))
    try:
        # The server first, so that a wrong address shows before a large model loads.
        checks = Checks(connect, flags.prompt or PROMPTS, flags.max_output_len, flags.tolerance)
        passed = True
        for verdict in checks.run(_load_reference(flags)):
            write_out(f"{'pass' if verdict.passed else 'FAIL'}  {verdict.name:<23} {verdict.detail}\n")
            passed &= verdict.passed
    except ServerError as error:
        fail(str(error))
    sys.exit(0 if passed else 1)


def _load_reference(flags: argparse.Namespace) -> Reference:
    try:
        return Reference(flags)
    except Exception as error:  # transformers has no error type of its own
        raise ServerError(f"transformers cannot load {flags.hf_model_id_path}: {error}") from error


def _build_parser(prog: str) -> ArgumentParser:
    parser = ArgumentParser(prog=prog, description="Check a running server against transformers.", allow_abbrev=False)
    add_client_flags(parser)
    add = parser.add_argument_group("reference").add_argument
    add("-hp", "--hf_model_id_path", required=True, metavar="MODEL", help="what the server should be serving")
    add("--revision", help="its branch, tag or commit on the hub (default: main)")
    add("--hf_peft_model_id_path", metavar="ADAPTER", help="its LoRA adapter")
    add("--tokenizer_id_path", metavar="TOKENIZER", help="(default: the model's)")
    add("-trc", "--trust_remote_code", action="store_true", help="run Python code that comes with the checkpoint")
    add(
        "-td", "--torch_dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="(default: float32)"
    )
    add("--device", default="cpu", help="where transformers runs (default: cpu)")
    add = parser.add_argument_group("checks").add_argument
    add("-p", "--prompt", type=utf8, action="append", help="a prompt to use instead of ours; repeat it for more")
    add("-mol", "--max_output_len", type=positive_int, default=24, metavar="N", help="tokens to compare (default: 24)")
    add("--tolerance", type=float, default=0.1, help="the mean log-prob error that rounding may cause (default: 0.1)")
    return parser


if __name__ == "__main__":
    main()
