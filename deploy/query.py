"""Sends one prompt to a running server and prints the answer: `python -m deploy.query --prompt TEXT`."""

import argparse
import contextlib
import json
import os
import sys
from http.client import HTTPException
from urllib.parse import urlsplit

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from deploy.cli import ArgumentParser, fail, positive_seconds

_DEFAULT_PORTS = {"http": 8000, "grpc": 8001}
_PARAMETER_DTYPES = {
    "max_output_len": np.int64,
    "top_k": np.int64,
    "top_p": np.float32,
    "temperature": np.float32,
    "random_seed": np.int64,
}


def main() -> None:
    parser = _build_parser()
    flags = parser.parse_args()
    try:
        scheme, host_and_port = _split_url(flags.url)
        tensors = _build_tensors(flags)
    except ValueError as error:
        parser.error(str(error))
    try:
        answer = _infer(scheme, host_and_port, flags.model_name, tensors, flags.timeout)
    except InferenceServerException as error:
        fail(f"{scheme}://{host_and_port}: {error.message()}")
    except TimeoutError:
        fail(f"{scheme}://{host_and_port}: no answer within {flags.timeout:g} s")
    except (OSError, HTTPException) as error:
        fail(f"cannot reach a Triton server at {scheme}://{host_and_port}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    # As bytes, so that a terminal with a narrow locale cannot make a good answer fail.
    sys.stdout.buffer.write(answer + b"\n")


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="python -m deploy.query", description="Send one prompt to a running server.", allow_abbrev=False
    )
    add = parser.add_argument
    add("-p", "--prompt", required=True, help="the text to continue")
    add("--chat", action="store_true", help="send the prompt as a user's message, in the chat template")
    add("-u", "--url", default="http://127.0.0.1:8000", help="http:// or grpc:// (default: %(default)s)")
    add("-mn", "--model_name", default="llm", help="the server's model name (default: llm)")
    add("-mol", "--max_output_len", type=int, metavar="N", help="most new tokens (default: 256)")
    add("-tk", "--top_k", type=int, metavar="K", help="sample from the K likeliest tokens; 0 is all")
    add("-tpp", "--top_p", type=float, metavar="P", help="sample from the likeliest tokens that sum to P")
    add("-t", "--temperature", type=float, help="sample at this temperature (default: greedy)")
    add("--random_seed", type=int, metavar="SEED", help="makes sampling repeatable")
    add("--timeout", type=positive_seconds, default=600.0, metavar="SECONDS", help="(default: 600)")
    return parser


def _split_url(url: str) -> tuple[str, str]:
    expected = f"--url must look like http://HOST:PORT or grpc://HOST:PORT, got {url!r}"
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = parts.port
    except ValueError:
        raise ValueError(expected) from None
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or parts.path.strip("/"):
        raise ValueError(expected)
    return parts.scheme, parts.netloc if port else f"{parts.netloc}:{_DEFAULT_PORTS[parts.scheme]}"


def _build_tensors(flags: argparse.Namespace) -> dict[str, np.ndarray]:
    prompt = json.dumps([{"role": "user", "content": flags.prompt}]) if flags.chat else flags.prompt
    tensors = {
        "prompts": np.array([[os.fsencode(prompt)]], dtype=object),
        "apply_chat_template": np.array([[flags.chat]]),
    }
    values = {name: getattr(flags, name) for name in _PARAMETER_DTYPES}
    if flags.top_k is None and (flags.temperature is not None or flags.top_p is not None):
        # The server's top_k defaults to 1, under which neither flag would have any effect.
        values["top_k"] = 0
    for name, value in values.items():
        if value is not None:
            try:
                tensors[name] = np.array([[value]], dtype=_PARAMETER_DTYPES[name])
            except OverflowError:
                raise ValueError(f"--{name} must fit in 64 bits, got {value}") from None
    return tensors


def _infer(scheme: str, host_and_port: str, model_name: str, tensors: dict[str, np.ndarray], timeout: float) -> bytes:
    if scheme == "grpc":
        protocol, client_options, call_options = tritonclient.grpc, {}, {"client_timeout": timeout}
    else:
        protocol, client_options, call_options = tritonclient.http, {"network_timeout": timeout}, {}
    inputs = []
    for name, tensor in tensors.items():
        infer_input = protocol.InferInput(name, tensor.shape, np_to_triton_dtype(tensor.dtype))
        inputs.append(infer_input.set_data_from_numpy(tensor))
    outputs = [protocol.InferRequestedOutput("outputs")]
    with contextlib.closing(protocol.InferenceServerClient(host_and_port, **client_options)) as client:
        return client.infer(model_name, inputs, outputs=outputs, **call_options).as_numpy("outputs")[0, 0]


if __name__ == "__main__":
    main()
