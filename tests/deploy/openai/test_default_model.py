"""Which of several models answers a request that names none."""

import pytest
from lm_eval.utils import check_remote_tokenizer_support

from deploy.health import Health
from deploy.metrics import Metrics
from deploy.served_models import FailedModel, ServedModel, ServedModels
from engine import DynamicInferenceEngine
from tests.deploy.openai.support import HELLO, serving

GENERATING = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
}


@pytest.fixture(scope="module")
def serve(api, thinking_api, tiny_embedder):
    with DynamicInferenceEngine.from_pretrained(tiny_embedder, num_threads=1) as embedder:
        engines = {"embed": embedder, "chat": api.engine, "think": thinking_api.engine}
        models = {name: ServedModel(name, [name], e, Health(e), Metrics(e)) for name, e in engines.items()}
        models["broken"] = FailedModel("broken", ["broken"], "its folder is empty")
        yield lambda *names: serving(ServedModels(models[name] for name in names))


def generated(server):
    return [server.http.post(path, json=body) for path, body in GENERATING.items()]


def tokenized(server, **model):
    return [
        server.http.post("/tokenize", json={"prompt": "Good day", **model}),
        server.http.post("/detokenize", json={"tokens": [270], **model}),
        server.http.get("/tokenizer_info", params=model),
    ]


def bodies(replies):
    return [reply.raise_for_status().json() for reply in replies]


def test_an_embedding_model_that_comes_first_is_passed_over(serve, api):
    with serve("embed", "chat") as server:
        assert [body["model"] for body in bodies(generated(server))] == ["chat"] * 3
        assert bodies(tokenized(server)) == bodies(tokenized(api))


def test_the_tokenizer_is_not_guessed_among_language_models(serve, thinking_api):
    with serve("embed", "chat", "think") as server:
        assert [body["model"] for body in bodies(generated(server))] == ["chat"] * 3
        errors = {(reply.status_code, reply.json()["error"]["message"]) for reply in tokenized(server)}
        assert errors == {(400, "model is required, as each of chat, think has its own tokenizer")}
        assert bodies(tokenized(server, model="think")) == bodies(tokenized(thinking_api))
        assert not check_remote_tokenizer_support(f"{server.url}/v1/completions")  # so it loads the model's own


def test_no_other_model_stands_in_for_one_that_did_not_load(serve):
    with serve("broken", "chat") as server:
        assert [reply.status_code for reply in generated(server) + tokenized(server)] == [503] * 3 + [400] * 3
