"""An engine in this process. Requests go through the OpenAI API's translation, without its HTTP."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import SimpleNamespace
from typing import Any

from pydantic import ValidationError

from deploy.bulk.answer import Answer
from deploy.bulk.errors import BulkError, RowError, ServerFault
from deploy.bulk.options import Options
from deploy.bulk.requests import Body
from deploy.bulk.targets import Target
from deploy.openai.bodies import ChatBody, CompletionBody
from deploy.openai.chat import ChatJob
from deploy.openai.completions import CompletionJob
from deploy.openai.errors import ApiError, from_validation
from deploy.openai.job import Job
from deploy.openai.reply import Reply
from deploy.openai.template import ChatTemplate
from engine import InferenceEngine


class _EngineTarget:
    def __init__(self, engine: InferenceEngine, timeout: float) -> None:
        self._engine = engine
        self._timeout = timeout
        self._template = ChatTemplate(engine.tokenizer, engine.max_seq_len)
        self._room = asyncio.Semaphore(engine.config.max_queued_requests)

    async def __call__(self, body: Body, request_id: str, is_retry: bool) -> Answer:
        try:
            reply = Reply(self._engine, self._job(body), "", self._timeout)
            sent: list[Any] = []

            async def send(message: Any) -> None:
                sent.append(message)

            async with self._room:
                exchange = SimpleNamespace(id=request_id, arrival=time.monotonic())
                await reply({"type": "http", "state": {"exchange": exchange}}, asyncio.Event().wait, send)
            return Answer.of(json.loads(sent[-1]["body"]))
        except ApiError as error:
            if self._engine.failure is not None:
                raise BulkError(str(self._engine.failure)) from None
            raise (RowError if error.status == 400 else ServerFault)(str(error)) from None

    def _job(self, body: Body) -> Job:
        try:
            if "messages" in body:
                return ChatJob(ChatBody.model_validate(body), self._template)
            body = {"max_tokens": self._engine.max_seq_len, **body}  # in place of the API's 16
            return CompletionJob(CompletionBody.model_validate(body), self._engine.tokenizer)
        except ValidationError as error:
            raise from_validation([{**each, "loc": ("body", *each["loc"])} for each in error.errors()], body) from None


@asynccontextmanager
async def connect(engine: InferenceEngine, options: Options) -> AsyncIterator[Target]:
    yield _EngineTarget(engine, options.timeout)
