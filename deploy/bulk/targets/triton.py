"""One of our Triton servers, through its `_generate` model. On gRPC, unlike HTTP, a cancel frees the request."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import MAX_GRPC_MESSAGE_SIZE, InferInput, InferResult
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException

from deploy.bulk.answer import Answer, top_logprobs
from deploy.bulk.errors import BulkError, Cause, RowError, ServerFault
from deploy.bulk.options import Options
from deploy.bulk.requests import Body
from deploy.bulk.targets import Target, find_api_key
from deploy.bulk.urls import parse_triton_url
from deploy.triton_client import TritonAddress

_READY_SECONDS = 30.0
_SWITCHES = ("exclude_input_in_output", "return_finish_reason", "return_num_input_tokens", "return_num_output_tokens")
_CHANNEL = [
    ("grpc.max_send_message_length", MAX_GRPC_MESSAGE_SIZE),
    ("grpc.max_receive_message_length", MAX_GRPC_MESSAGE_SIZE),
    ("grpc.max_reconnect_backoff_ms", 1000),  # so that a retry finds a server that has come back
]


class _TritonTarget:
    def __init__(self, client: InferenceServerClient, address: TritonAddress, options: Options) -> None:
        self._client = client
        self._address = address
        self._model = f"{(options.model or 'llm').removesuffix('_generate')}_generate"
        self._headers = address.key_headers(find_api_key(options))

    async def __call__(self, body: Body, request_id: str, is_retry: bool) -> Answer:
        async def requests() -> AsyncIterator[dict[str, Any]]:
            yield {"model_name": self._model, "inputs": inputs, "request_id": request_id}

        inputs = _inputs(body)
        responses = self._client.stream_infer(requests(), headers=self._headers)
        try:
            outcomes = [outcome async for outcome in responses]
        except grpc.aio.AioRpcError as error:
            raise self._failure(error.details() or "", error.code() is grpc.StatusCode.UNAVAILABLE) from None
        finally:
            responses.cancel()
        result, refusal = outcomes[0] if outcomes else (None, None)
        if result is not None:
            return Answer.of(_as_openai_reply(result))
        message = refusal.message() if refusal else "the stream ended before the answer did"
        # A stream's error has no code. One that is the row's fault starts with the name of what was wrong.
        if message.startswith(
            ("text_input", "sampling_parameters", "the sampling parameter", *body.keys() - {"model"})
        ):
            raise RowError(message)
        await self._check_ready()
        raise self._failure(message)

    async def _check_ready(self) -> None:
        try:
            if await self._client.is_model_ready(self._model, headers=self._headers, client_timeout=_READY_SECONDS):
                return
            problem = f"the model {self._model} is not ready, or does not exist; see --model"
        except InferenceServerException as error:
            problem = error.message()
        raise self._failure(problem, is_down=True)

    def _failure(self, message: str, is_down: bool = False) -> Exception:
        if "protocol is restricted" in message:  # Triton's words for a missing or wrong key, whatever the status
            return BulkError(f"the server rejects the API key: {message}")
        return ServerFault(f"Triton at {self._address}: {message}", Cause.UNREACHABLE if is_down else Cause.TRANSIENT)


@asynccontextmanager
async def connect(options: Options) -> AsyncIterator[Target]:
    address = parse_triton_url(options.triton_url or "")
    async with InferenceServerClient(address.host_and_port, channel_args=_CHANNEL) as client:
        yield _TritonTarget(client, address, options)


def _inputs(body: Body) -> list[InferInput]:
    parameters: Body = {"max_tokens": None, **body}  # null lifts the default of 16
    parameters.pop("model", None)
    is_chat = "messages" in parameters
    prompt = json.dumps(parameters.pop("messages"), default=str) if is_chat else parameters.pop("prompt")
    if parameters.get("logprobs") is True:
        parameters["logprobs"] = parameters.pop("top_logprobs", 0)
    if parameters.get("top_p") == 0:  # to OpenAI this leaves the best token, and to the engine all of them
        parameters["top_k"] = 1
    values = {
        "text_input": prompt.encode(errors="surrogatepass"),
        "sampling_parameters": json.dumps(parameters, default=str).encode(),
        "apply_chat_template": is_chat,
        "return_logprobs": "logprobs" in parameters,
        **dict.fromkeys(_SWITCHES, True),
    }
    return [_tensor(name, value) for name, value in values.items()]


def _tensor(name: str, value: object) -> InferInput:
    datatype, dtype = ("BOOL", np.bool_) if isinstance(value, bool) else ("BYTES", np.object_)
    return InferInput(name, [1], datatype).set_data_from_numpy(np.array([value], dtype))


def _as_openai_reply(result: InferResult) -> Body:
    def first(name: str) -> Any:
        return result.as_numpy(name).item(0)

    choice = {"text": first("text_output").decode(), "finish_reason": first("finish_reason").decode()}
    if result.get_output("logprobs") is not None:
        positions = [list(position.values()) for position in json.loads(first("logprobs"))]  # the chosen token first
        ranked = [sorted((each for each in row if each["rank"]), key=lambda each: each["rank"]) for row in positions]
        choice["logprobs"] = {
            "tokens": [row[0]["decoded_token"] for row in positions],
            "token_logprobs": [row[0]["logprob"] for row in positions],
            "top_logprobs": [top_logprobs(row, "decoded_token") for row in ranked],
        }
    read, written = first("num_input_tokens"), first("num_output_tokens")
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {"choices": [choice], "usage": usage}
