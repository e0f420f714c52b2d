"""The routes, and the OpenAPI document that FastAPI makes of them."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any, NoReturn

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from deploy.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from deploy.openai.chat import chat_job
from deploy.openai.completions import completion_job
from deploy.openai.defaults import B, with_defaults
from deploy.openai.errors import ApiError, ErrorReply, from_validation, invalid
from deploy.openai.events import EventStream
from deploy.openai.job import Job
from deploy.openai.pooling import PoolingRoutes
from deploy.openai.prompts import chat_request, chat_tokens, encode_prompt
from deploy.openai.reply import Json
from deploy.openai.responses.body import ResponsesBody
from deploy.openai.responses.conversation import NOT_STORED
from deploy.openai.responses.job import response_job
from deploy.openai.responses.store import ResponseStore
from deploy.openai.run import Run
from deploy.openai.strict_json import StrictJsonRoute
from deploy.served_models import FailedModel, Selection, ServedModels
from engine import InferenceEngine
from engine.api.submit import wrong_task
from engine.text.lazy_tokenizer import class_name

MAX_DETOKENIZED = 2**17
# Large prompts and replies have threads of their own, so that no small request waits behind them.
LARGE_BODY_BYTES = 2**17
LARGE_WORK_THREADS = 2


class Routes:
    def __init__(
        self, models: ServedModels, request_timeout: float, triton_problem: Callable[[], str | None] | None
    ) -> None:
        self._models = models
        self._store = ResponseStore()
        self._request_timeout = request_timeout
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
        PoolingRoutes(self._models, self._request_timeout, self._large_work).add_to(app)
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
        return {"object": "list", "data": list(map(self._card, self._models.selections()))}

    async def model(self, name: str) -> Json:
        return self._card(self._models.find(name))

    async def tokenize(self, body: TokenizeBody, request: Request) -> Response:
        engine = self._tokenizing_engine(body.model)
        if (body.prompt is None) == (not body.messages):
            raise invalid("prompt", "or messages is required, and not both")
        threads = await self._threads_for(request)
        data = await asyncio.get_running_loop().run_in_executor(threads, _tokenized, engine, body)
        return Response(data, media_type="application/json")

    async def detokenize(self, body: DetokenizeBody) -> Json:
        engine = self._tokenizing_engine(body.model)
        if len(body.tokens) > (limit := max(MAX_DETOKENIZED, engine.max_seq_len)):
            raise invalid("tokens", f"has {len(body.tokens)} entries; the limit is {limit}")
        if max(body.tokens, default=0) >= (size := max(engine.tokenizer.size, engine.vocab_size)):
            raise invalid("tokens", f"has a token id outside 0 to {size - 1}")
        return {"prompt": await asyncio.to_thread(engine.tokenizer.decode, body.tokens)}

    async def tokenizer_info(self, model: str | None = None) -> Json:
        """With this, lm-eval needs no tokenizer of its own."""
        names = ("bos_token", "eos_token", "pad_token", "chat_template")
        pretrained = self._tokenizing_engine(model).tokenizer.pretrained
        kind = None if pretrained is None else class_name(pretrained)
        return {"tokenizer_class": kind, **{name: getattr(pretrained, name, None) for name in names}}

    async def health(self, model: str | None = None) -> Json:
        """Of one model, or else of the server, which is ready while any model is."""
        _refuse_if((self._models if model is None else self._models.named(model)).unready_reason())
        if model is not None or len(self._models) == 1:
            return {"status": "ok"}
        return {"status": "ok", "models": {each.label: each.unready_reason() or "ok" for each in self._models}}

    async def triton_health(self, model: str | None = None) -> Json:
        _refuse_if((self._models if model is None else self._models.named(model)).problem() or self._triton_problem())
        return {"status": "Triton server is reachable and ready"}

    async def metrics(self) -> Response:
        return Response(self._models.render_metrics(), media_type=CONTENT_TYPE_LATEST)

    async def _generate(self, job: Callable[[B, InferenceEngine, str], Job], body: B, request: Request) -> Response:
        model, name, adapter = self._models.find(body.model)
        if model.engine.task != "generate":
            raise wrong_task(model.engine.task, "generate")
        make_job = partial(job, with_defaults(body, model.sampling_defaults), model.engine, name)
        _refuse_if(model.problem())
        deadline = request.state.arrival + self._request_timeout
        run = Run(model.engine, body, make_job, deadline, await self._threads_for(request), self._large_work, adapter)
        return EventStream(run) if body.stream else Response(await run.whole(to_json), media_type="application/json")

    def _tokenizing_engine(self, name: str | None) -> InferenceEngine:
        """It does not guess: lm-eval names no model here, and would score one model on the token ids of another."""
        able = [each.label for each in self._models if isinstance(each, FailedModel) or each.engine.task == "generate"]
        if name is None and len(able) > 1:
            raise invalid("model", f"is required, as each of {', '.join(able)} has its own tokenizer")
        return self._models.find(name).model.engine

    async def _threads_for(self, request: Request) -> Executor | None:
        return self._large_work if len(await request.body()) > LARGE_BODY_BYTES else None

    def _card(self, selection: Selection) -> Json:
        return {
            "id": selection.name,
            "object": "model",
            "created": self._created,
            "owned_by": "tideloop",
            "max_model_len": selection.model.engine.max_seq_len,
            **({} if selection.adapter is None else {"parent": selection.model.names[0]}),
        }


def _tokenized(engine: InferenceEngine, body: TokenizeBody) -> bytes:
    if body.prompt is None:
        tokens = chat_tokens(engine.tokenizer, body, engine.chat_template.prepare(chat_request(body)).tokens)
    else:
        tokens = encode_prompt(engine, body.prompt, body.add_special_tokens is not False)
    names = engine.tokenizer.token_names(tokens) if body.return_token_strs else None
    return to_json({"count": len(tokens), "max_model_len": engine.max_seq_len, "tokens": tokens, "token_strs": names})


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
