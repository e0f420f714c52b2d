import asyncio
import json
import math
import re
import signal
import subprocess
import sys
import threading
import time
from dataclasses import fields

import pytest

from benchmarks.bulk.runs import check_rows, measure
from benchmarks.bulk.stub import FAULTS, REPOSITORY
from deploy import bulk
from deploy.bulk import FailedRowsError, Options
from tests.deploy.bulk.support import numbered, read_rows, refusal


def test_the_benchmark_in_small_with_every_fault():
    run = measure("bulk", rows=1000, in_flight=200, fault_rate=0.03, timeout=3)
    assert all(run.seen[fault] for fault in FAULTS)


@pytest.mark.parametrize("text", ["", '{"id": 0}\n'])
def test_the_benchmark_notices_wrong_rows(tmp_path, text):
    (output := tmp_path / "out").write_text(text)
    with pytest.raises(AssertionError):
        check_rows(output, 1)


@pytest.mark.parametrize("uvloop", [True, False])
def test_from_a_running_loop(job, uvloop):
    async def note_loop(row):
        row["loop"] = type(asyncio.get_running_loop()).__module__

    async def both_ways():
        job.run(numbered(3))
        return await bulk.run_async(**job.options, overwrite=True, uvloop=uvloop, postprocess=note_loop)

    assert asyncio.run(both_ways()).answered == 3
    assert job.rows[0]["loop"].startswith("uvloop" if uvloop else "asyncio")


def test_cancelling_leaves_the_job_ready_to_resume(job, server):
    server.script = lambda seen: asyncio.sleep(3600) if seen.prompt == "p2" else None
    job.write(numbered(4))

    async def cancel():
        task = asyncio.create_task(bulk.run_async(**job.options, max_concurrent_requests=1))
        while "p2" not in server.prompts and not task.done():
            await asyncio.sleep(0.01)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel())
    server.script = lambda seen: None
    job.run(skip_filled=True)
    assert (job.summary.kept, job.summary.answered) == (2, 2)


def test_a_low_ramp_rate_has_no_burst(job):
    job.run(numbered(1))  # does the imports, whose time would hide a burst
    began = time.time()
    for index, row in enumerate(job.run(numbered(3), ramp_rate_per_sec=4, overwrite=True)):
        assert row["generation_start_time"] - began >= index / 4 - 0.01


def test_slow_post_processing_frees_the_slot_and_then_holds_the_reader_back(job, server):
    sent_meanwhile = []

    def wait(row):
        if not sent_meanwhile:  # the first row to be answered, which need not be the first sent
            while len(server.seen) < 5:
                time.sleep(0.01)
            time.sleep(0.2)
            sent_meanwhile.append(len(server.seen))

    job.run(numbered(30), postprocess=wait, postprocess_workers=1, max_concurrent_requests=2)
    assert sent_meanwhile == [1 + 2 + 2]  # in the function, queued for it, and waiting to join that queue


def test_post_processing_runs_on_a_pool_and_may_reshape_a_row(job):
    together = threading.Barrier(3, timeout=100)

    def reshape(row):
        together.wait()
        return {"short": row["generation"].lower()}

    assert [row["short"] for row in job.run(numbered(3), postprocess=reshape)] == ["p0", "p1", "p2"]
    job.run(skip_filled=True)
    assert job.summary.kept == 3
    with pytest.raises(bulk.BulkError, match="the input has changed"):
        job.run(numbered(3)[::-1], skip_filled=True)


def test_post_processing_may_change_a_fields_type_or_fail_its_row(job):
    def grade(row):
        row.update({"correct": True} if row["correct"] else {"finish_reason": "error"})

    with pytest.raises(FailedRowsError, match=r"1 of 2 .* line 2: postprocess set"):
        job.run([{"prompt": "a", "correct": 1}, {"prompt": "b", "correct": 0}], postprocess=grade)
    assert job.rows[0]["correct"] is True


@pytest.mark.parametrize(
    "fault", [lambda: 1 / 0, lambda: next(iter(())), lambda: sys.exit(3), lambda: 5, lambda: {"a": object()}]
)
def test_a_post_processing_fault_fails_its_row_and_keeps_the_answer(job, fault):
    with pytest.raises(FailedRowsError, match=r"1 of 2 .* postprocess failed"):
        job.run(numbered(2), postprocess=lambda row: fault() if row["id"] else None)
    assert [row["generation"] for row in job.rows] == ["P0", "P1"]


def test_chunks_are_contiguous_and_cover_the_input(job):
    job.write(numbered(5))
    for count, expected in ((3, [[0, 1], [2, 3], [4]]), (6, [[0], [1], [2], [3], [4], []])):
        for chunk, ids in enumerate(expected):
            bulk.run(**job.options, num_chunks=count, chunk_id=chunk, overwrite=True)
            assert [row["id"] for row in read_rows(job.output.with_name(f"out_chunk_{chunk}.jsonl"))] == ids
    assert len(job.run(max_samples=2)) == 2


@pytest.mark.parametrize(
    "bad",
    [
        *({"max_concurrent_requests": value} for value in (0, 1.5, True, None)),
        *({"ramp_rate_per_sec": value} for value in (0, math.nan, math.inf)),
        {"max_concurrent_requests": 1_000_001},
        {"postprocess_workers": 4097},
        {"max_retries": 1001},
        {"timeout": 10_000_001},
        {"engine": "a model's name", "base_url": ()},
        {"top_p": 1.5},
        {"max_samples": 0},
        {"chunk_id": 2, "num_chunks": 2},
        {"chunk_id": 0},
        {"transport": "curl"},
        {"triton_url": "a second target"},
        {"skip_filled": True, "overwrite": True},
        {"generation_key": "error"},
        {"response_format": "text"},
        {"extra_body": {"a": {1}}},
    ],
)
def test_a_bad_option_is_refused_by_name(job, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        job.run(numbered(1), **bad)


@pytest.mark.parametrize(
    "url", ["base_url=grpc://127.0.0.1", "base_url=http://127.0.0.1:port", "triton_url=http://127.0.0.1"]
)
def test_a_malformed_url_is_a_bad_option(url, capsys):
    with pytest.raises(SystemExit, match="2"):
        bulk.main(["--input_file=absent", "--output_file=out", f"--{url}"])
    assert capsys.readouterr().err.startswith(f"error: {url.partition('=')[0]} ")


def test_dry_run_prints_the_first_request_and_nothing_else_happens(job, server, capsys):
    job.write(numbered(2))
    bulk.main([*job.flags, "--dry_run", "--inference.tokens_to_generate=7"])
    request = json.loads(capsys.readouterr().out)
    assert (request["prompt"], request["max_tokens"]) == ("p0", 7)
    assert server.seen == []
    assert list(job.input.parent.iterdir()) == [job.input]


def test_the_command_reports_failed_rows(job, server, tmp_path, capsys):
    server.script = lambda seen: refusal(400) if seen.prompt == "p1" else None
    job.write(numbered(2))
    (script := tmp_path / "grade.py").write_text("BONUS = 1\ndef grade(row):\n    row['score'] = row['id'] + BONUS\n")
    with pytest.raises(SystemExit, match="1"):
        bulk.main([*job.flags, f"--postprocess={script}:grade"])
    said = capsys.readouterr().err
    for words in ("left, ", "rows/s", "tokens/s, 1 errors", "1 answered, 1 failed", "error: 1 of 2 rows failed"):
        assert words in said
    assert said.count("warning: a row failed: line 2: HTTP 400") == 1
    assert job.rows[0]["score"] == 1


@pytest.mark.parametrize("flag", ["--data_parallel_size=2", "--extra_body=[", "--postprocess=no.such:thing"])
def test_a_bad_flag_is_one_line(job, capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        bulk.main([*job.flags, flag])
    (line,) = capsys.readouterr().err.splitlines()
    assert flag.partition("=")[0] in line


# A script's background job starts with SIGINT ignored.
@pytest.mark.parametrize("on_sigint", ["default_int_handler", "SIG_IGN"])
def test_standard_input_sigterm_and_what_is_imported(job, server, on_sigint):
    server.script = lambda seen: asyncio.sleep(3600) if seen.prompt == "p2" else None
    program = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.{on_sigint})
sys.modules.update(dict.fromkeys(["torch", "pytriton", "tritonclient", "transformers", "engine.api"]))  # unimportable
from deploy.bulk import main
assert sys.modules.keys().isdisjoint(["openai", "aiohttp", "numpy"]), "--help would wait for these"
main()
"""
    command = [sys.executable, "-c", program, *job.flags, "--input_file=-", "--max_concurrent_requests=1"]
    with subprocess.Popen(command, cwd=REPOSITORY, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(json.dumps(numbered(3)).encode())
        process.stdin.close()
        while "p2" not in server.prompts and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        said = process.stderr.read().decode()
    assert said.splitlines()[-1].startswith("error: interrupted")
    assert "Traceback" not in said
    assert process.returncode == 130
    server.script = lambda seen: None
    job.run(numbered(3), skip_filled=True)
    assert job.summary.kept == 2


def test_the_manual_names_every_option():
    page = (REPOSITORY / "docs/bulk.md").read_text()
    assert [option.name for option in fields(Options) if not re.search(f"`[-a-z]*{option.name}[` ]", page)] == []
