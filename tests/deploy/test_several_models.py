"""One real launcher with two models that load and one that does not. The last test ends it."""

import json
import signal
import sys

import pytest
from tritonclient.utils import InferenceServerException

from engine import DynamicInferenceEngine, SamplingParams
from tests.checkpoints import save_tiny
from tests.deploy.cancel_storm import read_metrics
from tests.serving import PROTOCOLS, Client, fetch, launch
from tests.waiting import wait_until

FAILING = (sys.executable, "-m", "tests.deploy.failing_launcher")


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory, tiny_model, smollm):
    other = save_tiny(tmp_path_factory.mktemp("other"), tokenizer=smollm, vocab_size=49152, num_hidden_layers=1)
    return {"chat": str(tiny_model), "code": str(other)}


@pytest.fixture(scope="module")
def launcher(checkpoints, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "team.yaml"
    code = {"model": checkpoints["code"], "max_seq_len": 64, "max_batch_size": 2, "served_model_name": "org/code"}
    config.write_text(json.dumps({"models": {"broken": "/no/such/model", "code": code}}))
    with launch(checkpoints["chat"], "-tmn=chat", "-imsl=128", f"--config={config}", command=FAILING) as launched:
        launched.wait_until_ready()
        yield launched


@pytest.fixture(scope="module")
def answers(checkpoints):
    """From engines that run alone."""
    texts = {}
    for name, folder in checkpoints.items():
        with DynamicInferenceEngine.from_pretrained(folder, num_threads=1) as engine:
            texts[name] = engine.generate(["Hello"], SamplingParams(top_k=1, num_tokens_to_generate=4))[
                0
            ].generated_text
    assert texts["chat"] != texts["code"]
    return texts


def complete(launcher, model):
    """The status, and the text or the error's message."""
    body = {"model": model, "prompt": "Hello", "max_tokens": 4, "temperature": 0}
    status, text = fetch(launcher.ports.openai, "/v1/completions", body)
    reply = json.loads(text)
    return status, reply["choices"][0]["text"] if status == 200 else reply["error"]["message"]


def readiness(launcher, name):
    ports = launcher.ports
    routes = [(ports.openai, f"/health?model={name}"), (ports.http, f"/v2/models/{name}_generate/ready")]
    gauge = read_metrics(ports.metrics)[f"tideloop_ready {name}"]
    return {*(fetch(*route)[0] == 200 for route in routes), Client(ports).grpc.is_model_ready(name), gauge == 1}


def test_each_name_reaches_its_own_engine(launcher, answers, checkpoints):
    for name, meant in {"chat": "chat", None: "chat", "org/code": "code", checkpoints["code"]: "code"}.items():
        assert complete(launcher, name) == (200, answers[meant])
    for protocol in PROTOCOLS:
        for name, answer in answers.items():
            assert Client(launcher.ports, name).ask(["Hello"], protocol, max_length=4) == [answer]


def test_each_has_its_own_limits(launcher, checkpoints):
    listed = json.loads(fetch(launcher.ports.openai, "/v1/models")[1])["data"]
    lengths = {"chat": 128, checkpoints["chat"]: 128, "org/code": 64, "code": 64, checkpoints["code"]: 64}
    assert [(each["id"], each["max_model_len"]) for each in listed] == list(lengths.items())
    assert len(Client(launcher.ports, "chat").ask(["a"] * 3, max_length=1)) == 3
    with pytest.raises(InferenceServerException, match="batch-size must be <= 2"):
        Client(launcher.ports, "code").ask(["a"] * 3)


def test_an_unknown_model_is_a_404_that_lists_the_names(launcher):
    ports = launcher.ports
    for status, text in (
        complete(launcher, "other"),
        fetch(ports.openai, "/health?model=other"),
        fetch(ports.openai, "/tokenizer_info?model=other"),
        fetch(ports.http, "/v2/models/other/generate", {"text_input": "a"}),
        fetch(ports.http, "/v2/models/other/config"),
    ):
        assert status == 404 and "this server has chat, " in text and " code, " in text
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*this server has chat, .* code, "):
        Client(ports, "other").ask(["a"])


def test_a_model_that_did_not_load_says_why_and_leaves_the_server_ready(launcher):
    ports, cause = launcher.ports, "could not be loaded: '/no/such/model' is not a folder"
    assert "2 of 3 models" in launcher.output and "FAILED   '/no/such/model' is not a folder" in launcher.output
    assert [readiness(launcher, name) for name in ("chat", "broken", "code")] == [{True}, {False}, {True}]
    for status, text in (complete(launcher, "broken"), fetch(ports.http, "/v2/models/broken/generate", {"a": 1})):
        assert status == 503 and cause in text
    assert fetch(ports.http, "/v2/health/ready")[0] == 200
    states = {"chat": "ok", "broken": f"the model {cause}", "code": "ok"}
    assert json.loads(fetch(ports.openai, "/health")[1]) == {"status": "ok", "models": states}


def test_metrics_are_counted_by_model(launcher):
    before = read_metrics(launcher.ports.openai)
    complete(launcher, "org/code")
    names = [f"tideloop_generated_tokens_total {name}" for name in ("chat", "code")]
    wait_until(lambda: [read_metrics(launcher.ports.metrics)[name] - before[name] for name in names] == [0, 4])
    page = fetch(launcher.ports.metrics, "/metrics")[1]
    types = [line for line in page.splitlines() if line.startswith("# TYPE")]
    assert len(types) == len(set(types)) and "\nprocess_resident_memory_bytes " in page


def test_the_server_outlives_every_engine_but_the_last(launcher, answers):
    launcher.process.send_signal(signal.SIGUSR1)
    launcher.read_until("code: Not ready: the engine is closed.")
    assert (readiness(launcher, "chat"), readiness(launcher, "code")) == ({True}, {False})
    assert (complete(launcher, "chat"), complete(launcher, "code")[0]) == ((200, answers["chat"]), 503)
    assert Client(launcher.ports, "chat").ask(["Hello"], max_length=4) == [answers["chat"]]
    with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*closed"):
        Client(launcher.ports, "code").ask(["Hello"])
    launcher.process.send_signal(signal.SIGUSR1)
    assert launcher.wait() == 1
    assert "chat: the engine is closed; broken: the model could not be loaded" in launcher.output.splitlines()[-1]
