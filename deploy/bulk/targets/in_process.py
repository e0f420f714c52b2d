"""An engine in this process. Requests go through the OpenAI API's translation, without its HTTP."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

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
from deploy.openai.run import Run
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
            async with self._room:
                run = Run(self._engine, self._job(body), "", deadline=time.monotonic() + self._timeout)
                return Answer.of(await run.whole())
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
