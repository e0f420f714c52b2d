"""What a row or the job asks for reaches the server, or the user is told."""

import asyncio
import threading

import pytest
from aiohttp import web

from deploy import bulk
from deploy.bulk import BulkError, FailedRowsError, postprocess
from deploy.bulk.errors import RowError
from tests.deploy.bulk.support import ScriptedServer, batch_row, numbered, refusal, reply
from tests.deploy.bulk.test_input import build

SCHEMA = {"type": "object"}
CELLS = {"Max Tokens": "50,0", "temperature": "0,5", "stop": "\n", "seed": "7.0", "schema": '{"type": "object"}'}


def test_a_rows_settings_are_sent_with_the_switch(job, server):
    job.name_files("in.csv")
    server.script = lambda seen: reply("{}\nmore")
    rows = [{"prompt": "a", **CELLS, "adapter": "sql"}, {"prompt": "b", **dict.fromkeys(CELLS, ""), "adapter": ""}]
    job.write(rows)
    bulk.main([*job.flags, "--row_settings", "--tokens_to_generate=9", "--max_concurrent_requests=1"])
    own = {"model": "sql", "max_tokens": 50, "temperature": 0.5, "stop": ["\n"], "seed": 7, "top_p": 0.95}
    schema = {"type": "json_schema", "json_schema": {"name": "response", "schema": SCHEMA}}
    assert [seen.body for seen in server.seen] == [
        {"prompt": "a", **own, "response_format": schema},
        {"prompt": "b", "model": "m", "max_tokens": 9, "temperature": 0, "seed": 0, "top_p": 0.95},
    ]
    assert [row["generation"] for row in job.rows] == ["{}", "{}\nmore"]


@pytest.mark.parametrize("switch", [None, False])
def test_without_the_switch_they_are_data_and_a_warning_says_so(job, server, caplog, switch):
    (row,) = job.run([{"prompt": "a", "temperature": 21.5, "seed": 3}], row_settings=switch)
    assert (row["temperature"], server.seen[0].body["temperature"]) == (21.5, 0)
    assert ("seed, temperature will be copied and not sent. Give --row_settings" in caplog.text) == (switch is None)


@pytest.mark.parametrize(
    ("row", "options", "warning"),
    [
        ({"prompt": "a", "System Prompt": "s"}, {}, "put {system_prompt} in --prompt_config"),
        ({"prompt": "a", "tools": '[{"name": "f"}]'}, {}, "tools will be copied and not sent: give --endpoint_type"),
        ({"q": "a", "tools": [{"name": "f"}]}, {"prompt_template": "{q}"}, "a template sends none"),
        (batch_row("a", "x") | {"max_tokens": 3}, {}, "max_tokens is sent only if it is in the body"),
        (batch_row("a", "x", tools=[{"function": {"parameters": {"properties": {"y": None}}}}]), {}, "a tool has null"),
        ({"prompt": "a", "system": "s"}, {"row_settings": False}, None),
        ({"N": 2, "system": "s"}, {"prompt_template": "{system}{n}"}, None),
        ({"conversations": [{"from": "human", "value": "a"}], "system": "s", "tools": [{"name": "f"}]}, {}, None),
    ],
)
def test_a_field_that_looks_like_part_of_the_request_is_sent_or_named(job, caplog, row, options, warning):
    job.run([row], **options)
    assert warning in caplog.text if warning else "warning" not in caplog.text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": "1,000"}, "max_tokens must be an integer"),
        ({"max_tokens": "1.000"}, "thousands point"),
        ({"Temperature": "hot"}, "Temperature must be a number"),
        ({"n": 129}, "n must be an integer from 1 to 128"),
        ({"stop": [1]}, "stop must be a text"),
        ({"schema": "{"}, "schema must be a JSON object"),
        ({"seed": 1, "random_seed": 2}, "both set seed"),
    ],
)
def test_a_bad_setting_is_named(fields, message):
    with pytest.raises(RowError, match=message):
        build({"prompt": "a", **fields}, row_settings=True)


def test_an_answer_is_checked_against_its_rows_schema(job):
    with pytest.raises(FailedRowsError, match=r"1 of 2 .* line 2: .* does not fit"):
        job.run([{"prompt": "a"}, {"prompt": "b", "json_schema": SCHEMA}], row_settings=True)


def test_a_batch_request_is_sent_as_it_is_and_answered_by_its_id(job, server):
    rows = [batch_row("b", "x", model="sql", max_tokens=3, stop=["X"], seed=4), batch_row("a", "bad")]
    server.models = ["m", "sql"]
    server.script = lambda seen: refusal(400) if seen.prompt == "bad" else None
    with pytest.raises(FailedRowsError, match="1 of 2"):
        job.run(rows, model=None, max_concurrent_requests=1)
    assert [seen.body for seen in server.seen] == [row["body"] for row in rows]
    good, bad = job.rows
    assert list(good) == list(bad) == ["id", "custom_id", "response", "error"]
    assert (good["custom_id"], good["error"], good["response"]["status_code"]) == ("b", None, 200)
    assert good["response"]["request_id"] == server.seen[0].request.headers["X-Request-Id"]
    assert good["response"]["body"]["choices"][0]["message"] == {"content": "X"}
    assert (bad["custom_id"], bad["response"]) == ("a", None)
    assert bad["error"]["message"].startswith("line 2: HTTP 400")


def test_options_fill_what_a_batch_request_leaves_out(job, server, caplog):
    row = batch_row("a", "x", model="gpt", max_completion_tokens=3, top_p=0.5)
    (line,) = job.run([row], tokens_to_generate=9, temperature=0, top_p=1, postprocess=lambda row: row.update(score=1))
    assert server.seen[0].body == row["body"] | {"model": "m", "temperature": 0}
    assert "--model m replaces" in caplog.text
    assert line["score"] == 1


def test_a_batch_of_embeddings(job, server):
    answer = {"object": "list", "data": [{"embedding": [0.5]}]}
    server.script = lambda seen: web.json_response(answer)
    (line,) = job.run([{"custom_id": "a", "url": "/v1/embeddings", "body": {"input": "x"}}])
    assert (server.seen[0].request.path, line["response"]["body"]) == ("/v1/embeddings", answer)


def test_a_server_that_gives_too_few_samples_fails_the_row(job, caplog):
    with pytest.raises(FailedRowsError, match="n asks for 3 samples, and the server gave 1"):
        job.run(numbered(1), extra_body={"n": 3})
    assert "all the same" in caplog.text


def test_an_off_value_is_sent_only_if_it_was_given(job, server):
    job.write(numbered(1))
    bulk.main([*job.flags, "--top_k=-1", "--repetition_penalty=1"])
    job.run(top_k=0, min_p=0.0, overwrite=True)
    sent = [[seen.body.get(name) for name in ("top_k", "min_p", "repetition_penalty")] for seen in server.seen]
    assert sent == [[-1, None, 1], [-1, 0, None]]


@pytest.mark.parametrize("message", ["Unrecognized request argument supplied: top_k", "bad request"])
def test_an_off_value_is_dropped_for_the_server_that_refuses_it(job, server, caplog, message):
    server.script = lambda seen: web.json_response({"error": message}, status=400) if "top_k" in seen.body else None
    with ScriptedServer() as other:
        job.run(numbered(6), base_url=[server.url, other.url], top_k=-1, min_p=0, max_concurrent_requests=1)
    assert ["top_k" in seen.body for seen in server.seen] == [True, False, False, False]
    assert ("min_p" in server.seen[-1].body) == ("top_k" in message)
    assert [seen.body["top_k"] for seen in other.seen] == [-1] * 3
    assert caplog.text.count("refuses top_k") == 1
    with pytest.raises(FailedRowsError, match="6 of 6"):
        job.run(top_k=5, overwrite=True)


def test_a_rows_own_fault_does_not_drop_an_off_value(job, server):
    server.script = lambda seen: refusal(400) if seen.prompt == "p0" else None
    with pytest.raises(FailedRowsError, match="1 of 2"):
        job.run(numbered(2), top_k=-1, max_concurrent_requests=1)
    assert server.seen[-1].body["top_k"] == -1


@pytest.mark.parametrize(("is_equal", "sent"), [(True, 10), (False, 15)])
def test_rejections_of_all_the_first_rows_stop_the_job(job, server, is_equal, sent):
    server.script = lambda seen: web.json_response({"error": "no" if is_equal else seen.prompt}, status=400)
    with pytest.raises(BulkError, match=f"the first {sent} requests were all rejected.*--skip_filled"):
        job.run(numbered(40), max_concurrent_requests=1, max_consecutive_errors=15)
    assert len(server.seen) == sent
    server.script = lambda seen: refusal(400) if int(seen.prompt[1:]) < sent else None
    with pytest.raises(FailedRowsError, match=f"{sent} of 40"):
        job.run(skip_filled=True, max_concurrent_requests=1, max_consecutive_errors=15)


def test_rejections_that_only_come_sooner_than_answers_do_not(job, server):
    all_here = asyncio.Event()

    async def answer_last(seen):
        if len(server.seen) == 30:
            all_here.set()
        if seen.prompt != "p3":
            return refusal(400)
        await all_here.wait()
        return None

    server.script = answer_last
    with pytest.raises(FailedRowsError, match="29 of 30"):
        job.run(numbered(30), max_concurrent_requests=2)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_timeout_covers_post_processing(job, server, monkeypatch, is_async):
    release = threading.Event()
    # Only post-processing gets the short limit, so that a slow request cannot meet it.
    monkeypatch.setattr(
        "deploy.bulk.pipeline.Postprocessor", lambda function, _: postprocess.Postprocessor(function, 0.05)
    )
    try:
        with pytest.raises(FailedRowsError, match=r"3 of 3 .* did not end within the timeout"):
            stall = (lambda row: asyncio.sleep(3600)) if is_async else (lambda row: release.wait())
            job.run(numbered(3), postprocess=stall, postprocess_workers=1)
        assert [row["generation"] for row in job.rows] == ["P0", "P1", "P2"]
        monkeypatch.setattr(postprocess, "MAX_STUCK_CALLS", 1)
        with pytest.raises(BulkError, match="calls of postprocess are still running"):
            job.run(numbered(20), postprocess=lambda row: release.wait(), postprocess_workers=1, overwrite=True)
    finally:
        release.set()
