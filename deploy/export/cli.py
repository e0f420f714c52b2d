"""The flags of `tideloop export`."""

import logging
import signal
import sys
from collections.abc import Sequence

from deploy.cli.arguments import ArgumentParser, fail, quiet_ctrl_c, write_out
from deploy.export.destination import ExportError
from deploy.export.formats import WRITERS, export
from engine.errors import EngineError


@quiet_ctrl_c()
def main(argv: Sequence[str] | None = None, prog: str = "python -m deploy.export") -> None:
    flags = vars(_build_parser(prog).parse_args(argv))
    logging.basicConfig(format="warning: %(message)s")
    # As an exception, the signal lets the temporary folder be removed.
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        out = export(**flags)
    except (ExportError, EngineError, ValueError) as error:
        fail(str(error))
    finally:
        signal.signal(signal.SIGTERM, previous)
    write_out(f"Wrote {out}\n")


def _build_parser(prog: str) -> ArgumentParser:
    parser = ArgumentParser(prog=prog, description="Write a model in another format.", allow_abbrev=False)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id, a Hugging Face folder, or a Megatron or NeMo checkpoint")
    add("out", metavar="OUT", help="the folder to make")
    add("--format", choices=WRITERS, required=True, help="hf is a folder that transformers loads")
    add("--overwrite", action="store_true", help="replace the model in OUT, once the new one is written")
    add("--tokenizer_id_path", dest="tokenizer", metavar="TOKENIZER", help="(default: the model's)")
    add("--hf_peft_model_id_path", dest="adapter", metavar="ADAPTER", help="a LoRA adapter to merge into the weights")
    add("-trc", "--trust_remote_code", action="store_true", help="run Python code that comes with the checkpoint")
    add("-q", "--quiet", dest="progress", action="store_false", help="show no progress")
    return parser
