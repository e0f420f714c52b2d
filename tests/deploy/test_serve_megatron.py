"""`tideloop serve` on Megatron checkpoints, with NeMo's client and with the flags of NeMo's and vLLM's scripts."""

import json
import re
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from pytriton.client import ModelClient
from transformers import AutoTokenizer

from deploy.export import export
from tests.checkpoints import load_reference, reference_greedy
from tests.engine.models.megatron.support import ITERATION, TOKENIZER, copy_fixture, expected
from tests.serving import Ports, fetch, launch
from tests.triton_models.support import import_nemo
from tests.waiting import TIMEOUT_S

SERVE = (str(Path(sys.executable).with_name("tideloop")), "serve")
ORIGIN = "http://localhost:3000"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Two launchers, which start side by side."""
    folder, ports = tmp_path_factory.mktemp("megatron"), Ports.free()
    tied, untied = (copy_fixture(name, folder) for name in ("tp2_pp2_tied", "tp2_pp2_untied"))
    for root in (tied, untied):
        (root / ITERATION / "generation_config.json").write_text('{"top_k": 1}')
    shared = ["--torch-dtype", "float32", "--num-threads", "1"]
    as_nemo = ["-mc", tied, "--tensor_parallelism_size", "1", "--pipeline_parallelism_size", "2", "-mf", "megatron"]
    as_vllm = ["-mc", untied, "--port", str(ports.openai), "--served-model-name", "org/name", "--generation-config"]
    as_vllm += ["auto", "--allowed-origins", json.dumps([ORIGIN]), "--tool-call-parser", "llama3_json"]
    with (
        launch(tied, *as_nemo, *shared, command=SERVE) as first,
        launch(untied, *as_vllm, *shared, command=SERVE, ports=ports) as second,
    ):
        for each in (first, second):
            each.wait_until_ready()
        yield {tied.name: (first, tied), untied.name: (second, untied)}


@pytest.mark.parametrize("name", ["tp2_pp2_tied", "tp2_pp2_untied"])
def test_nemos_clients_get_megatrons_greedy_tokens(servers, name, tmp_path):
    launcher, root = servers[name]
    url, truth = f"127.0.0.1:{launcher.ports.http}", expected(name)
    with ModelClient(url, "llm") as client:
        settings = {"max_length": np.array([[12]]), "max_batch_size": np.array([[8]])}
        prompt = np.array([truth["prompt"]], np.int32)
        reply = client.infer_batch(input_ids=prompt, return_output_ids=np.array([[True]]), **settings)
    assert reply["output_ids"].tolist() == [truth["generated"]]

    reference, tokenizer = (
        load_reference(export(root, tmp_path / "hf", progress=False)),
        AutoTokenizer.from_pretrained(TOKENIZER),
    )
    tokens = reference_greedy(reference, tokenizer.encode("Once upon a time"), 12, eos_token_id=None)
    query = import_nemo("nemo_deploy.llm").NemoQueryLLMPyTorch(url, "llm")
    reply = query.query_llm(["Once upon a time"], max_length=12, top_k=1)
    assert reply["choices"][0]["text"].tolist() == [[tokenizer.decode(tokens)]]


def test_the_banner_says_what_applies_and_what_could(servers):
    (first, _), (second, _) = servers.values()
    assert "256 tokens each" in first.output
    assert "Note: --pipeline_parallelism_size has no effect: a checkpoint loads whatever" in first.output
    assert re.search(r"chat +tools: \w+.*, reasoning: none\n", first.output)
    assert "the model recommends top_k 1; --generation_config auto applies that\n" in first.output
    assert "CORS" not in first.output and "Note:" not in second.output
    assert "the OpenAI API defaults to the model's top_k 1\n" in second.output
    assert f"CORS     {ORIGIN}\n" in second.output


def test_vllms_flags_reach_the_openai_api(servers):
    launcher, _ = servers["tp2_pp2_untied"]
    request = urllib.request.Request(f"{launcher.openai_url}/models", headers={"Origin": ORIGIN})
    with urllib.request.urlopen(request, timeout=TIMEOUT_S) as reply:
        assert reply.headers["Access-Control-Allow-Origin"] == ORIGIN
        assert json.load(reply)["data"][0]["id"] == "org/name"
    truth = expected("tp2_pp2_untied")
    body = {"model": "org/name", "prompt": truth["prompt"], "max_tokens": 12, "return_token_ids": True}
    _, reply = fetch(launcher.ports.openai, "/v1/completions", body)
    assert json.loads(reply)["choices"][0]["token_ids"] == truth["generated"]
