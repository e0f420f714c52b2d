import asyncio
import contextlib
import json
import socket
import time
from email.utils import formatdate
from typing import Annotated

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel

from deploy.bulk import BulkError, FailedRowsError
from deploy.bulk.errors import RowError
from deploy.bulk.generation import Generation
from deploy.bulk.targets import reply as reply_module
from deploy.bulk.targets.reply import Reply, failure
from tests.deploy.bulk.support import ScriptedServer, closed_port, events, numbered, refusal, reply

CHAT = [{"messages": [{"role": "user", "content": "hi"}]}]
USAGE = {"prompt_tokens": 3, "completion_tokens": 9, "completion_tokens_details": {"reasoning_tokens": 4}}
CALLS = [
    {"id": "a", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}},
    {"id": "b", "type": "function", "function": {"name": "now", "arguments": "{}"}},
]
transports = pytest.mark.parametrize("transport", ["aiohttp", "httpx"])


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


STREAM = events(
    delta(role="assistant", reasoning="hm"),
    delta(reasoning="m", reasoning_content="m"),
    delta(content="é"),
    delta(tool_calls=[{"index": 0, "id": "a", "function": {"name": "add", "arguments": '{"x"'}}]),
    delta(tool_calls=[{"index": 1, "id": "b", "function": {"name": "now", "arguments": "{}"}}]),
    delta("stop", tool_calls=[{"index": 0, "function": {"arguments": ": 1}"}}]),
    {"choices": [], "usage": USAGE},
    "[DONE]",
).body
WHOLE = {"generation": "é", "reasoning_content": "hmm", "tool_calls": CALLS, "finish_reason": "stop"}


def reset(seen):
    seen.request.transport.abort()


@transports
@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_tool_calls_and_usage(job, server, transport, stream):
    message = {"content": "é", "reasoning_content": "hmm", "tool_calls": CALLS}
    whole = web.json_response({"choices": [{"message": message, "finish_reason": "stop"}], "usage": USAGE})
    server.script = lambda seen: web.Response(body=STREAM, content_type="text/event-stream") if stream else whole
    (row,) = job.run(CHAT, transport=transport, stream=stream)
    assert row.pop("generation_time") == row.pop("generation_end_time") - row.pop("generation_start_time")
    assert row == {**CHAT[0], **WHOLE, "usage": USAGE, "num_generated_tokens": 9, "num_reasoning_tokens": 4}
    assert server.seen[0].request.path == "/v1/chat/completions"
    assert server.seen[0].body.get("stream_options") == ({"include_usage": True} if stream else None)


@given(st.lists(st.integers(0, len(STREAM))))
def test_a_stream_can_be_cut_anywhere(cuts):
    reader = Reply("url", 200, {"content-type": "text/event-stream"})
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
        reader.feed(STREAM[start:end])
    assert reader.finish().samples()[0] == WHOLE


PIECES = [b"data:", b"\n", b"\r\n", b"[DONE]", b": ", b"\xff", b"[", b"1", json.dumps(delta("stop")).encode()]


@given(st.lists(st.sampled_from(PIECES)), st.sampled_from([200, 400, 503]), st.sampled_from(["", "event-stream"]))
def test_any_bytes_are_an_answer_or_that_rows_error(pieces, status, content_type):
    reader = Reply("url", status, {"content-type": content_type})
    with contextlib.suppress(RowError):
        for piece in pieces:
            reader.feed(piece)
        assert (reader.finish().samples()[0]["finish_reason"], status) == ("stop", 200)


KEYS = st.sampled_from(["content", "text", "delta", "message", "tool_calls", "function", "index", "logprobs", "tokens"])
PARTS = st.recursive(
    st.none() | st.integers(0, 1) | st.just("a"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(PARTS, PARTS)
def test_any_reply_is_an_answer_or_that_rows_error(choice, usage):
    with contextlib.suppress(RowError):
        assert isinstance(Generation.of({"choices": [choice], "usage": usage}).samples()[0]["generation"], str)


@transports
def test_faults_are_retried_under_one_request_id(job, server, transport):
    faults = [reset, lambda seen: refusal(429), lambda seen: refusal(500), lambda seen: events(delta(content="half"))]
    server.script = lambda seen: faults.pop()(seen) if faults and seen.prompt == "p0" else None
    rows = job.run(numbered(2), transport=transport, max_retries=4)
    assert [row["generation"] for row in rows] == ["P0", "P1"]
    assert job.summary.retries == 4
    ids = {(seen.prompt, seen.request.headers["X-Request-Id"]) for seen in server.seen}
    assert len(ids) == len({request_id for _, request_id in ids}) == 2


@pytest.mark.parametrize(
    ("script", "attempts", "message"),
    [
        (lambda seen: refusal(400), 1, "HTTP 400 .* no: 400"),
        (lambda seen: refusal(503), 3, "HTTP 503"),
        (lambda seen: refusal(403), 1, "HTTP 403"),
        (lambda seen: refusal(429, **{"Retry-After": "601"}), 1, "HTTP 429"),
        (lambda seen: web.json_response({"choices": []}), 1, "no choices"),
        (lambda seen: web.Response(text="<html>"), 3, "not JSON"),
        (lambda seen: events(delta(content="a"), {"error": {"message": "lost"}}), 3, "lost"),
        (lambda seen: events(delta("abort"), "[DONE]"), 3, "gave up"),
        (lambda seen: web.Response(text=" " * 1001), 1, "longer than"),
    ],
)
def test_a_failed_row_stays_in_its_place(job, server, monkeypatch, script, attempts, message):
    monkeypatch.setattr(reply_module, "MAX_REPLY_BYTES", 1000)
    server.script = lambda seen: script(seen) if seen.prompt == "p1" else None
    with pytest.raises(FailedRowsError, match=f"1 of 3 rows failed.* line 2: .*{message}"):
        job.run(numbered(3), max_retries=2, max_concurrent_requests=1)
    assert [(row["id"], row["generation"], "error" in row) for row in job.rows] == [
        (0, "P0", False),
        (1, None, True),
        (2, "P2", False),
    ]
    assert server.prompts.count("p1") == attempts


def test_retry_after_is_honoured(job, server):
    server.script = lambda seen: refusal(429, **{"Retry-After": "0.3"}) if len(server.seen) == 1 else None
    job.run(CHAT)
    assert server.seen[1].time - server.seen[0].time >= 0.29
    assert 50 < failure("url", 503, {"retry-after": formatdate(time.time() + 60, usegmt=True)}, b"").retry_after <= 60
    assert failure("url", 429, {"retry-after": "nan"}, b"").retry_after == 0


def test_a_stall_times_out_but_waiting_for_a_slot_does_not(job, server):
    server.script = lambda seen: asyncio.sleep(3600) if seen.prompt == "p0" else None
    with pytest.raises(FailedRowsError, match=r"1 of 2 rows failed.*no answer within the timeout of 1 s"):
        job.run(numbered(2), timeout=1, max_retries=0, max_concurrent_requests=1)


@transports
def test_no_pool_caps_the_requests_in_flight(job, server, transport):
    count, all_here = 120, asyncio.Event()

    async def wait_for_all(seen):
        if len(server.seen) == count:
            all_here.set()
        await all_here.wait()

    server.script = wait_for_all
    assert len(job.run(numbered(count), transport=transport, timeout=100, max_retries=0)) == count


def test_servers_share_the_rows_and_a_dead_one_is_left_out(job, server):
    with ScriptedServer() as second, closed_port() as dead:
        urls = [f"127.0.0.1:{dead.getsockname()[1]}", server.url, second.url + "/chat/completions"]
        rows = job.run(numbered(40), base_url=urls, max_concurrent_requests=1)
    assert [row["generation"] for row in rows] == [f"P{index}" for index in range(40)]
    assert len(server.seen) == len(second.seen) == 20
    assert {seen.request.path for seen in second.seen} == {"/v1/completions"}


def test_a_row_that_times_out_is_retried_on_another_server(job, server):
    with ScriptedServer() as stalled:
        stalled.script = lambda seen: asyncio.sleep(3600)
        job.run(numbered(3), base_url=[server.url, stalled.url], timeout=1, max_concurrent_requests=1)
    assert stalled.prompts == ["p1"]


@transports
@pytest.mark.parametrize("model", ["m", None])
def test_a_server_that_is_down_stops_the_job(job, transport, model):
    with closed_port() as dead, pytest.raises(BulkError, match="the server is down"):
        url = f"127.0.0.1:{dead.getsockname()[1]}"
        job.run(numbered(5), base_url=url, transport=transport, model=model, max_retries=0)
    assert list(job.input.parent.iterdir()) == [job.input]


@transports
def test_a_connection_that_is_never_accepted_times_out(job, monkeypatch, transport):
    monkeypatch.setattr("deploy.bulk.targets.transports.CONNECT_SECONDS", 0.1)
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as deaf,
        socket.create_connection(deaf.getsockname()),  # fills its backlog
        pytest.raises(BulkError, match="the server is down"),
    ):
        job.run(CHAT, base_url=f"127.0.0.1:{deaf.getsockname()[1]}", transport=transport, max_retries=0, timeout=20)


@pytest.mark.parametrize(
    ("status", "sent", "message"), [(401, 1, "API key"), (404, 1, "the model"), (500, 5, "5 consecutive rows")]
)
def test_a_server_that_takes_nothing_stops_the_job_ready_to_resume(job, server, status, sent, message):
    server.script = lambda seen: refusal(status)
    with pytest.raises(BulkError, match=f"{message}.*--skip_filled"):
        job.run(numbered(20), max_concurrent_requests=1, max_retries=0, max_consecutive_errors=5)
    assert len(server.seen) == sent
    assert not job.output.exists()
    server.script = lambda seen: None
    assert len(job.run(skip_filled=True)) == 20


def test_rows_that_always_fail_cannot_stop_every_resume(job, server):
    server.script = lambda seen: refusal(500) if seen.prompt < "p4" else None
    options = {"max_concurrent_requests": 1, "max_retries": 0, "max_consecutive_errors": 3, "skip_filled": True}
    with pytest.raises(BulkError, match="3 consecutive rows"):
        job.run(numbered(6), **options)
    with pytest.raises(FailedRowsError, match="4 of 6"):
        job.run(**options)


@transports
def test_key_model_and_cache_key(job, server, monkeypatch, transport):
    job.run(numbered(1), transport=transport)
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    job.run(model=None, prompt_cache_key="doc-{id}", overwrite=True, transport=transport)
    assert [seen.request.headers.get("Authorization") for seen in server.seen] == [None, "Bearer secret"]
    assert [(seen.body["model"], seen.body.get("prompt_cache_key")) for seen in server.seen] == [
        ("m", None),
        ("m", "doc-0"),
    ]
    server.models = ["a", "b"]
    with pytest.raises(BulkError, match="the server has: a, b"):
        job.run(model=None, overwrite=True)
    assert len(job.rows) == 1


@pytest.mark.parametrize("key", ["two\nlines", "“quoted”"])
def test_a_key_that_no_header_can_hold(job, monkeypatch, key):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    with pytest.raises(BulkError, match="one line of ASCII"):
        job.run(CHAT)


def test_a_proxy_from_the_environment_is_used(job, server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    with closed_port() as dead:
        assert job.run(CHAT, base_url=f"127.0.0.1:{dead.getsockname()[1]}")[0]["generation"] == "HI"


def test_a_pydantic_model_is_sent_as_a_schema_and_checks_the_answer(job, server):
    class City(BaseModel):
        name: str

    server.script = lambda seen: reply(json.dumps({"name": "Oslo"} if seen.prompt == "p0" else {}))
    with pytest.raises(FailedRowsError, match=r"1 of 2 .* does not fit response_format"):
        job.run(numbered(2), response_format=City)
    assert [row["generation"] for row in job.rows] == ['{"name": "Oslo"}', "{}"]
    sent = server.seen[0].body["response_format"]["json_schema"]
    assert (sent["strict"], sent["schema"]["required"], sent["schema"]["additionalProperties"]) == (
        True,
        ["name"],
        False,
    )


def test_a_validator_that_crashes_fails_only_its_row(job, server):
    class Ratio(BaseModel):
        of: Annotated[int, AfterValidator(lambda value: 1 // value)]

    server.script = lambda seen: reply(f'{{"of": {seen.prompt[1:]}}}')
    with pytest.raises(FailedRowsError, match=r"1 of 2 .* line 1: .* by zero"):
        job.run(numbered(2), response_format=Ratio)


def test_stop_phrase_generation_key_and_no_stats(job, server):
    rows = job.run([{"prompt": "a.b"}], stop_phrase=".", generation_key="answer", add_generation_stats=False)
    assert rows == [{"prompt": "a.b", "finish_reason": "stop", "answer": "A"}]
    assert server.seen[0].body["stop"] == ["."]
