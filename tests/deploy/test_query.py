"""`python -m deploy.query` against a real server that wants a key."""

import socket

import pytest

from deploy import DeployPyTriton
from deploy.query import main
from engine import DynamicInferenceEngine
from tests.serving import PROTOCOLS, Ports, run_module
from tests.triton_models.support import run
from triton_models import LLMDeployable

PROMPT = "naïve 潮"
KEY = "open-sesame"
every_way = pytest.mark.parametrize(
    ("protocol", "mode"), [(protocol, mode) for protocol in PROTOCOLS for mode in ([], ["--stream"])], ids=str
)


@pytest.fixture(scope="module")
def engine(tiny_model):
    with DynamicInferenceEngine.from_pretrained(tiny_model, num_threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def urls(engine):
    ports = Ports.free()
    server = DeployPyTriton("llm", model=LLMDeployable(engine), http_port=ports.http, grpc_port=ports.grpc, api_key=KEY)
    server.deploy()
    try:
        server.run()
        yield {"http": f"http://127.0.0.1:{ports.http}", "grpc": f"grpc://127.0.0.1:{ports.grpc}"}
    finally:
        server.stop()


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("TIDELOOP_API_KEY", KEY)


def arguments(url, *flags):
    return ["--url", url, "--prompt", PROMPT, "--max_output_len=40", *flags]


@pytest.fixture
def printed(capsys):
    def query(url, *flags):
        main(arguments(url, *flags))
        return capsys.readouterr().out

    return query


@pytest.fixture
def error_line(capsys):
    def query(url, *flags):
        with pytest.raises(SystemExit) as raised:
            main(arguments(url, *flags))
        captured = capsys.readouterr()
        (line,) = captured.err.splitlines()
        assert raised.value.code and line.startswith("error: ") and not captured.out
        return line

    return query


def test_the_command_prints_only_the_answer(engine, urls):
    finished = run_module("deploy.query", *arguments(urls["grpc"], "--stream"))
    assert (finished.returncode, finished.stderr) == (0, "")
    assert finished.stdout == run(engine, PROMPT, 40).generated_text + "\n"


@every_way
def test_a_chat_and_a_temperature_alone_take_effect(engine, urls, printed, protocol, mode):
    tokens = engine.tokenizer.apply_chat_template([{"role": "user", "content": PROMPT}])
    expected = run(engine, tokens, 40, top_k=0, temperature=1.1, seed=3).generated_text + "\n"
    url = urls[protocol].removeprefix("http://")
    assert printed(url, "--chat", "--temperature=1.1", "--random_seed=3", *mode) == expected


@every_way
def test_the_servers_refusal_is_one_line(urls, error_line, protocol, mode):
    assert "top_p" in error_line(urls[protocol], "--top_p=2", *mode)
    assert "unknown model" in error_line(urls[protocol], "--model_name=other", *mode)
    assert "restricted" in error_line(urls[protocol], "--api_key=wrong", *mode)


@every_way
def test_an_absent_or_silent_server_is_one_line(error_line, protocol, mode):
    port = Ports.free().http
    url = f"{protocol}://127.0.0.1:{port}"
    assert url in error_line(url, *mode)
    with socket.create_server(("127.0.0.1", port)):
        assert url in error_line(url, "--timeout=0.2", *mode)


@every_way
def test_the_wrong_protocol_for_a_port_is_one_line(urls, error_line, protocol, mode):
    (other,) = set(PROTOCOLS) - {protocol}
    assert error_line(urls[other].replace(other, protocol), "--timeout=5", *mode)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--url=ftp://127.0.0.1", "URL must look like"),
        ("--url=http://127.0.0.1:port", "URL must look like"),
        ("--url=http://", "URL must look like"),
        ("--temperature=nan", "--temperature must be a number"),
        (f"--top_k={2**63}", "--top_k must be a number that fits in 64 bits"),
        ("--prompt=caf\udce9", "--prompt is not valid UTF-8"),
        ("--api_key=a\nb", "printable ASCII"),
    ],
    ids=ascii,
)
def test_a_bad_flag_is_one_line(urls, error_line, flag, expected):
    assert expected in error_line(urls["http"], flag)
