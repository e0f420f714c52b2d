"""Disconnects, full queues, deadlines, stalled clients, thousands of open requests, and the server's life."""

import asyncio
import contextlib
import json
import resource
import socket

import openai
import pytest
import uvloop

from deploy import ServerError
from deploy.health import Health
from deploy.openai import OpenAIServer, gate
from tests.deploy.openai.support import load, paused, raw_request, serving
from tests.waiting import TIMEOUT_S, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

# Far more work than any test waits for.
ENDLESS = {"prompt": [1], "n": 128, "max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(long_model):
    with load(long_model, max_batch_size=32) as engine:
        yield engine


def endless_stream(api):
    """With log-probs, as a model with no tokenizer has no text to send."""
    return api.client.completions.create(model="llm", prompt=[1], logprobs=0, stream=True, extra_body=ENDLESS)


def read_to_the_end(connection):
    received = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while data := connection.recv(2**20):
            received += data
    return received


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_every_choice(engine, stream):
    results = []
    engine.add_observer(results.append)
    with serving(engine) as api:
        with api.connect() as connection:
            connection.sendall(raw_request(**ENDLESS, stream=stream, logprobs=0))
            wait_until(lambda: engine.stats().running and engine.stats().waiting)
        wait_until(lambda: api.is_idle() and len(results) == 128)
    assert {result.finish_reason for result in results} == {"abort"}


def test_a_full_queue_gives_429_and_keeps_nothing_of_the_request(tiny_ids_model):
    with load(tiny_ids_model, max_queued_requests=4) as engine, serving(engine) as api:
        with api.connect() as connection:
            with paused(engine):
                connection.sendall(raw_request(prompt=[1], n=3))
                wait_until(lambda: engine.stats().waiting == 3)
                with pytest.raises(openai.RateLimitError) as caught:
                    api.complete([1], n=2, stream=True)
                with pytest.raises(openai.BadRequestError, match="5 answers in all; the limit is 4"):
                    api.complete([1], n=5)
            assert read_to_the_end(connection).startswith(b"HTTP/1.1 200")
        assert (caught.value.response.headers["Retry-After"], caught.value.code) == ("1", "queue_full")
        wait_until(api.is_idle)


def test_open_requests_hold_a_bounded_number_of_bytes(engine, monkeypatch):
    monkeypatch.setattr(gate, "MAX_HELD_BODY_BYTES", 1000)
    with serving(engine) as api:
        with paused(engine), api.connect() as connection:
            connection.sendall(raw_request(prompt=[1] * 300))
            wait_until(lambda: engine.stats().waiting)
            with pytest.raises(openai.RateLimitError):
                api.complete([1] * 300)
            assert api.http.get("/health").status_code == 200
        wait_until(api.is_idle)
        assert api.complete([1] * 300).usage.prompt_tokens == 300


def test_five_thousand_open_requests_are_all_answered(engine):
    count = 5000

    async def ask(port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            writer.write(raw_request(prompt=[1], max_tokens=1))
            return await reader.read()

    async def ask_all(port):
        async with asyncio.timeout(TIMEOUT_S):
            with paused(engine):
                replies = asyncio.gather(*(ask(port) for _ in range(count)))
                while engine.stats().waiting < count and not replies.done():
                    await asyncio.sleep(0.05)
            return await replies

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with serving(engine) as api:
        replies = uvloop.run(ask_all(api.server.port))
        assert (
            sum(reply.startswith(b"HTTP/1.1 200") and b'"completion_tokens":1,' in reply for reply in replies) == count
        )
        wait_until(api.is_idle)


def test_a_deadline_is_an_error_before_and_during_a_stream(engine):
    with serving(engine, request_timeout=1) as api:
        with paused(engine), pytest.raises(openai.InternalServerError) as caught:
            api.complete([1], stream=True)
        assert (caught.value.status_code, caught.value.code) == (504, "timeout")
        stream = endless_stream(api)
        next(stream)
        with paused(engine), pytest.raises(openai.APIError, match="did not finish within"):
            list(stream)
        wait_until(api.is_idle)


def test_stalled_clients_are_dropped_at_the_deadline(engine):
    name = "m" * 2**20  # each chunk repeats it, so a few fill every buffer on the way
    with serving(engine, model_names=[name], request_timeout=1) as api, socket.socket() as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        reader.connect(("127.0.0.1", api.server.port))
        reader.sendall(raw_request(**ENDLESS, stream=True, logprobs=0))
        with api.connect() as silent, api.connect() as slow_head, api.connect() as slow_body:
            slow_head.sendall(raw_request(prompt=[1])[:40])
            slow_body.sendall(raw_request(prompt=[1])[:-1])
            assert [read_to_the_end(connection) for connection in (silent, slow_head, slow_body)] == [b""] * 3
        wait_until(api.is_idle)
        assert not read_to_the_end(reader).endswith(b"0\r\n\r\n")


def test_an_idle_connection_is_closed(engine, monkeypatch):
    monkeypatch.setattr("deploy.http_server.KEEP_ALIVE_S", 1)
    with serving(engine) as api, api.connect() as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n")
        reply = read_to_the_end(connection)
    assert reply.startswith(b"HTTP/1.1 200") and b"connection: close" not in reply


def exchange(api, request):
    with api.connect() as connection:
        connection.sendall(request)
        head, _, body = read_to_the_end(connection).partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)


def test_a_head_that_is_too_large_or_no_http_is_refused(engine):
    def head(size):
        return b"GET /health HTTP/1.1\r\nConnection: close\r\nX: ".ljust(size - 4, b"a") + b"\r\n\r\n"

    with serving(engine) as api:
        assert exchange(api, head(65536)) == (200, {"status": "ok"})
        for request, problem in [(head(65537), "the limit is 65536 bytes"), (b"\x16\x03\x01", "Invalid HTTP")]:
            status, body = exchange(api, request)
            assert status == 400 and problem in body["error"]["message"]


def test_an_offer_of_http2_is_passed_over(engine):
    request = raw_request(prompt=[1], max_tokens=1).replace(b"close", b"close, Upgrade\r\nUpgrade: h2c")
    with serving(engine) as api:
        status, body = exchange(api, request)
    assert (status, body["usage"]["total_tokens"]) == (200, 2)


@pytest.mark.parametrize(
    "bad",
    [
        {"model_names": "llm"},
        {"api_key": " key"},
        {"request_timeout": float("inf")},
        {"cors_origins": "*"},
        {"cors_origins": ["localhost:3000"]},
        {"cors_origins": ["http://a.test/chat"]},
    ],
)
def test_a_bad_setting_is_named_at_once(engine, bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} must"):
        OpenAIServer(engine, **bad)


def test_the_key_guards_all_but_health_and_metrics(engine):
    with serving(engine, api_key="key") as api:
        assert api.complete([1], max_tokens=1).usage.total_tokens == 2
        with pytest.raises(openai.AuthenticationError) as caught:
            api.client.with_options(api_key="ke").models.list()
        assert caught.value.code == "invalid_api_key"
        for header in (b"", b"key", b"Basic key", b"Bearer \xff"):
            assert api.http.post("/tokenize", headers={"Authorization": header}).status_code == 401
        assert [api.http.get(path).status_code for path in ("/health", "/metrics", "/openapi.json")] == [200, 200, 401]


def test_browsers_are_let_in_only_from_the_listed_origins(engine):
    def preflight(api, origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        return api.http.options("/v1/responses", headers={"Origin": origin, **asked})

    with serving(engine) as api:
        assert "Access-Control-Allow-Origin" not in preflight(api, "https://app.test").headers
    with serving(engine, api_key="key", cors_origins=["https://App.test:443/"]) as api:
        allowed = preflight(api, "https://app.test")
        assert (allowed.status_code, allowed.headers["Access-Control-Allow-Headers"]) == (200, "authorization")
        assert "Access-Control-Allow-Origin" not in preflight(api, "https://other.test").headers
        refused = api.http.get("/v1/models", headers={"Origin": "https://app.test"})
        assert (refused.status_code, refused.headers["Access-Control-Allow-Origin"]) == (401, "https://app.test")


def test_a_server_that_is_not_ready_turns_work_away(engine):
    health, triton = Health(engine), [None]
    with serving(engine, health=health, triton_problem=lambda: triton[0]) as api:
        assert api.http.get("/v1/triton_health").json() == {"status": "Triton server is reachable and ready"}
        triton[0] = "Triton has ended"
        assert [api.http.get(path).status_code for path in ("/v1/triton_health", "/v1/health")] == [503, 200]
        health.draining = True
        with pytest.raises(openai.InternalServerError, match=r"503.*shutting down"):
            api.complete([1])
        assert api.http.get("/v1/health").status_code == 503


def test_stopping_tells_open_streams_and_frees_the_port(engine):
    with serving(engine) as api:
        with pytest.raises(ServerError, match=f"cannot listen for the OpenAI API on 127.0.0.1:{api.server.port}"):
            OpenAIServer(engine, port=api.server.port).start()
        stream = endless_stream(api)
        with paused(engine):
            api.server.stop()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
    with serving(engine, port=api.server.port) as again:
        wait_until(again.is_idle)
        assert again.complete([1], max_tokens=1).usage.total_tokens == 2


def test_closing_the_engine_is_an_error_in_mid_stream(tiny_ids_model):
    with load(tiny_ids_model) as engine, serving(engine) as api:
        stream = endless_stream(api)
        engine.close()
        with pytest.raises(openai.APIError, match="closed"):
            list(stream)
