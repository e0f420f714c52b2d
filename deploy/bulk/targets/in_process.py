"""An engine in this process. Requests go through the OpenAI API's translation, without its HTTP."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from pydantic import ValidationError

from deploy.bulk.errors import BulkError, RowError, ServerFault
from deploy.bulk.generation import Generation
from deploy.bulk.options import Options
from deploy.bulk.requests import Body
from deploy.bulk.targets import Target
from deploy.openai.bodies import ChatBody, CompletionBody
from deploy.openai.chat import chat_job
from deploy.openai.completions import completion_job
from deploy.openai.errors import ApiError, from_validation
from deploy.openai.run import Run
from engine import InferenceEngine


class _EngineTarget:
    def __init__(self, engine: InferenceEngine, timeout: float) -> None:
        self._engine = engine
        self._timeout = timeout
        self._room = asyncio.Semaphore(engine.config.max_queued_requests)

    async def __call__(self, body: Body, request_id: str, is_retry: bool) -> Generation:
        try:
            async with self._room:
                return Generation.of(await self._run(body).whole())
        except ApiError as error:
            if self._engine.failure is not None:
                raise BulkError(str(self._engine.failure)) from None
            raise (RowError if error.status == 400 else ServerFault)(str(error)) from None

    def _run(self, body: Body) -> Run:
        deadline = time.monotonic() + self._timeout
        try:
            if "messages" in body:
                chat = ChatBody.model_validate(body)
                return Run(self._engine, chat, partial(chat_job, chat, self._engine, ""), deadline)
            body = {"max_tokens": self._engine.max_seq_len, **body}  # in place of the API's 16
            text = CompletionBody.model_validate(body)
            return Run(self._engine, text, partial(completion_job, text, self._engine, ""), deadline)
        except ValidationError as error:
            raise from_validation([{**each, "loc": ("body", *each["loc"])} for each in error.errors()], body) from None


@asynccontextmanager
async def connect(engine: InferenceEngine, options: Options) -> AsyncIterator[Target]:
    yield _EngineTarget(engine, options.timeout)
