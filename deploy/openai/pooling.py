"""`/v1/embeddings` as OpenAI defines it, and `/v1/rerank` as the clients of vLLM, Jina and Cohere send it."""

import asyncio
import base64
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import FastAPI, Request, Response
from pydantic import AliasChoices, Field, field_validator
from pydantic_core import to_json

from deploy.openai.bodies import Body
from deploy.openai.errors import ApiError, from_engine, invalid
from deploy.openai.parts import Part
from deploy.openai.reply import Json
from deploy.served_models import ServedModels
from engine import EngineError, Pair, PoolingParams
from engine.api.pooling import outputs_of, ranked
from engine.api.submit import wrong_task

MAX_INPUTS = 2048  # as OpenAI's
MAX_NUMBERS_ON_LOOP = 2**14
_FIELD_NAMES = {"max_tokens": "truncate_prompt_tokens", "max_document_tokens": "max_tokens_per_doc"}

Positive = Annotated[int, Field(ge=1)]
Inputs = Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)
TokenIds = Annotated[list[int], Field(min_length=1, fail_fast=True)]


class PoolingBody(Body):
    prompt_name: str | None = None
    truncate: bool = Field(True, validation_alias=AliasChoices("truncate", "truncation"))
    truncate_prompt_tokens: Positive | Literal[-1] | None = None
    truncation_side: Literal["left", "right"] | None = None
    normalize: bool | None = None
    use_activation: bool | None = None
    priority: int = 0
    user: str | None = None  # changes no answer

    def params(self, timeout: float, **more: Any) -> PoolingParams:
        if self.truncate_prompt_tokens is not None and not self.truncate:
            raise invalid("truncate_prompt_tokens", "cannot be set while truncate is false")
        if self.normalize is not None and self.use_activation is not None:
            raise invalid("use_activation", "cannot be set with normalize")
        return PoolingParams(
            prompt_name=self.prompt_name,
            truncate=self.truncate,
            max_tokens=None if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            # vLLM's switch is for the checkpoint's own last step, which is on by default.
            normalize=False if self.use_activation is False else self.normalize,
            priority=self.priority,
            timeout=timeout,
            **more,
        )


class EmbeddingsBody(PoolingBody):
    input: str | TokenIds | Annotated[list[str | TokenIds], Inputs]
    add_special_tokens: Literal[True] = True
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _is_few_inputs(cls, given: Any) -> Any:
        """Otherwise the error would be that the first text is no token id."""
        if isinstance(given, list) and len(given) > MAX_INPUTS and not isinstance(given[0], int):
            raise ValueError(f"has {len(given)} entries; the limit is {MAX_INPUTS}")
        return given


class Document(Part):
    """Cohere's clients may add fields of their own, which are not ranked."""

    text: str


class RerankBody(PoolingBody):
    query: str
    documents: str | Annotated[list[str | Document], Inputs]
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True
    max_tokens_per_doc: Annotated[int, Field(ge=0)] = 0
    rank_fields: Annotated[list[Literal["text"]], Field(max_length=1)] | None = None
    max_chunks_per_doc: Literal[1] | None = None


class PoolingRoutes:
    def __init__(self, models: ServedModels, request_timeout: float, large_work: Executor) -> None:
        self._models, self._request_timeout, self._large_work = models, request_timeout, large_work

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/embeddings")(self.embeddings)
        for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
            app.post(path)(self.rerank)

    async def embeddings(self, body: EmbeddingsBody, request: Request) -> Response:
        is_one = isinstance(body.input, str) or isinstance(body.input[0], int)
        inputs: Sequence[Any] = [body.input] if is_one else body.input
        vectors, shared = await self._run("embed", body, inputs, request, dimensions=body.dimensions)
        encode = _as_base64 if body.encoding_format == "base64" else np.ndarray.tolist

        def reply() -> Json:
            data = [{"object": "embedding", "index": i, "embedding": encode(row)} for i, row in enumerate(vectors)]
            return {"id": f"embd-{uuid.uuid4().hex}", "object": "list", "data": data, **shared}

        return await self._respond(reply, vectors.size > MAX_NUMBERS_ON_LOOP)

    async def rerank(self, body: RerankBody, request: Request) -> Response:
        documents = [body.documents] if isinstance(body.documents, str) else body.documents
        texts = [each if isinstance(each, str) else each.text for each in documents]
        pairs = [Pair(body.query, text) for text in texts]
        limit = body.max_tokens_per_doc or None
        scores, shared = await self._run("rerank", body, pairs, request, max_document_tokens=limit)

        def reply() -> Json:
            results = [
                {"index": index, "relevance_score": score}
                | ({"document": {"text": texts[index]}} if body.return_documents else {})
                for index, score in ranked(scores)[: body.top_n or None]
            ]
            meta = {"tokens": {"input_tokens": shared["usage"]["total_tokens"]}}  # Cohere's form of the usage
            return {"id": f"rerank-{uuid.uuid4().hex}", "results": results, "meta": meta, **shared}

        return await self._respond(reply, False)

    async def _run(
        self, task: str, body: PoolingBody, inputs: Sequence[Any], request: Request, **options: Any
    ) -> tuple[np.ndarray, Json]:
        """A row for each input, and the fields that both replies have."""
        model, name, _ = self._models.find(body.model, task)
        engine, field = model.engine, "input" if task == "embed" else "documents"
        if engine.task != task:
            raise wrong_task(engine.task, task)
        if (problem := model.problem()) is not None:
            raise ApiError(503, problem)
        timeout = max(0, round(request.state.arrival + self._request_timeout - time.monotonic(), 2))
        try:
            params = body.params(timeout, **options)
            results = await engine.async_pool(inputs, params, wait_for_room=False, abort_on_failure=True)
            outputs = outputs_of(results, field)
        except EngineError as error:
            raise from_engine(error, {"prompts": field, **_FIELD_NAMES}) from None
        tokens = sum(result.prompt_length for result in results)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return outputs, {"created": int(time.time()), "model": name, "usage": usage}

    async def _respond(self, reply: Callable[[], Json], is_large: bool) -> Response:
        def render() -> bytes:
            return to_json(reply())

        data = await asyncio.get_running_loop().run_in_executor(self._large_work, render) if is_large else render()
        return Response(data, media_type="application/json")


def _as_base64(vector: np.ndarray) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()
