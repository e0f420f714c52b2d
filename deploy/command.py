"""The `tideloop` command. It imports only the tool that is asked for."""

import argparse
import importlib
import sys

from deploy.cli.arguments import ArgumentParser, quiet_ctrl_c

TOOLS = {
    "serve": ("deploy.serve_triton", "serve a model to Triton, NeMo and OpenAI clients"),
    "query": ("deploy.query", "send one prompt to a running server"),
    "bulk": ("deploy.bulk", "generate for every row of a file"),
    "verify": ("deploy.verify.__main__", "check a running server against transformers"),
    "export": ("deploy.export.cli", "write a model as a Hugging Face folder or a Triton repository"),
}


@quiet_ctrl_c()
def main() -> None:
    from importlib.metadata import version

    parser = ArgumentParser(
        prog="tideloop",
        usage="%(prog)s COMMAND [FLAGS]",
        description="\n".join(["commands:", *(f"  {name:<8}{purpose}" for name, (_, purpose) in TOOLS.items())]),
        epilog="`tideloop COMMAND --help` lists a command's flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"tideloop {version('tideloop')}")
    parser.add_argument("command", choices=TOOLS, metavar="COMMAND", help=argparse.SUPPRESS)
    name = parser.parse_args(sys.argv[1:2]).command
    sys.exit(importlib.import_module(TOOLS[name][0]).main(sys.argv[2:], prog=f"tideloop {name}"))
