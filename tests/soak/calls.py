"""One coroutine for each way of asking the server for text. Each checks its own answer."""

import asyncio
import json
import random
from contextlib import aclosing
from functools import cache, partial

import numpy as np
from tritonclient.grpc import InferResult

from tests.serving import request_tensors
from tests.soak.cases import SCHEMA, SCHEMA_TOKENS
from tests.soak.connection import infer_request

LONGEST_STALL_S = 3
_draw = random.Random(1)


def nemo_tensors(rows):
    """Each row is a case and an adapter's name."""
    cases = [case for case, _ in rows]
    tensors = request_tensors(
        [case.prompt for case in cases],
        max_length=[case.max_tokens for case in cases],
        temperature=[case.temperature for case in cases],
        random_seed=[case.seed for case in cases],
        top_k=0,
        return_weights_version=True,
    )
    return tensors | {"lora_uids": np.array([[(adapter or "-1").encode()] for _, adapter in rows], dtype=object)}


@cache
def _grpc_request(model, case, adapter):
    return infer_request(model, nemo_tensors([(case, adapter)]))


def _sampling(case):
    return {"max_tokens": case.max_tokens, "temperature": case.temperature, "seed": case.seed}


def _openai(question):
    return {"model": question.adapter or "llm", **_sampling(question.case)}


def _chat(question):
    return {"messages": [{"role": "user", "content": question.case.prompt}], **_openai(question)}


def _response(question):
    body = {"input": question.case.prompt, "store": False, **_openai(question)}
    body["max_output_tokens"] = body.pop("max_tokens")
    return body


def _check_rows(reply, questions):
    texts, versions = map(InferResult(reply).as_numpy, ("sentences", "weights_version"))
    for question, text, version in zip(questions, texts, versions, strict=True):
        question.check("text", text.item().decode(), version.item())


def _check_response(response, question):
    (message,) = response["output"]
    question.check("chat", message["content"][0]["text"], response["weights_version"])


async def _pause(stall):
    if stall:
        await asyncio.sleep(_draw.uniform(0.5, LONGEST_STALL_S))


async def triton_http(server, question):
    case = question.case
    inputs = [
        {"name": name, "shape": [1, 1], "datatype": datatype, "data": [value]}
        for name, datatype, value in (
            ("prompts", "BYTES", case.prompt),
            ("lora_uids", "BYTES", question.adapter or "-1"),
            ("max_length", "INT64", case.max_tokens),
            ("top_k", "INT64", 0),
            ("temperature", "FP32", case.temperature),
            ("random_seed", "INT64", case.seed),
            ("return_weights_version", "BOOL", True),
        )
    ]
    reply = await server.json("http", "/v2/models/llm/infer", {"inputs": inputs})
    outputs = {output["name"]: output["data"] for output in reply["outputs"]}
    question.check("text", *outputs["sentences"], *outputs["weights_version"])


async def triton_grpc(server, question):
    _check_rows(await server.grpc(_grpc_request("llm", question.case, question.adapter)), [question])


async def triton_grpc_rows(server, *questions):
    tensors = nemo_tensors([(question.case, question.adapter) for question in questions])
    _check_rows(await server.grpc(infer_request("llm", tensors)), questions)


async def triton_grpc_unary_on_stream(server, question):
    """Triton itself crashes when its streams carry both these and streamed calls."""
    request = _grpc_request("llm", question.case, question.adapter)
    async with aclosing(server.grpc_stream(request, partial(_pause, False))) as replies:
        (reply,) = [each async for each in replies]
    _check_rows(reply, [question])


async def triton_grpc_stream(server, question, stall=False):
    request, last = _grpc_request("llm_stream", question.case, question.adapter), None
    async with aclosing(server.grpc_stream(request, partial(_pause, stall))) as replies:
        async for reply in replies:
            if (so_far := InferResult(reply).as_numpy("sentences")) is not None:
                question.check_start("text", so_far.item().decode())
                last = reply
    _check_rows(last, [question])


async def triton_http_stream(server, question, stall=False):
    sampling = {**_sampling(question.case), "lora_name": question.adapter, "logprobs": 20 if stall else None}
    body = {"text_input": question.case.prompt, "sampling_parameters": json.dumps(sampling), "stream": True}
    body |= {"return_logprobs": stall, "return_weights_version": True}
    text, path = "", "/v2/models/llm_generate/generate_stream"
    async with aclosing(server.events("http", path, body, partial(_pause, stall))) as events:
        async for event in events:
            question.check_start("text", text := text + event["text_output"])
    question.check("text", text, event["weights_version"])


async def openai_completion(server, question):
    reply = await server.json("openai", "/v1/completions", {"prompt": question.case.prompt, **_openai(question)})
    (choice,) = reply["choices"]
    question.check("text", choice["text"], choice["weights_version"])


async def openai_chat(server, question):
    (choice,) = (await server.json("openai", "/v1/chat/completions", _chat(question)))["choices"]
    question.check("chat", choice["message"]["content"], choice["weights_version"])


async def openai_chat_stream(server, question, stall=False):
    body, text = {**_chat(question), "stream": True, **({"logprobs": True, "top_logprobs": 20} if stall else {})}, ""
    async with aclosing(server.events("openai", "/v1/chat/completions", body, partial(_pause, stall))) as events:
        async for event in events:
            (choice,) = event["choices"]
            question.check_start("chat", text := text + (choice["delta"].get("content") or ""))
    assert choice["finish_reason"] in ("stop", "length")
    question.check("chat", text, choice["weights_version"])


async def openai_schema(server, question):
    # A title changes no answer, but makes the server compile anew.
    schema = {"name": "tides", "schema": {**SCHEMA, "title": str(_draw.randrange(60))}}
    body = {**_chat(question), "max_tokens": SCHEMA_TOKENS}
    body["response_format"] = {"type": "json_schema", "json_schema": schema}
    (choice,) = (await server.json("openai", "/v1/chat/completions", body))["choices"]
    question.check("json", choice["message"]["content"], choice["weights_version"])


async def openai_response(server, question):
    _check_response(await server.json("openai", "/v1/responses", _response(question)), question)


async def openai_stored_response(server, question):
    """It is deleted again, as a store that fills would look like a leak."""
    response = await server.json("openai", "/v1/responses", {**_response(question), "store": True})
    _check_response(response, question)
    path = f"/v1/responses/{response['id']}"
    assert await server.json("openai", path) == response
    await server.delete("openai", path)


async def openai_response_stream(server, question, stall=False):
    body, text = {**_response(question), "stream": True, **({"top_logprobs": 20} if stall else {})}, ""
    async with aclosing(server.events("openai", "/v1/responses", body, partial(_pause, stall))) as events:
        async for event in events:
            if event["type"] == "response.output_text.delta":
                question.check_start("chat", text := text + event["delta"])
    question.check("chat", text, event["response"]["weights_version"])
    _check_response(event["response"], question)


UNARY = (
    *(triton_http, triton_grpc, triton_grpc_unary_on_stream),
    *(openai_completion, openai_chat, openai_schema, openai_stored_response),
)
STREAMING = (triton_grpc_stream, triton_http_stream, openai_chat_stream, openai_response_stream)
