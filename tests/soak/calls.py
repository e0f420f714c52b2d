"""One coroutine for each way of calling the server. Each checks its own answer."""

import asyncio
import contextlib
import json
import random

import aiohttp
import numpy as np
from tritonclient.grpc import InferInput
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.serving import request_tensors
from tests.soak.cases import SCHEMA, SCHEMA_TOKENS

LONGEST_STALL_S = 4
# The only errors that a good request may get.
_OVERLOAD = {"queue is full": "refused: queue full", "did not finish within": "timed out"}


class OverloadError(Exception):
    pass


def expect(actual, expected):
    assert actual == expected, f"got {actual!r}, not {expected!r}"


def raise_for(message):
    for sign, outcome in _OVERLOAD.items():
        if sign in message:
            raise OverloadError(outcome)
    raise AssertionError(f"an unexpected error: {message}")


def _nemo_tensors(case):
    settings = {"max_length": case.max_tokens, "top_k": 0, "temperature": case.temperature, "random_seed": case.seed}
    return request_tensors([case.prompt], **settings)


def _grpc_inputs(tensors):
    return [
        InferInput(name, tensor.shape, np_to_triton_dtype(tensor.dtype)).set_data_from_numpy(tensor)
        for name, tensor in tensors.items()
    ]


def _sampling(case):
    return {"max_tokens": case.max_tokens, "temperature": case.temperature, "seed": case.seed}


def _chat(case):
    return {"model": "llm", "messages": [{"role": "user", "content": case.prompt}], **_sampling(case)}


class Calls:
    def __init__(self, ports):
        self._triton = f"http://127.0.0.1:{ports.http}/v2/models"
        self._openai = f"http://127.0.0.1:{ports.openai}/v1"
        self._grpc = InferenceServerClient(f"127.0.0.1:{ports.grpc}")
        # A small buffer, so that a reader that stalls really holds up the sender.
        self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), read_bufsize=2**15)
        self._draw = random.Random(1)

    async def close(self):
        await self._http.close()
        await self._grpc.close()

    async def engine_stats(self):
        body = {"text_input": "a", "parameters": {"max_tokens": 1}, "return_engine_stats": True}
        return json.loads((await self._post(f"{self._triton}/llm_generate/generate", body))["engine_stats"])

    async def triton_http(self, case):
        inputs = [
            {"name": name, "shape": [1, 1], "datatype": np_to_triton_dtype(tensor.dtype), "data": [tensor.item()]}
            for name, tensor in _nemo_tensors(case).items()
        ]
        inputs[0]["data"] = [case.prompt]
        reply = await self._post(f"{self._triton}/llm/infer", {"inputs": inputs, "outputs": [{"name": "sentences"}]})
        expect(reply["outputs"][0]["data"], [case.text])

    async def triton_grpc(self, case):
        try:
            reply = await self._grpc.infer("llm", _grpc_inputs(_nemo_tensors(case)))
        except InferenceServerException as error:
            raise_for(error.message())
        expect(reply.as_numpy("sentences").item().decode(), case.text)

    async def triton_grpc_stream(self, case, stall=False):
        async def requests():
            yield {"model_name": "llm_stream", "inputs": _grpc_inputs(_nemo_tensors(case))}

        replies, text = self._grpc.stream_infer(requests()), None
        try:
            await self._pause(stall)
            async for reply, error in replies:
                if error is not None:
                    raise_for(error.message())
                if (so_far := reply.as_numpy("outputs")) is not None:
                    text = so_far.item().decode()
                    expect(text, case.text[: len(text)])
        finally:
            replies.cancel()
        expect(text, case.text)

    async def triton_http_stream(self, case, stall=False):
        body = {"text_input": case.prompt, "stream": True, "return_logprobs": stall}
        body["sampling_parameters"] = json.dumps({**_sampling(case), "logprobs": 20})
        events = await self._events(f"{self._triton}/llm_generate/generate_stream", body, stall)
        expect("".join(event["text_output"] for event in events), case.text)

    async def openai_completion(self, case):
        reply = await self._post(
            f"{self._openai}/completions", {"model": "llm", "prompt": case.prompt, **_sampling(case)}
        )
        expect(reply["choices"][0]["text"], case.text)

    async def openai_chat_stream(self, case, stall=False):
        body = {**_chat(case), "stream": True, **({"logprobs": True, "top_logprobs": 20} if stall else {})}
        events = await self._events(f"{self._openai}/chat/completions", body, stall)
        expect("".join(event["choices"][0]["delta"].get("content") or "" for event in events), case.chat_text)
        assert events[-1]["choices"][0]["finish_reason"] in ("stop", "length")

    async def openai_schema(self, case):
        # A title changes no answer, but makes the server compile anew.
        schema = {"name": "tides", "schema": {**SCHEMA, "title": str(self._draw.randrange(200))}}
        response_format = {"type": "json_schema", "json_schema": schema}
        body = {**_chat(case), "max_tokens": SCHEMA_TOKENS, "response_format": response_format}
        reply = await self._post(f"{self._openai}/chat/completions", body)
        expect(reply["choices"][0]["message"]["content"], case.json_text)

    async def bad_triton_input(self, case):
        name, tensor = self._draw.choice(
            [
                ("prompts", np.array([[b"\xff\xfe"]], dtype=object)),
                ("prompts", np.array([[b"too long " * 1000]], dtype=object)),
                ("temperature", np.array([[np.nan]], np.float32)),
                ("max_length", np.array([[-1]])),
            ]
        )
        try:
            await self._grpc.infer("llm", _grpc_inputs({**_nemo_tensors(case), name: tensor}))
        except InferenceServerException as error:
            if name not in error.message():
                raise_for(error.message())
        else:
            raise AssertionError(f"a bad {name} was accepted")

    async def bad_openai_input(self, case):
        bad_schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "tide"}}}
        name, value = self._draw.choice(
            [("top_p", 7), ("messages", "hello"), ("n", 10**9), ("response_format", bad_schema)]
        )
        async with self._http.post(f"{self._openai}/chat/completions", json={**_chat(case), name: value}) as response:
            error = (await response.json())["error"]
        if response.status != 400 or not error["param"].startswith(name):
            raise_for(str(error))

    async def _post(self, url, body):
        async with self._http.post(url, json=body) as response:
            reply = json.loads(await response.read())
        if response.status != 200:
            raise_for(str(reply))
        return reply

    async def _events(self, url, body, stall):
        async with self._http.post(url, json=body) as response:
            await self._pause(stall)
            lines = (await response.read()).split(b"\n")
        events = []
        for line in lines:
            with contextlib.suppress(json.JSONDecodeError):  # blank lines, and OpenAI's [DONE]
                events.append(json.loads(line.removeprefix(b"data:").decode()))
        if response.status != 200 or any("error" in event for event in events):
            raise_for(str(events[-1:]))
        return events

    async def _pause(self, stall):
        if stall:
            await asyncio.sleep(self._draw.uniform(0.5, LONGEST_STALL_S))
