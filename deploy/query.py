"""Sends one prompt to a running server and prints the answer: `python -m deploy.query --prompt TEXT`."""

import argparse
import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from http.client import HTTPException
from typing import Any

from deploy.cli.arguments import ArgumentParser, fail, quiet_ctrl_c, utf8, write_out
from deploy.errors import ServerError
from deploy.triton_client import GenerateClient, add_client_flags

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
    try:
        server, parameters = GenerateClient.from_flags(flags), _parameters(flags)
    except ValueError as error:
        parser.error(str(error))
    prompt = json.dumps([{"role": "user", "content": flags.prompt}]) if flags.chat else flags.prompt
    try:
        for piece in (_stream if flags.stream else _infer)(server, prompt, flags.chat, parameters):
            write_out(piece)
        write_out("\n")
    except ServerError as error:
        fail(str(error))


def _build_parser(prog: str) -> ArgumentParser:
    parser = ArgumentParser(prog=prog, description="Send one prompt to a running server.", allow_abbrev=False)
    add = parser.add_argument
    add("-p", "--prompt", type=utf8, required=True, help="the text to continue")
    add("--chat", action="store_true", help="send the prompt as a user's message, in the chat template")
    add("-es", "--stream", "--enable_streaming", action="store_true", help="print the answer as it is made")
    add("-mol", "--max_output_len", type=int, default=256, metavar="N", help="most new tokens (default: 256)")
    add("-tk", "--top_k", type=int, metavar="K", help="sample from the K likeliest tokens; 0 is all")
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
    return values


def _stream(server: GenerateClient, prompt: str, is_chat: bool, parameters: dict[str, float]) -> Iterator[str]:
    client = replace(server, model_name=re.sub("_(nemo|stream)$", "", server.model_name))
    renamed = {_PARAMETERS[name]: value for name, value in parameters.items()}
    for reply in client.replies(prompt, renamed, stream=True, apply_chat_template=is_chat):
        yield reply["text_output"]


def _infer(server: GenerateClient, prompt: str, is_chat: bool, parameters: dict[str, float]) -> Iterator[str]:
    """In NeMo's format, which is also all that a stock PyTriton serves."""
    # Imported here, so that `--help` does not wait for them.
    import numpy as np
    from tritonclient import grpc, http, utils

    address = server.address
    tensors = {"prompts": np.array([[prompt.encode()]], dtype=object), "apply_chat_template": np.array([[is_chat]])}
    for name, value in parameters.items():
        tensors[name] = np.array([[value]], dtype=np.float32 if isinstance(value, float) else np.int64)
    options: dict[str, Any] = {"headers": address.key_headers(server.api_key)}
    if address.scheme == "grpc":
        protocol, client_options, options["client_timeout"] = grpc, {}, server.timeout
    else:
        protocol, client_options = http, {"network_timeout": server.timeout}
    inputs = [
        protocol.InferInput(name, tensor.shape, utils.np_to_triton_dtype(tensor.dtype)).set_data_from_numpy(tensor)
        for name, tensor in tensors.items()
    ]
    try:
        with (
            contextlib.redirect_stderr(None),  # gevent, under the HTTP client, reports a Ctrl-C there
            contextlib.closing(protocol.InferenceServerClient(address.host_and_port, **client_options)) as client,
        ):
            reply = client.infer(
                server.model_name, inputs, outputs=[protocol.InferRequestedOutput("outputs")], **options
            )
    except utils.InferenceServerException as error:
        raise address.refusal(error.message()) from None
    except TimeoutError:
        raise ServerError(f"{address}: no answer within {server.timeout:g} s") from None
    except (OSError, HTTPException) as error:
        raise address.unreachable(error) from None
    yield reply.as_numpy("outputs")[0, 0].decode(errors="replace")


if __name__ == "__main__":
    main()
