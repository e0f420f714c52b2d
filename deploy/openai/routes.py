"""The routes, and the OpenAPI document that FastAPI makes of them."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any, NoReturn

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from deploy.health import Health
from deploy.metrics import Metrics
from deploy.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from deploy.openai.chat import chat_job
from deploy.openai.completions import completion_job
from deploy.openai.defaults import B, with_defaults
from deploy.openai.errors import ApiError, ErrorReply, from_validation, invalid
from deploy.openai.events import EventStream
from deploy.openai.job import Job
from deploy.openai.prompts import chat_request, chat_tokens, encode_prompt
from deploy.openai.reply import Json
from deploy.openai.responses.body import ResponsesBody
from deploy.openai.responses.conversation import NOT_STORED
from deploy.openai.responses.job import response_job
from deploy.openai.responses.store import ResponseStore
from deploy.openai.run import Run
from deploy.openai.strict_json import StrictJsonRoute
from engine import InferenceEngine
from engine.text.lazy_tokenizer import class_name

MAX_DETOKENIZED = 2**17
# Large prompts and replies have threads of their own, so that no small request waits behind them.
LARGE_BODY_BYTES = 2**17
LARGE_WORK_THREADS = 2


class Routes:
    def __init__(
        self,
        engine: InferenceEngine,
        model_names: Sequence[str],
        request_timeout: float,
        health: Health,
        metrics: Metrics,
        triton_problem: Callable[[], str | None] | None,
        sampling_defaults: dict[str, Any],
    ) -> None:
        self._engine = engine
        self._tokenizer = engine.tokenizer
        self._defaults = sampling_defaults
        self._store = ResponseStore()
        self._names = list(dict.fromkeys(model_names))
        self._request_timeout = request_timeout
        self._health = health
        self._metrics = metrics
        self._triton_problem = triton_problem or (lambda: "no Triton server runs beside this API")
        self._large_work = ThreadPoolExecutor(LARGE_WORK_THREADS, "tideloop-openai-large")
        self._created = int(time.time())

    def app(self) -> FastAPI:
        app = FastAPI(
            title="tideloop",
            docs_url=None,  # its page loads scripts from elsewhere
            redoc_url=None,
            redirect_slashes=False,
            responses={status: {"model": ErrorReply} for status in ("4XX", "5XX")},
            exception_handlers={HTTPException: _raise_api_error, RequestValidationError: _raise_api_error},
        )
        app.router.route_class = StrictJsonRoute
        generated: Any = {200: {"content": {"text/event-stream": {}}}}
        app.post("/v1/chat/completions", responses=generated)(self.chat_completions)
        app.post("/v1/completions", responses=generated)(self.completions)
        app.post("/v1/responses", responses=generated)(self.responses)
        app.get("/v1/responses/{response_id}")(self.stored_response)
        app.delete("/v1/responses/{response_id}")(self.delete_response)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.post("/tokenize")(self.tokenize)
        app.post("/detokenize")(self.detokenize)
        app.get("/tokenizer_info")(self.tokenizer_info)
        probes = {"/health": self.health, "/v1/health": self.health, "/v1/triton_health": self.triton_health}
        for path, probe in probes.items():
            app.get(path)(probe)
            app.head(path, include_in_schema=False)(probe)  # as `wget --spider` and some load balancers ask
        app.get("/metrics", response_class=Response)(self.metrics)
        return app

    async def chat_completions(self, body: ChatBody, request: Request) -> Response:
        return await self._generate(chat_job, body, request)

    async def completions(self, body: CompletionBody, request: Request) -> Response:
        return await self._generate(completion_job, body, request)

    async def responses(self, body: ResponsesBody, request: Request) -> Response:
        return await self._generate(partial(response_job, store=self._store), body, request)

    async def stored_response(self, response_id: str, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise invalid("stream", "is not supported for a stored response")
        if (stored := self._store.get(response_id)) is None:
            raise _not_stored(response_id)
        return Response(stored.response, media_type="application/json")

    async def delete_response(self, response_id: str) -> Json:
        if not self._store.remove(response_id):
            raise _not_stored(response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(name) for name in self._names]}

    async def model(self, name: str) -> Json:
        return {
            "id": self._known(name),
            "object": "model",
            "created": self._created,
            "owned_by": "tideloop",
            "max_model_len": self._engine.max_seq_len,
        }

    async def tokenize(self, body: TokenizeBody, request: Request) -> Response:
        self._known(body.model)
        if (body.prompt is None) == (not body.messages):
            raise invalid("prompt", "or messages is required, and not both")
        threads = await self._threads_for(request)
        data = await asyncio.get_running_loop().run_in_executor(threads, self._tokenized, body)
        return Response(data, media_type="application/json")

    async def detokenize(self, body: DetokenizeBody) -> Json:
        self._known(body.model)
        if len(body.tokens) > (limit := max(MAX_DETOKENIZED, self._engine.max_seq_len)):
            raise invalid("tokens", f"has {len(body.tokens)} entries; the limit is {limit}")
        if max(body.tokens, default=0) >= (size := max(self._tokenizer.size, self._engine.vocab_size)):
            raise invalid("tokens", f"has a token id outside 0 to {size - 1}")
        return {"prompt": await asyncio.to_thread(self._tokenizer.decode, body.tokens)}

    async def tokenizer_info(self) -> Json:
        """With this, lm-eval needs no tokenizer of its own."""
        names = ("bos_token", "eos_token", "pad_token", "chat_template")
        pretrained = self._tokenizer.pretrained
        kind = None if pretrained is None else class_name(pretrained)
        return {"tokenizer_class": kind, **{name: getattr(pretrained, name, None) for name in names}}

    async def health(self) -> Json:
        _refuse_if(self._health.unready_reason())
        return {"status": "ok"}

    async def triton_health(self) -> Json:
        _refuse_if(self._health.problem() or self._triton_problem())
        return {"status": "Triton server is reachable and ready"}

    async def metrics(self) -> Response:
        return Response(self._metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def _generate(self, job: Callable[[B, InferenceEngine, str], Job], body: B, request: Request) -> Response:
        make_job = partial(job, with_defaults(body, self._defaults), self._engine, self._known(body.model))
        _refuse_if(self._health.problem())
        deadline = request.state.arrival + self._request_timeout
        run = Run(self._engine, body, make_job, deadline, await self._threads_for(request), self._large_work)
        return EventStream(run) if body.stream else Response(await run.whole(to_json), media_type="application/json")

    async def _threads_for(self, request: Request) -> Executor | None:
        return self._large_work if len(await request.body()) > LARGE_BODY_BYTES else None

    def _tokenized(self, body: TokenizeBody) -> bytes:
        if body.prompt is None:
            tokens = chat_tokens(self._tokenizer, body, self._engine.chat_template.prepare(chat_request(body)).tokens)
        else:
            tokens = encode_prompt(self._engine, body.prompt, body.add_special_tokens is not False)
        names = self._tokenizer.token_names(tokens) if body.return_token_strs else None
        limit = self._engine.max_seq_len
        return to_json({"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": names})

    def _known(self, name: str | None) -> str:
        if name is not None and name not in self._names:
            message = f"model {name[:200]!r} does not exist; this server has {', '.join(self._names)}"
            raise ApiError(404, message, "model", "model_not_found")
        return name or self._names[0]


def _not_stored(response_id: str) -> ApiError:
    return ApiError(404, f"the response {response_id[:100]!r} {NOT_STORED}", "response_id")


def _refuse_if(problem: str | None) -> None:
    if problem is not None:
        raise ApiError(503, problem)


async def _raise_api_error(request: Request, error: HTTPException | RequestValidationError) -> NoReturn:
    """The gate sends every error, so this only translates."""
    if isinstance(error, RequestValidationError):
        raise from_validation(error.errors(), error.body)
    where = f": {request.method} {request.scope['path']}" if error.status_code in (404, 405) else ""
    raise ApiError(error.status_code, error.detail + where, headers=error.headers)
