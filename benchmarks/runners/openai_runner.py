"""Our launcher, called through its OpenAI API with one streamed completion per prompt."""

import asyncio
import time
from pathlib import Path
from typing import Any

import aiohttp
import uvloop
from pydantic_core import from_json

from benchmarks.runners.base import Completion, Runner
from benchmarks.runners.launcher import MODEL_NAME, Launcher
from benchmarks.workloads import Decoding, Request


class OpenAIRunner(Runner):
    """Reads the events itself: the `openai` package spends more on a chunk than the server does."""

    def __init__(self, folder: Path, weight_format: str, device: str) -> None:
        self._launcher = Launcher(folder, weight_format, device)
        self.description = f"deploy.serve_triton, {weight_format}, streamed completions, aiohttp on the same cores"

    def generate(self, requests: list[Request], decoding: Decoding) -> list[Completion]:
        return uvloop.run(self._complete_all(requests))

    def close(self) -> None:
        self._launcher.close()

    async def _complete_all(self, requests: list[Request]) -> list[Completion]:
        connector, no_timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()  # the harness keeps the time
        async with aiohttp.ClientSession(connector=connector, timeout=no_timeout, raise_for_status=True) as session:
            return await asyncio.gather(*(self._complete(session, request) for request in requests))

    async def _complete(self, session: aiohttp.ClientSession, request: Request) -> Completion:
        body = {
            "model": MODEL_NAME,
            "prompt": request.prompt,
            "max_tokens": request.output_length,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        completion = Completion()
        async with session.post(f"{self._launcher.openai_url}/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    _record(from_json(line.removeprefix(b"data: ")), completion)
        return completion


def _record(chunk: dict[str, Any], completion: Completion) -> None:
    if "error" in chunk:
        raise RuntimeError(f"a request failed: {chunk['error']['message']}")
    if chunk["choices"]:
        completion.token_times.append(time.monotonic())
    else:
        completion.length = chunk["usage"]["completion_tokens"]
