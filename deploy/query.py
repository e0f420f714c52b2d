"""Sends one prompt to a running server and prints the answer: `python -m deploy.query --prompt TEXT`."""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from http.client import HTTPException

import numpy as np
from tritonclient.utils import InferenceServerException

from deploy.cli import ArgumentParser, fail, positive_seconds
from deploy.query_client import QueryClient

_PARAMETER_DTYPES = {
    "max_output_len": np.int64,
    "top_k": np.int64,
    "top_p": np.float32,
    "temperature": np.float32,
    "random_seed": np.int64,
}


def main(argv: Sequence[str] | None = None, prog: str = "python -m deploy.query") -> None:
    parser = _build_parser(prog)
    flags = parser.parse_args(argv)
    try:
        client = QueryClient(flags.url, flags.timeout, flags.api_key or os.environ.get("TIDELOOP_API_KEY"))
        tensors = _build_tensors(flags)
    except ValueError as error:
        parser.error(str(error))
    try:
        for piece in _pieces(client, flags, tensors):
            # As bytes, so that a terminal with a narrow locale cannot make a good answer fail.
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def _build_parser(prog: str) -> ArgumentParser:
    parser = ArgumentParser(prog=prog, description="Send one prompt to a running server.", allow_abbrev=False)
    add = parser.add_argument
    add("-p", "--prompt", required=True, help="the text to continue")
    add("--chat", action="store_true", help="send the prompt as a user's message, in the chat template")
    add("-es", "--stream", "--enable_streaming", action="store_true", help="print the answer as it is made")
    add("-u", "--url", default="http://127.0.0.1:8000", help="http:// or grpc:// (default: %(default)s)")
    add("-mn", "--model_name", default="llm", help="the server's model name (default: llm)")
    add("--api_key", metavar="KEY", help="the server's key (default: $TIDELOOP_API_KEY)")
    add("-mol", "--max_output_len", type=int, metavar="N", help="most new tokens (default: 256)")
    add("-tk", "--top_k", type=int, metavar="K", help="sample from the K likeliest tokens; 0 is all")
    add("-tpp", "--top_p", type=float, metavar="P", help="sample from the likeliest tokens that sum to P")
    add("-t", "--temperature", type=float, help="sample at this temperature (default: greedy)")
    add("--random_seed", type=int, metavar="SEED", help="makes sampling repeatable")
    add("--timeout", type=positive_seconds, default=600.0, metavar="SECONDS", help="(default: 600)")
    return parser


def _build_tensors(flags: argparse.Namespace) -> dict[str, np.ndarray]:
    prompt = json.dumps([{"role": "user", "content": flags.prompt}]) if flags.chat else flags.prompt
    try:
        tensors = {"prompts": np.array([[os.fsencode(prompt).decode()]], dtype=object)}
    except UnicodeDecodeError:
        raise ValueError("--prompt is not valid UTF-8") from None
    tensors["apply_chat_template"] = np.array([[flags.chat]])
    values = {name: getattr(flags, name) for name in _PARAMETER_DTYPES}
    if flags.top_k is None and (flags.temperature is not None or flags.top_p is not None):
        # The server's top_k defaults to 1, under which neither flag would have any effect.
        values["top_k"] = 0
    for name, value in values.items():
        if value is not None:
            limits = (np.iinfo if isinstance(value, int) else np.finfo)(_PARAMETER_DTYPES[name])
            if not limits.min <= value <= limits.max:
                raise ValueError(f"--{name} must be a number that fits in {limits.bits} bits, got {value}")
            tensors[name] = np.array([[value]], dtype=_PARAMETER_DTYPES[name])
    return tensors


def _pieces(client: QueryClient, flags: argparse.Namespace, tensors: dict[str, np.ndarray]) -> Iterator[bytes]:
    """What to print. A failure to get it ends the process."""
    try:
        if flags.stream:
            printed = 0
            for text in client.stream(flags.model_name.removesuffix("_stream") + "_stream", tensors):
                yield text[printed:]
                printed = len(text)
        else:
            yield client.infer(flags.model_name, tensors)
        yield b"\n"
    except InferenceServerException as error:
        fail(f"{client.url}: {error.message()}")
    except TimeoutError:
        fail(f"{client.url}: no answer within {flags.timeout:g} s")
    except (OSError, HTTPException) as error:
        fail(f"cannot reach a Triton server at {client.url}: {error}")


if __name__ == "__main__":
    main()
