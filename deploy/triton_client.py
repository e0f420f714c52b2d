"""A small blocking client for the `_generate` model of a running server, over HTTP or gRPC."""

import argparse
import contextlib
import json
import os
import queue
import re
from collections.abc import Generator
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, IncompleteRead
from typing import Any, Self
from urllib.parse import quote, urlsplit

from deploy.cli.arguments import positive_seconds
from deploy.errors import ServerError
from deploy.settings import API_KEY_VARIABLE, HOST_PATTERN, TRITON_KEY_HEADER, check_api_key

_DEFAULT_PORTS = {"http": 8000, "grpc": 8001}
_KEY_HEADERS = {"http": TRITON_KEY_HEADER, "grpc": f"triton-grpc-protocol-{TRITON_KEY_HEADER}"}
_HOST_AND_PORT = re.compile(rf"({HOST_PATTERN}|\[[0-9A-Fa-f:.]+\])(:[0-9]+)?")

Replies = Generator[dict[str, Any], None, None]


@dataclass(frozen=True)
class TritonAddress:
    scheme: str
    host_and_port: str

    @classmethod
    def parse(cls, url: str) -> Self:
        expected = f"the URL must look like http://HOST:PORT or grpc://HOST:PORT, got {url!r}"
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port
        except ValueError:
            raise ValueError(expected) from None
        has_more = parts.path.strip("/") or parts.query or parts.fragment
        if parts.scheme not in _DEFAULT_PORTS or not _HOST_AND_PORT.fullmatch(parts.netloc) or port == 0 or has_more:
            raise ValueError(expected)
        return cls(parts.scheme, parts.netloc if port else f"{parts.netloc}:{_DEFAULT_PORTS[parts.scheme]}")

    def key_headers(self, api_key: str | None) -> dict[str, str]:
        return {_KEY_HEADERS[self.scheme]: api_key} if api_key else {}

    def refusal(self, message: object) -> ServerError:
        """For what a client library calls the server's error, though it may come from no Triton at all."""
        if not isinstance(message, str) or message.startswith("an exception occurred in the client"):
            return self.unreachable("something else answers there")
        if message.startswith("failed to connect"):
            return self.unreachable(message)
        return ServerError(f"{self}: {message}")

    def unreachable(self, cause: object) -> ServerError:
        if isinstance(cause, ValueError | HTTPException) and not isinstance(cause, OSError | IncompleteRead):
            cause = "something else answers there"  # its text is that reply, which may be binary
        ports = f"by default, it has http:// on port {_DEFAULT_PORTS['http']} and grpc:// on {_DEFAULT_PORTS['grpc']}"
        return ServerError(f"cannot reach a Triton server at {self}: {cause} ({ports})")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host_and_port}"


def add_client_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("-u", "--url", default="http://127.0.0.1:8000", help="http:// or grpc:// (default: %(default)s)")
    add("-mn", "--model_name", default="llm", metavar="NAME", help="the server's model name (default: llm)")
    add("--api_key", default=os.environ.get(API_KEY_VARIABLE), metavar="KEY", help=f"(default: ${API_KEY_VARIABLE})")
    add("--timeout", type=positive_seconds, default=600.0, metavar="SECONDS", help="for each call (default: 600)")


@dataclass(frozen=True)
class GenerateClient:
    address: TritonAddress
    model_name: str
    api_key: str | None = None
    timeout: float = 600.0

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> Self:
        """From those of `add_client_flags`. Raises `ValueError`."""
        check_api_key(flags.api_key)
        return cls(TritonAddress.parse(flags.url), flags.model_name, flags.api_key, flags.timeout)

    def replies(self, text: str, parameters: dict[str, Any], **switches: bool) -> Replies:
        """Each reply maps an output to its one value. Closing this cancels the call. Raises `ServerError`."""
        inputs = {"text_input": text, "sampling_parameters": json.dumps(parameters), **switches}
        try:
            yield from (self._over_grpc if self.address.scheme == "grpc" else self._over_http)(inputs)
        except TimeoutError:
            raise ServerError(f"{self.address}: no answer within {self.timeout:g} s") from None
        except (OSError, HTTPException, ValueError) as error:
            raise self.address.unreachable(error) from None

    def _over_http(self, inputs: dict[str, Any]) -> Replies:
        route = f"/v2/models/{quote(self.model_name)}_generate/generate_stream"
        with contextlib.closing(HTTPConnection(self.address.host_and_port, timeout=self.timeout)) as connection:
            connection.request("POST", route, json.dumps(inputs), self.address.key_headers(self.api_key))
            with connection.getresponse() as response:
                for line in filter(bytes.strip, response):
                    reply = json.loads(line.removeprefix(b"data:"))
                    if "error" in reply or response.status != 200:
                        raise self.address.refusal(reply.get("error"))
                    yield reply

    def _over_grpc(self, inputs: dict[str, Any]) -> Replies:
        import numpy as np
        from tritonclient import grpc

        tensors = [
            grpc.InferInput(name, [1], "BOOL").set_data_from_numpy(np.array([value]))
            if isinstance(value, bool)
            else grpc.InferInput(name, [1], "BYTES").set_data_from_numpy(np.array([value.encode()], dtype=object))
            for name, value in inputs.items()
        ]
        arrivals: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        with grpc.InferenceServerClient(self.address.host_and_port) as client:
            headers = self.address.key_headers(self.api_key)
            client.start_stream(lambda result, error: arrivals.put((result, error)), self.timeout, headers)
            try:
                with contextlib.suppress(grpc.InferenceServerException):  # the callback has the reason
                    client.async_stream_infer(f"{self.model_name}_generate", tensors, enable_empty_final_response=True)
                while True:
                    result, error = arrivals.get()  # the stream's own timeout ends this wait
                    if error is not None:
                        raise self.address.refusal(error.message())
                    response = result.get_response()
                    if values := {output.name: result.as_numpy(output.name).item() for output in response.outputs}:
                        yield {
                            name: each.decode() if isinstance(each, bytes) else each for name, each in values.items()
                        }
                    if response.parameters["triton_final_response"].bool_param:
                        return
            finally:
                client.stop_stream(cancel_requests=True)
