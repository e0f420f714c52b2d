"""Bad input for each port. It must be refused with the right status, in words that name the cause."""

import asyncio
import contextlib
import random
from functools import cache

import numpy as np

from tests.serving import request_tensors
from tests.soak.connection import infer_request
from tests.soak.expectations import CallError

_draw = random.Random(2)
_CHAT = {"messages": [{"role": "user", "content": "tide"}], "max_tokens": 2}
_BAD_SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "tide"}}}
_HUGE_TENSOR = {"name": "prompts", "shape": [1, 2**40], "datatype": "BYTES", "data": ["tide"]}
_GENERATE = "/v2/models/llm/generate"

# The status, the words, and then the path, the body and the key.
_OPENAI = [
    (400, "top_p", "/v1/chat/completions", {**_CHAT, "top_p": 7}),
    (400, "messages", "/v1/chat/completions", {"messages": "hello"}),
    (400, '"param":"n"', "/v1/chat/completions", {**_CHAT, "n": 10**9}),
    (400, "response_format", "/v1/chat/completions", {**_CHAT, "response_format": _BAD_SCHEMA}),
    (400, "context_length_exceeded", "/v1/completions", {"prompt": "too long " * 1000}),
    (400, "JSON", "/v1/completions", b'{"prompt": "cut of'),
    (400, "previous_response_not_found", "/v1/responses", {"input": "tide", "previous_response_id": "resp_0"}),
    (400, "background", "/v1/responses", {"input": "tide", "background": True}),
    (400, "lora_path", "/v1/load_lora_adapter", {"lora_name": "llm2", "lora_path": ""}),
    (401, "API key", "/v1/completions", {"prompt": "tide"}, "wrong"),
    (404, "'absent' does not exist", "/v1/completions", {"prompt": "tide", "model": "absent"}),
    (404, "/v1/absent", "/v1/absent"),
]
_TRITON_HTTP = [
    (400, "top_p", _GENERATE, {"prompts": "tide", "top_p": 7.0}),
    (400, "JSON", "/v2/models/llm/infer", b'{"inputs": [{'),
    (400, "declares more values", "/v2/models/llm/infer", {"inputs": [_HUGE_TENSOR]}),
    (400, "sampling_parameters", "/v2/models/llm_generate/generate", {"text_input": "a", "sampling_parameters": "{"}),
    (403, "triton-access-token", _GENERATE, {"prompts": "tide"}, "wrong"),
    (403, "restricted", "/v2/repository/models/llm/unload", {}),
    (404, "'absent' is unknown", _GENERATE, {"prompts": "tide", "lora_uids": "absent"}),
    (404, "unknown model", "/v2/models/absent/generate", {"prompts": "tide"}),
]
_METRICS = [(404, "Not Found", "/absent"), (405, "Method Not Allowed", "/metrics", {"prompts": "tide"})]


@cache
def _grpc_cases():
    """The status, the words, and then the request, the method and the key."""

    def request(model="llm", prompt="tide", **parameters):
        return infer_request(model, request_tensors([prompt], **parameters))

    return [
        (400, "prompts", request(prompt=b"\xff\xfe")),
        (400, "prompts", request(prompt="too long " * 1000)),
        (400, "temperature", request(temperature=np.nan)),
        (400, "max_length", request(max_length=-1)),
        (400, "ModelInferRequest", request()[:-3]),
        (403, "triton-access-token", request(), "ModelInfer", "wrong"),
        (404, "unknown model", request(model="absent")),
        (501, "not found", b"", "Absent"),
    ]


async def _expect(status, words, call):
    try:
        await call
    except CallError as error:
        if error.status != status or words not in error.message:
            error.add_note(f"expected {status} with {words!r}")
            raise
    else:
        raise AssertionError(f"accepted, where {status} with {words!r} was due")


async def _over_http(server, port, cases):
    status, words, *request = _draw.choice(cases)
    await _expect(status, words, server.fetch(port, *request))


async def openai_bad_input(server, _question):
    await _over_http(server, "openai", _OPENAI)


async def triton_http_bad_input(server, _question):
    await _over_http(server, "http", _TRITON_HTTP)


async def metrics_bad_input(server, _question):
    await _over_http(server, "metrics", _METRICS)


async def triton_grpc_bad_input(server, _question):
    status, words, *request = _draw.choice(_grpc_cases())
    await _expect(status, words, server.grpc(*request))


async def wrong_protocol(server, _question):
    """The start of a TLS handshake, as from a client that was given https. Each port must close the connection."""
    port = _draw.choice(("http", "grpc", "metrics", "openai"))
    reader, writer = await asyncio.open_connection("127.0.0.1", getattr(server.ports, port))
    with contextlib.closing(writer):
        writer.write(b"\x16\x03\x01\x00\xc8\x01" + _draw.randbytes(199))
        if port == "grpc":
            with contextlib.suppress(ConnectionResetError):
                await reader.read()
        else:
            assert (reply := await reader.read()).startswith(b"HTTP/1.1 400 "), f"the {port} port said {reply!r}"


REFUSED = (openai_bad_input, triton_http_bad_input, triton_grpc_bad_input, metrics_bad_input, wrong_protocol)
