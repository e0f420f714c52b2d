"""Embeddings and reranking, for an engine whose model is an embedding model or a cross-encoder."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from engine.api.submit import generate, wrong_task
from engine.coerce import INT32_MAX, as_int
from engine.concurrency.sync_async import Procedure, run_async, run_blocking
from engine.errors import EngineUnavailableError, InvalidRequestError
from engine.params import SamplingParams
from engine.pooling.params import Pair, PoolingParams, PoolingResult, RankedDocument
from engine.pooling.request import PoolingPreparer, PoolingRequest
from engine.runtime.core import Core

Input = str | Sequence[int]


class PoolingMethods:
    """Part of `InferenceEngine`. The `options` are the fields of `PoolingParams`."""

    _core: Core

    @property
    def task(self) -> str:
        """What the model is for: "generate", "embed" or "rerank"."""
        return self._core.executor.task

    @property
    def embedding_size(self) -> int:
        return self._preparer("embed").output_size

    def embed(self, texts: str | Iterable[Input], **options: Any) -> np.ndarray:
        """A float32 row for each text or list of token ids, or one vector for a lone text. The first failure raises."""
        return run_blocking(self._embed(texts, options, False))

    async def async_embed(self, texts: str | Iterable[Input], **options: Any) -> np.ndarray:
        return await run_async(self._embed(texts, options, True))

    def rerank(
        self, query: str, documents: Iterable[str], top_n: int | None = None, **options: Any
    ) -> list[RankedDocument]:
        """Best first. The first failure raises."""
        return run_blocking(self._rerank(query, documents, top_n, options, False))

    async def async_rerank(
        self, query: str, documents: Iterable[str], top_n: int | None = None, **options: Any
    ) -> list[RankedDocument]:
        return await run_async(self._rerank(query, documents, top_n, options, True))

    def pool(
        self,
        inputs: Iterable[Input | Pair],
        params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        wait_for_room: bool = True,
        abort_on_failure: bool = False,
    ) -> list[PoolingResult]:
        """As `generate`: one result for each input, with its tokens and its own failure."""
        return run_blocking(self._pool(inputs, params, wait_for_room, abort_on_failure, False))

    async def async_pool(
        self,
        inputs: Iterable[Input | Pair],
        params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        wait_for_room: bool = True,
        abort_on_failure: bool = False,
    ) -> list[PoolingResult]:
        return await run_async(self._pool(inputs, params, wait_for_room, abort_on_failure, True))

    def _preparer(self, wanted: str) -> PoolingPreparer:
        if self.task != wanted or wanted == "generate":
            raise wrong_task(self.task, "embed or rerank" if wanted == "generate" else wanted)
        return cast(PoolingPreparer, self._core.executor.preparer)

    def _embed(self, texts: Any, options: dict[str, Any], watch_task: bool) -> Procedure[np.ndarray]:
        size, params = self.embedding_size, PoolingParams(**options)
        inputs = [texts] if isinstance(texts, str) else _listed("texts", texts)
        results = yield from self._pool(inputs, params, True, True, watch_task)
        embeddings = outputs_of(results, "texts").reshape(len(results), params.dimensions or size)
        return embeddings[0] if isinstance(texts, str) else embeddings

    def _rerank(
        self, query: Any, documents: Any, top_n: Any, options: dict[str, Any], watch_task: bool
    ) -> Procedure[list[RankedDocument]]:
        self._preparer("rerank")
        top_n = None if top_n is None else as_int("top_n", top_n, 1, INT32_MAX)
        pairs = [Pair(query, document) for document in _listed("documents", documents)]
        results = yield from self._pool(pairs, PoolingParams(**options), True, True, watch_task)
        return ranked(outputs_of(results, "documents"))[:top_n]

    def _pool(
        self, inputs: Any, params: Any, wait_for_room: bool, abort_on_failure: bool, watch_task: bool
    ) -> Procedure[list[PoolingResult]]:
        preparer, inputs = self._preparer(self.task), _listed("inputs", inputs)
        params = PoolingParams() if params is None else params
        limits: dict[PoolingParams, SamplingParams] = {}
        for each in params if isinstance(params, list | tuple) else [params]:
            if not isinstance(each, PoolingParams):
                raise InvalidRequestError("params", f"must be PoolingParams, got {type(each).__name__}")
            if each not in limits:
                preparer.check(each)
                limits[each] = SamplingParams(priority=each.priority, timeout=each.timeout, termination_id=-1)

        def make_request(source: Any, options: PoolingParams, arrival: float) -> PoolingRequest:
            return PoolingRequest(uuid.uuid4().hex, source, limits[options], arrival, options)

        procedure = generate(
            self._core, inputs, params, wait_for_room, abort_on_failure, watch_task=watch_task, make=make_request
        )
        return cast(list[PoolingResult], (yield from procedure))


def outputs_of(results: Sequence[PoolingResult], name: str) -> np.ndarray:
    """One row for each result, or the first failure. An input that was refused is called `name[index]`."""
    for index, result in enumerate(results):
        if isinstance(error := result.exception, InvalidRequestError) and error.field in ("input", "document"):
            raise type(error)(f"{name}[{index}]", error.problem)
        if error is not None:
            raise error
    if any(result.output is None for result in results):
        raise EngineUnavailableError("the request was aborted, as the engine was closed or reset")
    return np.array([result.output for result in results], np.float32)


def ranked(scores: np.ndarray) -> list[RankedDocument]:
    """Equal scores keep their order."""
    documents = [RankedDocument(*each) for each in enumerate(scores.ravel().tolist())]
    return sorted(documents, key=lambda document: -document.score)


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InvalidRequestError(name, f"must be a list, got {type(values).__name__}")
    return list(values)
