"""An engine in this process. Requests go through the OpenAI API's translation, without its HTTP."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from pydantic import ValidationError

from deploy.bulk.errors import BulkError, Rejection, ServerFault
from deploy.bulk.generation import Generation
from deploy.bulk.options import Options
from deploy.bulk.requests import CHAT, TEXT, Request
from deploy.bulk.targets import Target
from deploy.openai.bodies import ChatBody, CompletionBody
from deploy.openai.chat import chat_job
from deploy.openai.completions import completion_job
from deploy.openai.errors import ApiError, from_validation
from deploy.openai.responses.body import ResponsesBody
from deploy.openai.responses.job import response_job
from deploy.openai.responses.store import ResponseStore
from deploy.openai.run import Run
from engine import InferenceEngine

# A row cannot refer to another's response, so each has a store of its own.
_ROUTES: dict[str, tuple[Any, Any]] = {
    CHAT: (ChatBody, chat_job),
    TEXT: (CompletionBody, completion_job),
    "responses": (ResponsesBody, lambda body, engine, model: response_job(body, engine, model, ResponseStore())),
}
_log = logging.getLogger(__name__)


class _EngineTarget:
    def __init__(self, engine: InferenceEngine, options: Options) -> None:
        self._engine = engine
        self._timeout = options.timeout
        self._own_names = (None, "llm", options.model)
        self._has_warned = False
        self._room = asyncio.Semaphore(engine.config.max_queued_requests)

    async def __call__(self, request: Request, request_id: str, is_retry: bool) -> Generation:
        try:
            async with self._room:
                return Generation.of(await self._run(request).whole())
        except ApiError as error:
            if self._engine.failure is not None:
                raise BulkError(str(self._engine.failure)) from None
            raise (Rejection if error.status in (400, 404) else ServerFault)(str(error)) from None

    def _run(self, request: Request) -> Run:
        deadline, body = time.monotonic() + self._timeout, request.body
        if request.route not in _ROUTES:
            raise Rejection(f"/v1/{request.route} needs --base_url")
        if request.route == TEXT and not request.is_batch:
            body = {"max_tokens": self._engine.max_seq_len, **body}  # in place of the API's 16
        kind, make_job = _ROUTES[request.route]
        try:
            checked = kind.model_validate(body)
            adapter = request.adapter or self._adapter_named(checked.model)
            job = partial(make_job, checked, self._engine, adapter or "llm")
            return Run(self._engine, checked, job, deadline, adapter=adapter)
        except ValidationError as error:
            raise from_validation([{**each, "loc": ("body", *each["loc"])} for each in error.errors()], body) from None

    def _adapter_named(self, model: str | None) -> str | None:
        """Beside adapters, an unknown name may be a misspelt one, which the engine refuses."""
        adapters = self._engine.adapters
        if model in adapters or (adapters and model not in self._own_names):
            return model
        if model not in self._own_names and not self._has_warned:
            self._has_warned = True
            _log.warning("warning: rows ask for the model %s, and the one in this process answers them", model)
        return None


@asynccontextmanager
async def connect(engine: InferenceEngine, options: Options) -> AsyncIterator[Target]:
    yield _EngineTarget(engine, options)
