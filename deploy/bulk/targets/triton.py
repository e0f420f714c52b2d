"""One of our Triton servers, through its `_generate` model. On gRPC, unlike HTTP, a cancel frees the request."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial

from deploy.bulk.errors import BulkError, Cause, RowError, ServerFault
from deploy.bulk.generation import Generation
from deploy.bulk.options import Options
from deploy.bulk.requests import Body
from deploy.bulk.targets import Target, find_api_key
from deploy.bulk.urls import parse_triton_url
from deploy.triton_client.client import CallError, Values
from deploy.triton_client.over_grpc import GrpcClient
from engine.text.top_log_probs import best_by_text

_READY_SECONDS = 30.0
_SWITCHES = ("exclude_input_in_output", "return_finish_reason", "return_num_input_tokens", "return_num_output_tokens")


@asynccontextmanager
async def connect(options: Options) -> AsyncIterator[Target]:
    address, model = parse_triton_url(options.triton_url or ""), (options.model or "llm").removesuffix("_generate")
    async with aclosing(GrpcClient(address, model, find_api_key(options), None)) as client:
        yield partial(_attempt, client)


async def _attempt(client: GrpcClient, body: Body, request_id: str, is_retry: bool) -> Generation:
    parameters: Body = {"max_tokens": None, **body}  # null lifts the default of 16
    parameters.pop("model", None)
    is_chat = "messages" in parameters
    prompt = json.dumps(parameters.pop("messages"), default=str) if is_chat else parameters.pop("prompt")
    if parameters.get("logprobs") is True:
        parameters["logprobs"] = parameters.pop("top_logprobs", 0)
    if parameters.get("top_p") == 0:  # to OpenAI this leaves the best token, and to the engine all of them
        parameters["top_k"] = 1
    switches = dict.fromkeys(_SWITCHES, True)
    switches.update(apply_chat_template=is_chat, return_logprobs="logprobs" in parameters)
    try:
        if replies := [reply async for reply in client.generate(prompt, parameters, request_id, **switches)]:
            return Generation.of(_as_openai_reply(replies[0]))
        reason, is_down = "the stream ended before the answer did", False
    except CallError as error:
        reason, is_down = error.reason, error.is_unavailable
    # A stream's error has no code. One that is the row's fault starts with the name of what was wrong.
    if reason.startswith(("text_input", "sampling_parameters", "the sampling parameter", *body.keys() - {"model"})):
        raise RowError(reason)
    if not is_down and (problem := await client.readiness_problem(_READY_SECONDS)):
        reason, is_down = problem, True
    if "protocol is restricted" in reason:  # Triton's words for a missing or wrong key, whatever the status
        raise BulkError(f"the server rejects the API key: {reason}")
    raise ServerFault(f"Triton at {client.address}: {reason}", Cause.UNREACHABLE if is_down else Cause.TRANSIENT)


def _as_openai_reply(reply: Values) -> Body:
    choice = {"text": reply["text_output"], "finish_reason": reply["finish_reason"]}
    if "logprobs" in reply:
        positions = [list(position.values()) for position in json.loads(reply["logprobs"])]  # the chosen token first
        ranked = [sorted((each for each in row if each["rank"]), key=lambda each: each["rank"]) for row in positions]
        choice["logprobs"] = {
            "tokens": [row[0]["decoded_token"] for row in positions],
            "token_logprobs": [row[0]["logprob"] for row in positions],
            "top_logprobs": [best_by_text((each["decoded_token"], each["logprob"]) for each in row) for row in ranked],
        }
    read, written = reply["num_input_tokens"], reply["num_output_tokens"]
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {"choices": [choice], "usage": usage}
