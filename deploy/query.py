"""Sends one prompt to a running server and prints the answer: `python -m deploy.query --prompt TEXT`."""

import argparse
import asyncio
import json
import re
from collections.abc import Sequence

from deploy.cli.arguments import ArgumentParser, fail, quiet_ctrl_c, utf8, write_out
from deploy.errors import ServerError
from deploy.triton_client import Connect, add_client_flags, read_client_flags

# Each parameter's name as a flag and as one of NeMo's inputs, and its name for the model that streams.
_PARAMETERS = {
    "max_output_len": "max_tokens",
    "top_k": "top_k",
    "top_p": "top_p",
    "temperature": "temperature",
    "random_seed": "seed",
}


@quiet_ctrl_c()
def main(argv: Sequence[str] | None = None, prog: str = "python -m deploy.query") -> None:
    parser = _build_parser(prog)
    flags = parser.parse_args(argv)
    if flags.stream:
        flags.model_name = re.sub("_(nemo|stream)$", "", flags.model_name)
    try:
        connect, parameters = read_client_flags(flags), _parameters(flags)
    except ValueError as error:
        parser.error(str(error))
    try:
        asyncio.run(_print_answer(connect, flags, parameters))
    except ServerError as error:
        fail(str(error))


def _build_parser(prog: str) -> ArgumentParser:
    parser = ArgumentParser(prog=prog, description="Send one prompt to a running server.", allow_abbrev=False)
    add = parser.add_argument
    add("-p", "--prompt", type=utf8, required=True, help="the text to continue")
    add("--chat", action="store_true", help="send the prompt as a user's message, in the chat template")
    add("-es", "--stream", "--enable_streaming", action="store_true", help="print the answer as it is made")
    add("-mol", "--max_output_len", type=int, default=256, metavar="N", help="most new tokens (default: 256)")
    add("-tk", "--top_k", type=int, metavar="K", help="sample from the K likeliest tokens; 0 or -1 is all")
    add("-tpp", "--top_p", type=float, metavar="P", help="sample from the likeliest tokens that sum to P")
    add("-t", "--temperature", type=float, help="sample at this temperature (default: greedy)")
    add("--random_seed", type=int, metavar="SEED", help="makes sampling repeatable")
    add_client_flags(parser)
    return parser


def _parameters(flags: argparse.Namespace) -> dict[str, float]:
    values = {name: value for name in _PARAMETERS if (value := getattr(flags, name)) is not None}
    for name, value in values.items():
        if not -(2**63) <= value < 2**63:
            raise ValueError(f"--{name} must be a number that fits in 64 bits, got {value}")
    # Under a top_k of 1, neither of these flags would have any effect.
    values.setdefault("top_k", 0 if values.keys() & {"temperature", "top_p"} else 1)
    if values["top_k"] == -1:  # as vLLM turns it off; NeMo's format has only 0
        values["top_k"] = 0
    return values


async def _print_answer(connect: Connect, flags: argparse.Namespace, parameters: dict[str, float]) -> None:
    prompt = json.dumps([{"role": "user", "content": flags.prompt}]) if flags.chat else flags.prompt
    async with connect() as client:
        if flags.stream:
            renamed = {_PARAMETERS[name]: value for name, value in parameters.items()}
            async for reply in client.generate(prompt, renamed, stream=True, apply_chat_template=flags.chat):
                write_out(reply["text_output"])
        else:
            write_out(await client.infer(prompts=prompt, apply_chat_template=flags.chat, **parameters))
    write_out("\n")


if __name__ == "__main__":
    main()
