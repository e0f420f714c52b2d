"""Asks a model in NeMo's format for one answer, over HTTP or gRPC."""

import contextlib
import http.client
import json
import queue
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, urlsplit

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

_DEFAULT_PORTS = {"http": 8000, "grpc": 8001}
_KEY_HEADERS = {"http": "triton-access-token", "grpc": "triton-grpc-protocol-triton-access-token"}


class QueryClient:
    """A refusal by the server is an `InferenceServerException`."""

    def __init__(self, url: str, timeout: float, api_key: str | None) -> None:
        self._scheme, self._address = _split_url(url)
        self.url = f"{self._scheme}://{self._address}"
        self._timeout = timeout
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ValueError("--api_key must be printable ASCII")
        self._headers = {_KEY_HEADERS[self._scheme]: api_key} if api_key else {}

    def infer(self, model_name: str, tensors: Mapping[str, np.ndarray]) -> bytes:
        if self._scheme == "grpc":
            protocol, client_options, call_options = tritonclient.grpc, {}, {"client_timeout": self._timeout}
        else:
            protocol, client_options, call_options = tritonclient.http, {"network_timeout": self._timeout}, {}
        request = _request(protocol, tensors)
        with contextlib.closing(protocol.InferenceServerClient(self._address, **client_options)) as client:
            return client.infer(model_name, headers=self._headers, **request, **call_options).as_numpy("outputs")[0, 0]

    def stream(self, model_name: str, tensors: Mapping[str, np.ndarray]) -> Iterator[bytes]:
        """All of the text so far, each time that it grows."""
        return (self._grpc_stream if self._scheme == "grpc" else self._http_stream)(model_name, tensors)

    def _grpc_stream(self, model_name: str, tensors: Mapping[str, np.ndarray]) -> Iterator[bytes]:
        replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with contextlib.closing(tritonclient.grpc.InferenceServerClient(self._address)) as client:
            client.start_stream(lambda result, error: replies.put(error or result), self._timeout, self._headers)
            try:
                request = _request(tritonclient.grpc, tensors)
                # If the stream has failed already, the queue holds the reason.
                with contextlib.suppress(InferenceServerException):
                    client.async_stream_infer(model_name, enable_empty_final_response=True, **request)
                while True:
                    reply = replies.get(timeout=self._timeout)
                    if isinstance(reply, InferenceServerException):
                        raise reply
                    if (text := reply.as_numpy("outputs")) is not None:
                        yield text[0, 0]
                    if reply.get_response().parameters["triton_final_response"].bool_param:
                        return
            except queue.Empty:
                raise TimeoutError from None
            finally:
                client.stop_stream(cancel_requests=True)

    def _http_stream(self, model_name: str, tensors: Mapping[str, np.ndarray]) -> Iterator[bytes]:
        body = json.dumps({name: tensor.item() for name, tensor in tensors.items()})
        with contextlib.closing(http.client.HTTPConnection(self._address, timeout=self._timeout)) as connection:
            connection.request("POST", f"/v2/models/{quote(model_name, safe='')}/generate_stream", body, self._headers)
            response = connection.getresponse()
            for line in filter(bytes.strip, response):
                try:
                    event = dict(json.loads(line.removeprefix(b"data: ")))
                except (ValueError, TypeError):
                    event = {}
                if "outputs" not in event:
                    raise InferenceServerException(event.get("error", f"unexpected reply, status {response.status}"))
                yield event["outputs"].encode()
            if response.status != http.client.OK:
                raise InferenceServerException(f"{response.status} {response.reason}")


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


def _request(protocol: Any, tensors: Mapping[str, np.ndarray]) -> dict[str, list[Any]]:
    inputs = [
        protocol.InferInput(name, tensor.shape, np_to_triton_dtype(tensor.dtype)).set_data_from_numpy(tensor)
        for name, tensor in tensors.items()
    ]
    return {"inputs": inputs, "outputs": [protocol.InferRequestedOutput("outputs")]}
