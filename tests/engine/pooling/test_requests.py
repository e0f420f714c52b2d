"""Embeddings and scores under the engine's queue, deadlines, cancellation and sleep."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from engine import (
    DynamicInferenceEngine,
    EngineUnavailableError,
    InvalidRequestError,
    ModelLoadError,
    Pair,
    PoolingParams,
    QueueFullError,
    RequestTimeoutError,
    SamplingParams,
    StaticInferenceEngine,
)
from tests.encoders import TEXTS, WORDS, wordpiece
from tests.engine.support import OPTIONS, busy
from tests.waiting import wait_until


@pytest.fixture(scope="module")
def engine(tiny_embedder):
    with DynamicInferenceEngine.from_pretrained(tiny_embedder, **OPTIONS, max_queued_requests=12) as engine:
        yield engine


@pytest.fixture(scope="module")
def reranker(tiny_reranker):
    with StaticInferenceEngine.from_pretrained(tiny_reranker, **OPTIONS) as engine:
        yield engine


def test_any_thread_or_loop_gets_the_same_answer(engine, tiny_embedder):
    async def both_forms():
        return engine.embed(TEXTS), await engine.async_embed(iter(TEXTS))

    expected = engine.embed(TEXTS)
    assert expected.shape == (len(TEXTS), 42) and expected.dtype == np.float32
    with ThreadPoolExecutor(4) as threads, StaticInferenceEngine.from_pretrained(tiny_embedder, **OPTIONS) as static:
        answers = [*threads.map(engine.embed, [TEXTS] * 4), *asyncio.run(both_forms()), static.embed(np.array(TEXTS))]
    for answer in answers:
        np.testing.assert_array_equal(answer, expected)
    np.testing.assert_array_equal(engine.embed(TEXTS[1]), expected[1])
    np.testing.assert_array_equal(engine.embed([wordpiece().encode(TEXTS[1])])[0], expected[1])
    np.testing.assert_array_equal(engine.embed(TEXTS * 9)[-len(TEXTS) :], expected)  # more than the queue holds
    assert engine.embed([]).shape == (0, 42)


def test_dimensions_and_normalization(engine):
    unit, raw = engine.embed(WORDS), engine.embed(WORDS, normalize=False)
    assert np.linalg.norm(raw) > 2
    np.testing.assert_allclose(unit, raw / np.linalg.norm(raw), atol=1e-6)
    np.testing.assert_allclose(engine.embed(WORDS, dimensions=5), raw[:5] / np.linalg.norm(raw[:5]), atol=1e-6)
    np.testing.assert_array_equal(engine.embed(WORDS, dimensions=5, normalize=False), raw[:5])


def test_truncation(engine, reranker):
    def text(engine, source, **options):
        return wordpiece().decode(engine.pool([source], PoolingParams(**options))[0].prompt_tokens)

    assert text(engine, WORDS, max_tokens=4) == "[CLS] a tide [SEP]"
    assert text(engine, WORDS, max_tokens=4, truncation_side="left") == "[CLS] every ocean [SEP]"
    assert text(reranker, Pair("why so", WORDS), max_document_tokens=1) == "[CLS] why so [SEP] a [SEP]"


def test_reranking_puts_the_best_first(reranker):
    ranking = reranker.rerank("tides", TEXTS)
    scores = [document.score for document in ranking]
    assert scores == sorted(scores, reverse=True) and sorted(dict(ranking)) == list(range(len(TEXTS)))
    assert asyncio.run(reranker.async_rerank("tides", TEXTS, top_n=2)) == ranking[:2]
    assert reranker.rerank("tides", []) == []


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["fine", None], {}, r"texts\[1\] must be text or token ids"),
        (["fine", [1.5]], {}, r"texts\[1\] must be text or a flat list"),
        ([[30522]], {}, "token id outside"),
        ([[]], {}, "has no tokens"),
        ([[5] * 201], {}, "201 tokens, and the limit is 200"),
        ([WORDS * 20], {"truncate": False}, "too long"),
        (["a" * (2**20 + 1)], {}, "characters; the limit"),
        (["\ud800"], {}, "not valid Unicode"),
        ([[5]], {"prompt_name": "query"}, "prompt_name cannot apply to token ids"),
        ({"a": 1}, {}, "texts must be a list"),
        (["a"], {"dimensions": 43}, "dimensions is 43"),
        (["a"], {"prompt_name": "other"}, "this model has query, document"),
        (["a"], {"prompt_name": "query", "prompt": "b"}, "cannot be set with prompt"),
        (["a"], {"max_tokens": 2}, "max_tokens must be from 3 to 200"),
        (["a"], {"max_document_tokens": 2}, "max_document_tokens cannot apply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(engine, texts, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        engine.embed(texts, **options)


def test_a_bad_input_fails_alone_in_pool(engine):
    assert [result.output is None for result in engine.pool(["a", 5, Pair("a", "b"), "b"])] == [0, 1, 1, 0]


def test_each_model_refuses_the_other_tasks(engine, reranker, tiny_ids_model):
    with DynamicInferenceEngine.from_pretrained(tiny_ids_model, **OPTIONS) as generator:
        for call, message in [
            (lambda: engine.generate(["a"]), "an embedding model, which can embed but cannot generate"),
            (lambda: engine.stream("a"), "cannot generate"),
            (lambda: engine.add_request(1, "a"), "cannot generate"),
            (lambda: engine.chat([{"role": "user", "content": "a"}]), "cannot chat"),
            (lambda: engine.rerank("a", ["b"]), "cannot rerank"),
            (lambda: reranker.embed(["a"]), "a cross-encoder, which can rerank but cannot embed"),
            (lambda: reranker.rerank("a", ["b"], dimensions=1), "dimensions cannot apply"),
            (lambda: reranker.rerank(None, ["b"]), "query must be text"),
            (lambda: generator.embed([[5]]), "a language model, which can generate but cannot embed"),
            (lambda: generator.pool([[5]]), "cannot embed or rerank"),
        ]:
            with pytest.raises(InvalidRequestError, match=message):
                call()
    assert not engine.has_unfinished_requests()


def test_adapters_and_updates_are_refused(engine, tiny_embedder):
    with pytest.raises(ModelLoadError, match="update_weights needs a model that generates"):
        engine.update_weights(tiny_embedder)
    with pytest.raises(TypeError, match="lora_name"):
        engine.embed(["a"], lora_name="sql")
    with pytest.raises(InvalidRequestError, match="params must be PoolingParams"):
        engine.pool(["a"], SamplingParams(lora_name="sql"))


def test_callers_share_steps_by_priority_and_compute_no_padding(engine):
    order, before = [], engine.stats()
    engine.add_observer(lambda result: order.append(result.prompt_length))
    engine.sleep()
    with ThreadPoolExecutor(10) as threads:
        for count in range(1, 11):
            threads.submit(engine.embed, [[5] * count], priority=-1 if count == 10 else 0, timeout=99)
            wait_until(lambda count=count: len(engine._core._held) == count)
        engine.wake_up()
    after = engine.stats()
    assert (after.steps - before.steps, after.prefill_tokens - before.prefill_tokens) == (2, 55)
    assert order == [10, *range(1, 10)]


def test_a_full_queue_a_deadline_and_a_cancellation(engine):
    async def cancelled():
        task = asyncio.create_task(engine.async_embed(["a"] * 11))
        while engine.stats().waiting < 12:
            await asyncio.sleep(0)
        with pytest.raises(QueueFullError):
            await engine.async_pool(["a"], wait_for_room=False)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    steps = engine.stats().steps
    with busy(engine):
        with pytest.raises(RequestTimeoutError):
            engine.embed(["a"], timeout=0.01)
        asyncio.run(cancelled())
    wait_until(lambda: engine.stats().waiting == 0)
    assert engine.stats().steps == steps


@pytest.mark.parametrize("level", [1, 2])
def test_sleep(engine, level):
    expected = engine.embed(TEXTS)
    engine.sleep(level)
    with pytest.raises(EngineUnavailableError, match="asleep"):
        engine.embed(TEXTS)
    with ThreadPoolExecutor() as threads:
        held = threads.submit(engine.embed, TEXTS, timeout=99)
        wait_until(lambda: engine.stats().waiting == len(TEXTS))
        engine.wake_up()
    np.testing.assert_array_equal(held.result(), expected)
