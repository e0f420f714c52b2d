"""One of our Triton servers, through its `_generate` model. On gRPC, unlike HTTP, a cancel frees the request."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial

from deploy.bulk.errors import BulkError, Cause, Rejection, ServerFault
from deploy.bulk.generation import Generation
from deploy.bulk.options import MAX_SAMPLES_PER_ROW, Options
from deploy.bulk.requests import CHAT, TEXT, Body, Request
from deploy.bulk.targets import Target, find_api_key
from deploy.bulk.urls import parse_triton_url
from deploy.triton_client.client import CallError, Values
from deploy.triton_client.over_grpc import GrpcClient
from engine.text.top_log_probs import best_by_text

_READY_SECONDS = 30.0
_CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning_effort",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
)
_NO_EFFECT = ("model", "stream", "user", "metadata", "store")
_SWITCHES = ("exclude_input_in_output", "return_finish_reason", "return_num_input_tokens", "return_num_output_tokens")


@asynccontextmanager
async def connect(options: Options) -> AsyncIterator[Target]:
    address, model = parse_triton_url(options.triton_url or ""), (options.model or "llm").removesuffix("_generate")
    async with aclosing(GrpcClient(address, model, find_api_key(options), None)) as client:
        yield partial(_attempt, client)


async def _attempt(client: GrpcClient, request: Request, request_id: str, is_retry: bool) -> Generation:
    if request.route not in (CHAT, TEXT):
        raise Rejection(f"Triton has no /v1/{request.route}: use --base_url")
    prompt, parameters, switches = _as_call(request, client.model_name)
    count, seed = parameters.pop("n", 1), parameters.get("seed")
    if type(count) is not int or not 1 <= count <= MAX_SAMPLES_PER_ROW:
        raise Rejection(f"n must be an integer from 1 to {MAX_SAMPLES_PER_ROW}, got {count!r}")
    # A call for each sample, with the seeds that the engine would give them.
    seeds = [{"seed": (seed + index) % 2**64} if type(seed) is int else {} for index in range(count)]
    try:
        async with asyncio.TaskGroup() as group:
            calls = [
                group.create_task(_call(client, prompt, parameters | each, switches, request_id + f"-{n}" * bool(n)))
                for n, each in enumerate(seeds)
            ]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    replies, is_chat = [call.result() for call in calls], request.route == CHAT
    read, written = replies[0]["num_input_tokens"], sum(reply["num_output_tokens"] for reply in replies)
    return Generation.of(
        {
            "id": request_id,
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": parameters.get("lora_name", client.model_name),
            "choices": [{"index": index, **_as_choice(reply, is_chat)} for index, reply in enumerate(replies)],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }
    )


def _as_call(request: Request, served_name: str) -> tuple[str, Body, dict[str, bool]]:
    """The text, the sampling parameters and the switches."""
    is_chat = request.route == CHAT
    parameters = {name: value for name, value in request.body.items() if name not in _NO_EFFECT}
    if is_chat or not request.is_batch:  # null lifts the default of 16
        parameters["max_tokens"] = parameters.pop("max_completion_tokens", parameters.get("max_tokens"))
    model = str(request.body.get("model", served_name)).removesuffix("_generate")
    if request.adapter or model != served_name:
        parameters["lora_name"] = request.adapter or model
    if (wants_logprobs := parameters.pop("logprobs", False)) is not False:
        parameters["logprobs"] = parameters.pop("top_logprobs", 0) if wants_logprobs is True else wants_logprobs
    if parameters.get("top_p") == 0:  # to OpenAI this leaves the best token, and to the engine all of them
        parameters["top_k"] = 1
    switches = dict.fromkeys(_SWITCHES, True)
    switches.update(apply_chat_template=is_chat, return_logprobs="logprobs" in parameters)
    if not is_chat:
        if not isinstance(prompt := parameters.pop("prompt"), str):
            raise Rejection("on Triton, prompt must be one text")
        return prompt, parameters, switches
    conversation = parameters.pop("messages")
    options = {name: parameters.pop(name) for name in _CHAT_OPTIONS if name in parameters}
    if options or request.is_batch:
        conversation, switches["return_message"] = {"messages": conversation, **options}, True
    return json.dumps(conversation, default=str), parameters, switches


async def _call(client: GrpcClient, prompt: str, parameters: Body, switches: dict[str, bool], call_id: str) -> Values:
    try:
        if replies := [reply async for reply in client.generate(prompt, parameters, call_id, **switches)]:
            return replies[0]
        reason, is_down = "the stream ended before the answer did", False
    except CallError as error:
        reason, is_down = error.reason, error.is_unavailable
    # A stream's error has no code. One that is the row's fault starts with the name of what was wrong.
    if reason.startswith(("text_input", "sampling_parameters", "the sampling parameter", *parameters)):
        raise Rejection(reason)
    if not is_down and (problem := await client.readiness_problem(_READY_SECONDS)):
        reason, is_down = problem, True
    if "protocol is restricted" in reason:  # Triton's words for a missing or wrong key, whatever the status
        raise BulkError(f"the server rejects the API key: {reason}")
    raise ServerFault(f"Triton at {client.address}: {reason}", Cause.UNREACHABLE if is_down else Cause.TRANSIENT)


def _as_choice(reply: Values, is_chat: bool) -> Body:
    choice = {"finish_reason": reply["finish_reason"], "logprobs": None}
    if "logprobs" in reply:
        choice["logprobs"] = _as_logprobs(json.loads(reply["logprobs"]), is_chat)
    if not is_chat:
        return {"text": reply["text_output"], **choice}
    plain = {"role": "assistant", "content": reply["text_output"]}
    message = json.loads(reply["message"]) if "message" in reply else plain
    if "tool_calls" in message and choice["finish_reason"] == "stop":
        choice["finish_reason"] = "tool_calls"
    return {"message": message, **choice}


def _as_logprobs(positions: list[Body], is_chat: bool) -> Body:
    def entry(candidate: Body) -> Body:
        return {"token": candidate["decoded_token"], "logprob": candidate["logprob"]}

    content = []
    for candidates in (list(position.values()) for position in positions):  # the chosen token is first
        ranked = sorted((each for each in candidates if each["rank"]), key=lambda each: each["rank"])
        content.append({**entry(candidates[0]), "top_logprobs": list(map(entry, ranked))})
    if is_chat:
        return {"content": content}
    return {
        "tokens": [each["token"] for each in content],
        "token_logprobs": [each["logprob"] for each in content],
        "top_logprobs": [
            best_by_text((top["token"], top["logprob"]) for top in each["top_logprobs"]) for each in content
        ],
    }
