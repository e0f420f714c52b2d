"""Embeddings and reranking through the real servers, with their real clients."""

import json
import subprocess

import numpy as np
import openai
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from deploy.health import Health
from deploy.metrics import Metrics
from deploy.served_models import FailedModel, ServedModel, ServedModels
from engine import DynamicInferenceEngine
from tests.deploy.openai.support import HELLO, serving
from tests.encoders import MINILM, MS_MARCO, TEXTS, WORDS, wordpiece
from tests.engine.support import OPTIONS, busy
from tests.serving import examples, fetch, launch
from tests.waiting import TIMEOUT_S, wait_until


@pytest.fixture(scope="module")
def embedder(tiny_embedder):
    engine = DynamicInferenceEngine.from_pretrained(tiny_embedder, **OPTIONS, max_queued_requests=500)
    with engine, serving(engine) as api:
        yield api


@pytest.fixture(scope="module")
def reranker(tiny_reranker):
    with DynamicInferenceEngine.from_pretrained(tiny_reranker, **OPTIONS) as engine, serving(engine) as api:
        yield api


def vectors(reply):
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.float32([each.embedding for each in reply.data])


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_openais_client_gets_the_engines_embeddings(embedder, encoding):
    def create(source, **options):
        return embedder.client.embeddings.create(model="llm", input=source, **encoding, **options)

    expected, ids = embedder.engine.embed(TEXTS), wordpiece()(TEXTS, truncation=True).input_ids
    reply = create(TEXTS, user="someone")
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("llm", *[sum(map(len, ids))] * 2)
    for source, rows in [(TEXTS, expected), (ids, expected), (TEXTS[1], expected[1:2]), (ids[1], expected[1:2])]:
        np.testing.assert_array_equal(vectors(create(source)), rows)
    np.testing.assert_array_equal(vectors(create(TEXTS[1:2] * 400))[-1], expected[1])  # rendered on a thread
    extras = {"prompt_name": "query", "truncate_prompt_tokens": 9, "truncation_side": "left", "use_activation": False}
    options = {"prompt_name": "query", "max_tokens": 9, "truncation_side": "left", "normalize": False}
    reply = create(TEXTS, dimensions=7, extra_body=extras)
    np.testing.assert_array_equal(vectors(reply), embedder.engine.embed(TEXTS, dimensions=7, **options))


@pytest.mark.parametrize(
    ("path", "extras", "count", "has_documents"),
    [
        ("/v1/rerank", {"top_n": 0}, 7, True),  # vLLM
        ("/rerank", {"top_n": 2, "return_documents": False, "truncation": True}, 2, False),  # Jina
        ("/v1/rerank", {"documents": [{"text": text, "id": 1} for text in TEXTS], "rank_fields": ["text"]}, 7, True),
        ("/v2/rerank", {"top_n": 99, "max_tokens_per_doc": 4096, "priority": 1}, 7, True),  # Cohere
    ],
)
def test_each_dialect_of_rerank(reranker, path, extras, count, has_documents):
    reply = reranker.http.post(path, json={"model": "llm", "query": "tides", "documents": TEXTS} | extras).json()
    assert reply["results"] == [
        {"index": index, "relevance_score": score} | ({"document": {"text": TEXTS[index]}} if has_documents else {})
        for index, score in reranker.engine.rerank("tides", TEXTS)[:count]
    ]
    tokens = wordpiece()(["tides"] * len(TEXTS), TEXTS, truncation=True).input_ids
    assert reply["usage"]["total_tokens"] == reply["meta"]["tokens"]["input_tokens"] == sum(map(len, tokens))


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": ["a"] * 501}, "input"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input"),
        ("/v1/embeddings", {"input": "a", "add_special_tokens": False}, "add_special_tokens"),
        ("/v1/embeddings", {"input": ["a", [10**30]]}, "input[1]"),
        ("/v1/embeddings", {"input": ["a", WORDS * 20], "truncate": False}, "input[1]"),
        ("/v1/embeddings", {"input": "a", "dimensions": 43}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 201}, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": "a", "temperature": 1}, "temperature"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "model"),
        ("/v1/completions", {"prompt": "a"}, "model"),
        ("/v1/chat/completions", {"messages": HELLO}, "model"),
    ],
)
def test_a_bad_request_names_its_field(embedder, path, body, param):
    reply = embedder.http.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("extras", "param"),
    [
        ({"documents": [{"image": "x"}]}, "documents[0].text"),
        ({"max_chunks_per_doc": 9}, "max_chunks_per_doc"),
        ({"max_tokens_per_doc": 2**40}, "max_tokens_per_doc"),
        ({"documents": ["b", WORDS * 20], "truncation": False}, "documents[1]"),
    ],
)
def test_a_bad_reranking_names_its_field(reranker, extras, param):
    reply = reranker.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]} | extras)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_unknown_models_sleep_a_full_queue_and_a_client_that_leaves(embedder):
    engine, create = embedder.engine, embedder.client.embeddings.create
    with pytest.raises(openai.NotFoundError, match="this server has llm"):
        create(model="other", input="a")
    engine.sleep()
    assert embedder.http.post("/v1/embeddings", json={"input": "a"}).status_code == 503
    engine.wake_up()
    steps, body = engine.stats().steps, json.dumps({"input": ["a"] * 500})
    head = f"POST /v1/embeddings HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with busy(engine):
        with embedder.connect() as connection:
            connection.sendall(f"{head}\r\n\r\n{body}".encode())
            wait_until(lambda: engine.stats().waiting == 500)
            with pytest.raises(openai.RateLimitError):
                create(model="llm", input="a")
        wait_until(lambda: not embedder.server.requests_in_flight)
    wait_until(embedder.is_idle)
    assert engine.stats().steps == steps
    assert 'tideloop_requests_total{outcome="abort"} 0.0' not in embedder.http.get("/metrics").text


def test_a_request_without_a_model_goes_to_the_first_for_its_task_and_never_past_a_failed_one(embedder, tiny_ids_model):
    with DynamicInferenceEngine.from_pretrained(tiny_ids_model, **OPTIONS) as chat:
        engines = {"embed": embedder.engine, "chat": chat}
        loaded = [ServedModel(name, [name], each, Health(each), Metrics(each)) for name, each in engines.items()]
        with serving(ServedModels(loaded)) as api:
            assert api.http.post("/v1/completions", json={"prompt": [5], "max_tokens": 1}).json()["model"] == "chat"
        with serving(ServedModels([FailedModel("first", ["first"], "it is missing"), *loaded])) as api:
            replies = [api.http.post("/v1/embeddings", json={"input": "a", "model": name}) for name in (None, "embed")]
            assert [reply.status_code for reply in replies] == [503, 200]


def test_the_request_timeout_applies(embedder):
    with serving(embedder.engine, request_timeout=0.01) as api, busy(embedder.engine):
        assert api.http.post("/v1/embeddings", json={"input": "a"}).status_code == 504


def test_the_manuals_examples_run(embedder, tiny_embedder, tiny_reranker, capsys):
    for program in examples("embeddings.md", "python"):
        program = program.replace(MINILM, tiny_embedder).replace(MS_MARCO, tiny_reranker)
        exec(program.replace("http://127.0.0.1:8080", embedder.url), {})
    first, _, _, last = capsys.readouterr().out.splitlines()
    assert first.startswith("(2, 42)") and last == "32 7"


@pytest.fixture(scope="module")
def launcher(tiny_embedder, tiny_reranker, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "models.yaml"
    config.write_text(json.dumps({"models": {"rank": tiny_reranker}}))
    with launch(tiny_embedder, "-tmn=embed", "--device=cpu", f"--config={config}") as launched:
        launched.wait_until_ready()
        yield launched


def infer(launcher, model, **columns):
    """Each input is a list with a value for each row."""
    inputs = []
    for name, column in columns.items():
        tensor = np.array(column, object if isinstance(column[0], str) else np.int32 if name == "input_ids" else None)
        tensor = tensor.reshape(len(column), -1)
        described = tritonclient.grpc.InferInput(name, tensor.shape, np_to_triton_dtype(tensor.dtype))
        inputs.append(described.set_data_from_numpy(tensor))
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{launcher.ports.grpc}") as client:
        return client.infer(model, inputs, client_timeout=TIMEOUT_S).as_numpy


def test_the_launcher_serves_both_through_triton(launcher, embedder, reranker):
    ids = wordpiece()(TEXTS, truncation=True).input_ids
    reply = infer(launcher, "embed", texts=TEXTS)
    np.testing.assert_array_equal(reply("embeddings"), embedder.engine.embed(TEXTS))
    assert reply("num_input_tokens").tolist() == [[len(each)] for each in ids]
    padded = [each + [-1] * (200 - len(each)) for each in ids]
    reply = infer(launcher, "embed", input_ids=padded, dimensions=[5] * 7, normalize=[False] * 7)
    np.testing.assert_array_equal(reply("embeddings"), embedder.engine.embed(TEXTS, dimensions=5, normalize=False))
    reply = infer(launcher, "embed", texts=["a", "a"], prompt_name=["query", "document"])
    np.testing.assert_array_equal(reply("embeddings"), embedder.engine.embed(["find: a", "a"]))
    scores = infer(launcher, "rank", query=["tides"] * 7, documents=TEXTS)("scores")
    assert scores.tolist() == [[score] for _, score in sorted(reranker.engine.rerank("tides", TEXTS))]
    status, text = fetch(launcher.ports.http, "/v2/models/embed/generate", {"texts": "a"})
    assert (status, np.float32(json.loads(text)["embeddings"]).tolist()) == (200, embedder.engine.embed("a").tolist())


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"dimensions": [3]}, "exactly one of the inputs texts and input_ids"),
        ({"texts": ["a", "b"], "dimensions": [3, 4]}, "the same in every row"),
        ({"texts": ["a"], "dimensions": [0]}, "dimensions must be an integer"),
        ({"texts": ["a", WORDS * 20], "truncate": [False, False]}, r"texts\[1\] is too long"),
        ({"input_ids": [[5, 99999]]}, r"input_ids\[0\] has a token id outside"),
    ],
)
def test_triton_names_a_bad_input(launcher, columns, message):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{message}"):
        infer(launcher, "embed", **columns)


def test_the_banners_command_works_and_each_route_finds_its_model(launcher):
    command = launcher.output.partition("Try it:\n")[2].splitlines()[0]
    assert json.loads(subprocess.check_output(command, shell=True, timeout=TIMEOUT_S))["model"] == "embed"
    status, text = fetch(launcher.ports.openai, "/v1/rerank", {"query": "a", "documents": ["b"]})
    assert (status, json.loads(text)["model"]) == (200, "rank")
