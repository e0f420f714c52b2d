"""`python -m deploy.query` against a real server."""

import socket

import pytest

from engine import DynamicInferenceEngine, SamplingParams
from tests.serving import PROTOCOLS, Ports, error_line, run_module, serve


@pytest.fixture(scope="module")
def engine(tiny_model):
    with DynamicInferenceEngine.from_pretrained(tiny_model) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def urls(engine):
    with serve(engine) as client:
        yield {
            "http": f"http://127.0.0.1:{client.ports.http}",
            "grpc": f"grpc://127.0.0.1:{client.ports.grpc}",
        }


def query(url, *flags):
    return run_module("deploy.query", "--url", url, "--prompt", "naïve 潮", "--max_output_len=6", *flags)


def printed(engine, prompt, **parameters):
    (result,) = engine.generate([prompt], SamplingParams(num_tokens_to_generate=6, **parameters))
    return result.generated_text + "\n"


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_it_prints_only_the_answer(engine, urls, protocol):
    finished = query(urls[protocol])
    assert (finished.returncode, finished.stderr) == (0, "")
    assert finished.stdout == printed(engine, "naïve 潮", top_k=1)


def test_chat_wraps_the_prompt_in_the_template(engine, urls):
    tokens = engine.tokenizer.apply_chat_template([{"role": "user", "content": "naïve 潮"}])
    assert query(urls["http"], "--chat").stdout == printed(engine, tokens, top_k=1)


def test_a_temperature_alone_turns_sampling_on(engine, urls):
    finished = query(urls["http"].removeprefix("http://"), "--temperature=1.5", "--random_seed=3")
    assert finished.stdout == printed(engine, "naïve 潮", temperature=1.5, seed=3)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_servers_refusal_is_one_line(urls, protocol):
    assert "top_p[0]" in error_line(query(urls[protocol], "--top_p=2"))
    assert "unknown model" in error_line(query(urls[protocol], "--model_name=other"))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_absent_or_silent_server_is_one_line(protocol):
    port = Ports.free().http
    url = f"{protocol}://127.0.0.1:{port}"
    assert url in error_line(query(url))
    with socket.create_server(("127.0.0.1", port)):
        assert url in error_line(query(url, "--timeout=0.5"))


def test_the_wrong_protocol_for_a_port_is_one_line(urls):
    assert error_line(query(urls["grpc"].replace("grpc:", "http:"), "--timeout=5"))
    assert error_line(query(urls["http"].replace("http:", "grpc:"), "--timeout=5"))


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://127.0.0.1:port", "http://"])
def test_a_bad_url_is_one_line(url):
    assert "--url must look like" in error_line(query(url))
