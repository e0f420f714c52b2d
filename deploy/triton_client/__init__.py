"""An asyncio client for a running Triton server. A protocol's libraries are imported only once it is chosen."""

import argparse
import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, aclosing
from functools import partial

from deploy.cli.arguments import positive_seconds
from deploy.settings import API_KEY_VARIABLE, check_api_key
from deploy.triton_client.address import TritonAddress
from deploy.triton_client.client import TritonClient

Connect = Callable[[], AbstractAsyncContextManager[TritonClient]]


def connect(
    address: TritonAddress, model_name: str, api_key: str | None = None, timeout: float | None = None
) -> AbstractAsyncContextManager[TritonClient]:
    if address.scheme == "grpc":
        from deploy.triton_client.over_grpc import GrpcClient

        return aclosing(GrpcClient(address, model_name, api_key, timeout))
    from deploy.triton_client.over_http import HttpClient

    return aclosing(HttpClient(address, model_name, api_key, timeout))


def add_client_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("-u", "--url", default="http://127.0.0.1:8000", help="http:// or grpc:// (default: %(default)s)")
    add("-mn", "--model_name", default="llm", metavar="NAME", help="the server's model name (default: llm)")
    add("--api_key", default=os.environ.get(API_KEY_VARIABLE), metavar="KEY", help=f"(default: ${API_KEY_VARIABLE})")
    add("--timeout", type=positive_seconds, default=600.0, metavar="SECONDS", help="for each call (default: 600)")


def read_client_flags(flags: argparse.Namespace) -> Connect:
    """Raises `ValueError`."""
    check_api_key(flags.api_key)
    return partial(connect, TritonAddress.parse(flags.url), flags.model_name, flags.api_key, flags.timeout)
