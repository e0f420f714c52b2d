"""`query`, `verify` and their Triton client, against one real server that wants a key."""

import asyncio
import contextlib
import dataclasses
import re
import signal
import socket
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deploy.query import main
from deploy.triton_client import connect
from deploy.triton_client.address import TritonAddress
from deploy.triton_client.client import CallError
from deploy.verify import checks
from deploy.verify.__main__ import main as verify_main
from engine import DynamicInferenceEngine
from tests.checkpoints import save_tiny
from tests.deploy.openai.support import serving
from tests.engine.support import LONG_CONTEXT, OPTIONS
from tests.serving import PROTOCOLS, Ports, serve
from tests.triton_models.support import run
from tests.waiting import TIMEOUT_S

PROMPT = "naïve 潮"
KEY = "open-sesame"
SHAPE = {"vocab_size": 49152, "max_position_embeddings": LONG_CONTEXT}
every_way = pytest.mark.parametrize(
    ("protocol", "mode"), [(protocol, mode) for protocol in PROTOCOLS for mode in ([], ["--stream"])], ids=str
)


@pytest.fixture(scope="module")
def model(tmp_path_factory, smollm):
    return save_tiny(tmp_path_factory.mktemp("served"), tokenizer=smollm, **SHAPE)


@pytest.fixture(scope="module")
def served(model):
    with (
        DynamicInferenceEngine.from_pretrained(model, **OPTIONS) as engine,
        serve(engine, api_key=KEY) as client,
    ):
        yield engine, client.ports


@pytest.fixture(scope="module")
def openai_url(served):
    with serving(served[0]) as api:
        yield api.url


@pytest.fixture
def urls(served):
    return {protocol: f"{protocol}://127.0.0.1:{getattr(served[1], protocol)}" for protocol in PROTOCOLS}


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


@pytest.mark.parametrize("name", ["llm", "llm_stream", "llm_nemo"])
def test_a_stream_takes_any_name_of_nemos_format(served, urls, printed, name):
    engine, _ = served
    assert printed(urls["grpc"], "--stream", "-mn", name) == run(engine, PROMPT, 40).generated_text + "\n"


@every_way
def test_a_chat_and_a_temperature_alone_take_effect(served, urls, printed, protocol, mode):
    engine, _ = served
    tokens = engine.tokenizer.apply_chat_template([{"role": "user", "content": PROMPT}])
    expected = run(engine, tokens, 40, top_k=0, temperature=1.1, seed=3).generated_text + "\n"
    url = urls[protocol].removeprefix("http://")
    assert printed(url, "--chat", "--temperature=1.1", "--random_seed=3", *mode) == expected


@every_way
def test_a_top_k_of_minus_one_is_every_token(served, urls, printed, error_line, protocol, mode):
    expected = run(served[0], PROMPT, 40, top_k=0, seed=3).generated_text + "\n"
    assert printed(urls[protocol], "--top_k", "-1", "--random_seed=3", *mode) == expected
    assert "top_k" in error_line(urls[protocol], "--top_k", "-2", *mode)


def test_the_client_leaves_gevent_out_and_asyncio_working(served, urls):
    program = f"""
import asyncio, sys
from deploy.triton_client import TritonAddress, connect

async def ask(url):
    async with connect(TritonAddress.parse(url), "llm", {KEY!r}, {TIMEOUT_S}) as client:
        whole = await client.infer(prompts="a", max_output_len=4)
        replies = client.generate("a", {{"max_tokens": 4, "temperature": 0}}, stream=True)
        assert "".join([reply["text_output"] async for reply in replies]) == whole
        return whole

print(ascii([asyncio.run(ask(url)) for url in sys.argv[1:]]), "gevent" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program, *urls.values()], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{[run(served[0], 'a', 4).generated_text] * 2!a} False\n", "")


def test_a_refusal_that_overtakes_its_request_keeps_its_reason(urls):
    async def ask():
        async with connect(TritonAddress.parse(urls["grpc"]), "llm", "wrong", TIMEOUT_S) as client:
            for _ in range(300):
                with pytest.raises(CallError, match="restricted"):
                    await anext(client.generate("a", {}, stream=True))

    asyncio.run(ask())


@every_way
def test_the_servers_refusal_is_one_line(urls, error_line, protocol, mode):
    assert "top_p" in error_line(urls[protocol], "--top_p=2", *mode)
    assert "unknown model" in error_line(urls[protocol], "--model_name=other", *mode)
    assert "restricted" in error_line(urls[protocol], "--api_key=wrong", *mode)


@pytest.mark.parametrize("mode", [[], ["--stream"]])
def test_a_reply_past_the_limit_is_one_line(urls, error_line, monkeypatch, mode):
    monkeypatch.setattr("deploy.triton_client.over_http.MAX_REPLY_BYTES", 20)
    assert "the reply is longer than 20 bytes" in error_line(urls["http"], *mode)


@every_way
def test_an_absent_or_silent_server_is_one_line(error_line, protocol, mode):
    port = Ports.free().http
    url = f"{protocol}://127.0.0.1:{port}"
    assert url in error_line(url, *mode)
    with socket.create_server(("127.0.0.1", port)):
        assert url in error_line(url, "--timeout=0.2", *mode)


@every_way
def test_ctrl_c_while_waiting_says_nothing(protocol, mode):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(TIMEOUT_S)
        url = f"{protocol}://127.0.0.1:{silent.getsockname()[1]}"
        command = [sys.executable, "-m", "deploy.query", *arguments(url, *mode)]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as query, silent.accept()[0] as connection:
            connection.recv(1)
            time.sleep(0.1)  # so that it is most likely waiting; it must pass either way
            query.send_signal(signal.SIGINT)
            assert (query.communicate(timeout=TIMEOUT_S)[1], query.returncode) == (b"", 130)


@every_way
def test_the_wrong_protocol_for_a_port_is_one_line(urls, error_line, protocol, mode):
    (other,) = set(PROTOCOLS) - {protocol}
    line = error_line(urls[other].replace(other, protocol), "--timeout=5", *mode)
    assert "http:// on port 8000 and grpc:// on 8001" in line and line.isprintable()


@every_way
def test_the_openai_port_is_said_to_be_no_triton(openai_url, error_line, protocol, mode):
    assert "cannot reach a Triton server" in error_line(openai_url.replace("http", protocol), "--timeout=5", *mode)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--url=ftp://127.0.0.1", "URL must look like"),
        ("--url=http://127.0.0.1:port", "URL must look like"),
        ("--url=http://", "URL must look like"),
        ("--url=http://127.0.0.1:0", "URL must look like"),
        ("--url=http://127.0.0.1:", "URL must look like"),
        ("--url=http://me@127.0.0.1", "URL must look like"),
        ("--temperature=nan", "--temperature must be a number"),
        (f"--top_k={2**63}", "--top_k must be a number that fits in 64 bits"),
        ("--prompt=caf\udce9", "--prompt: is not valid UTF-8"),
        ("--api_key=a\nb", "printable ASCII"),
    ],
    ids=ascii,
)
def test_a_bad_flag_is_one_line(urls, error_line, flag, expected):
    assert expected in error_line(urls["http"], flag)


@given(st.lists(st.sampled_from(["http://", "grpc://", "a", "80", "[::1]", *":/.@[]?# \0é"]), max_size=6).map("".join))
def test_any_url_is_refused_or_becomes_a_host_and_a_port(url):
    try:
        address = TritonAddress.parse(url)
    except ValueError as error:
        assert "URL must look like" in str(error)
    else:
        assert re.fullmatch(r"([a0-9.]+|\[::1\]):[0-9]+", address.host_and_port)
        assert TritonAddress.parse(str(address)) == address


@pytest.fixture
def verify(urls, model, capsys):
    """The exit status, and the names of the checks that failed."""

    def verify(*flags, model=model, url=urls["grpc"]):
        with pytest.raises(SystemExit) as stop:
            verify_main(["--url", url, "--hf_model_id_path", model, "--max_output_len=8", *flags])
        rows = capsys.readouterr().out.splitlines()
        assert len(rows) == 5
        return stop.value.code, [row[6:29].strip() for row in rows if not row.startswith("pass")]

    return verify


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_good_server_passes_verify(verify, urls, protocol):
    assert verify(url=urls[protocol]) == (0, [])


@pytest.mark.parametrize("other", [{"initializer_range": 0.16}, {"vocab_size": 49152 + 64}], ids=["near", "unrelated"])
def test_other_weights_fail_verify(verify, model, tmp_path, other):
    status, failed = verify(f"--tokenizer_id_path={model}", model=save_tiny(tmp_path, **{**SHAPE, **other}))
    assert status == 1 and "log-probs" in failed and set(failed) <= {"tokens", "log-probs"}


def test_a_stream_that_loses_text_and_a_cancel_that_goes_nowhere_fail(verify, monkeypatch):
    ask = checks.Checks._ask

    async def lossy(self, client, prompt, stream):
        answer = await ask(self, client, prompt, stream)
        return dataclasses.replace(answer, text=answer.text[1:]) if stream else answer

    left_open = []
    monkeypatch.setattr(checks.Checks, "_ask", lossy)
    monkeypatch.setattr(checks, "aclosing", lambda call: left_open.append(call) or contextlib.nullcontext(call))
    monkeypatch.setattr(checks, "CANCEL_TIMEOUT_S", 0.5)
    assert verify() == (1, ["streamed equals unary", "cancel frees the slot"])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_wrong_address_or_name_for_verify_is_one_line(served, model, capsys, protocol):
    for port, name, cause in [
        (Ports.free().http, "llm", "refused"),
        (getattr(served[1], protocol), "other", "other_generate"),
    ]:
        with pytest.raises(SystemExit, match="1"):
            verify_main([f"--url={protocol}://127.0.0.1:{port}", "-mn", name, "-hp", model])
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("error: ") and cause in line
