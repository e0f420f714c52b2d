import json
import multiprocessing
import random
import re
import resource
import shutil
import signal
import time
import tracemalloc
from pathlib import Path

import pytest

from deploy import bulk
from deploy.bulk import BulkError, FailedRowsError
from deploy.bulk.journal import Journal
from tests.deploy.bulk.support import Job, batch_row, numbered, read_rows, refusal
from tests.deploy.bulk.support_process import run_with_limit

VERSION_1 = Path(__file__).with_name("version_1")
OUTPUTS_1 = Path(__file__).with_name("outputs_1")


@pytest.fixture(scope="module")
def processes():
    """Each job is forked with its imports done, so that a kill lands in the job."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["deploy.bulk.targets.openai", "httpcore2", "deploy.bulk.formats.parquet"])
    return context


def stop_at(job, server, prompt, rows):
    server.script = lambda seen: refusal(401) if seen.prompt == prompt else None
    with pytest.raises(BulkError, match="API key"):
        job.run(rows, max_concurrent_requests=1)
    server.script = lambda seen: None
    server.seen.clear()


def without_timings(rows):
    return [{key: value for key, value in row.items() if not key.endswith("_time")} for row in rows]


def answers(rows):
    if "custom_id" in rows[0]:
        return [(row["custom_id"], row["response"]["body"]["choices"][0]["message"]["content"]) for row in rows]
    return [(row.get("prompt") or row["conversations"][0]["value"], row["generation"]) for row in rows]


ROW_OF = {
    "batch.jsonl": lambda row: batch_row(row["prompt"], row["prompt"]),
    "sharegpt.jsonl": lambda row: {"conversations": [{"from": "human", "value": row["prompt"]}]},
}


@pytest.mark.parametrize(
    ("input_name", "output_name"),
    [
        ("in.jsonl", "out.jsonl"),
        ("in.csv", "out.csv"),
        ("in.tsv", "out.parquet"),
        ("in.parquet", "out.parquet"),
        ("in.txt", "out.tsv"),
        ("pandas.json", "out.jsonl"),
        ("batch.jsonl", "out.jsonl"),
        ("sharegpt.jsonl", "out.parquet"),
    ],
)
def test_killed_at_random_moments_until_it_completes(job, server, processes, input_name, output_name):
    job.name_files(input_name, output_name)
    job.write(list(map(ROW_OF.get(input_name, dict), numbered(300))))
    expected = [(f"p{index}", f"P{index}") for index in range(300)]
    options = {**job.options, "skip_filled": True, "max_concurrent_requests": 16}
    chance, kills = random.Random(input_name), 0
    while True:
        # Some die as they start, most among the requests, and the last ones while they put the rows in order.
        requests = len(server.seen) + chance.choice([0, *chance.sample(range(120), 3)])
        process = processes.Process(target=bulk.run, kwargs=options)
        process.start()
        draft = job.side.with_name(job.side.name + ".tmp")
        draft_is_old = draft.exists()
        while process.is_alive() and len(server.seen) < requests and (draft_is_old or not draft.exists()):
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.01))
        process.kill()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        assert not job.output.exists() or answers(job.rows) == expected
        kills += 1
    assert kills >= 1
    assert answers(job.rows) == expected
    assert set(job.input.parent.iterdir()) == {job.input, job.output}


def test_a_full_disk_stops_the_job_and_loses_nothing(job, server, processes):
    job.write(numbered(200))
    options = {**job.options, "max_concurrent_requests": 2, "ramp_rate_per_sec": 20}
    with processes.Pool(1) as pool, pytest.raises(BulkError, match=r"cannot write .* File too large.*--skip_filled"):
        pool.apply(run_with_limit, (resource.RLIMIT_FSIZE, 20_000, 20_000, options))
    kept = len(read_rows(job.side))
    assert [row["id"] for row in job.run(skip_filled=True)] == list(range(200))
    assert job.summary.kept == kept > 0


def test_a_full_disk_while_replacing_an_output_keeps_both_files(job, server, processes):
    server.script = lambda seen: refusal(400) if seen.prompt == "p7" else None
    with pytest.raises(FailedRowsError):
        job.run(numbered(50))
    before = job.output.read_bytes()
    server.script = lambda seen: None
    with processes.Pool(1) as pool, pytest.raises(BulkError, match="cannot write"):
        pool.apply(run_with_limit, (resource.RLIMIT_FSIZE, 2000, 2000, {**job.options, "skip_filled": True}))
    assert job.output.read_bytes() == before
    server.seen.clear()
    assert job.run(skip_filled=True)[7]["generation"] == "P7"
    assert server.seen == []


def test_the_open_file_limit_is_raised_or_named(job, processes):
    job.write(numbered(100))
    with processes.Pool(1) as pool:
        assert pool.apply(run_with_limit, (resource.RLIMIT_NOFILE, 50, 1000, job.options)) > 100
        with pytest.raises(BulkError, match=r"need an open-file limit of \d+, and the hard limit is 80"):
            pool.apply(run_with_limit, (resource.RLIMIT_NOFILE, 50, 80, {**job.options, "overwrite": True}))


def test_checking_and_ordering_a_complete_side_file_takes_no_memory_per_row(job, server):
    peaks = []
    for count in (3000, 9000):
        job.write(rows := numbered(count))
        job.side.write_text("".join(json.dumps({**row, "_async_position": row["id"]}) + "\n" for row in rows[::-1]))
        tracemalloc.start()
        try:
            bulk.run(**job.options, skip_filled=True)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
        assert job.rows == rows
        job.output.unlink()
    assert peaks[1] - peaks[0] < 8 * 6000  # less than a pointer for each added row
    assert server.seen == []


def test_torn_and_damaged_lines_are_run_again(job, server):
    stop_at(job, server, "p4", numbered(6))
    lines = job.side.read_bytes().splitlines(keepends=True)
    assert [json.loads(line)["_async_position"] for line in lines] == [0, 1, 2, 3]
    job.side.write_bytes(lines[0] + b"\0" * 9 + lines[1][9:] + lines[2] + lines[3][:-1])
    assert [row["generation"] for row in job.run(skip_filled=True)] == [f"P{index}" for index in range(6)]
    assert sorted(server.prompts) == ["p1", "p3", "p4", "p5"]


@pytest.mark.parametrize("output_name", ["out.csv", "out.tsv", "out.parquet", "out.jsonl"])
@pytest.mark.parametrize("input_name", ["in.parquet", "batch.jsonl"])
def test_a_finished_output_of_any_format_resumes(job, server, input_name, output_name):
    job.name_files(input_name, output_name)
    rows = [{"prompt": text} for text in ("=1+1", "bad", '\'-a\r\n"b",\t')]
    rows = list(map(ROW_OF.get(input_name, dict), rows))
    server.script = lambda seen: refusal(400) if seen.prompt == "bad" else None
    with pytest.raises(FailedRowsError):
        job.run(rows)
    before = job.rows
    server.script = lambda seen: None
    after = job.run(skip_filled=True)
    job.run(skip_filled=True)
    assert server.prompts[3:] == ["bad"]
    assert "BAD" in str(after[1])
    assert not after[1].get("error")
    for old, new in zip(before[::2], after[::2], strict=True):
        assert {"error": old.get("error"), **new} == {"error": None, **old}
    with pytest.raises(BulkError, match="the input has changed"):
        job.run(rows[::-1], skip_filled=True)


def test_only_the_failed_rows_of_a_finished_output_are_run_again(job, server):
    server.script = lambda seen: refusal(400) if seen.prompt == "p1" else None
    with pytest.raises(FailedRowsError):
        job.run(numbered(3))
    before = job.output.read_text().splitlines()
    job.output.chmod(0o600)
    server.script = lambda seen: None
    assert "error" not in job.run(skip_filled=True)[1]
    assert job.output.read_text().splitlines()[::2] == before[::2]
    assert job.output.stat().st_mode & 0o777 == 0o600
    job.run(skip_filled=True)
    assert server.prompts[3:] == ["p1"]


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize(
    "changed",
    [numbered(4)[::-1], numbered(5), numbered(3), [*numbered(3), {"id": 3, "prompt": "other"}]],
    ids=["reordered", "longer", "shorter", "edited"],
)
def test_a_changed_input_is_refused(job, server, is_finished, changed):
    job.run(numbered(4)) if is_finished else stop_at(job, server, "p2", numbered(4))
    stored = job.output if is_finished else job.side
    before = stored.read_bytes()
    with pytest.raises(BulkError, match="the input has changed"):
        job.run(changed, skip_filled=True)
    assert stored.read_bytes() == before


def test_an_input_saved_in_another_way_has_not_changed(job, server, caplog):
    stop_at(job, server, "p2", numbered(4))
    job.input.write_text(json.dumps(numbered(4), indent=2), "utf-16")
    job.run(skip_filled=True, temperature=0.5)
    assert job.summary.kept == 2
    assert "made with another temperature" in caplog.text


@pytest.mark.parametrize("edit", [{"generation": "new"}, {"weight": True}])
def test_a_finished_job_that_judged_other_answers_is_refused(job, edit):
    row = {"generation": "old", "weight": 1} if "generation" in edit else {"weight": 1}
    options = {"prompt_template": "Judge {weight}", "generation_key": "verdict", "skip_filled": True}
    assert job.run([row], **options) == job.run(**options)
    with pytest.raises(BulkError, match="the input has changed"):
        job.run([row | edit], **options)


def test_an_input_that_is_written_to_during_the_job_can_be_put_back(job, server):
    def edit_in_place(seen):
        if len(server.seen) == 1:
            with job.input.open("r+b") as file:
                file.write(job.input.read_bytes().replace(b'"prompt": "p', b'"prompt": "q'))

    rows = [{**row, "padding": "a" * 100_000} for row in numbered(6)]  # more than the reader holds
    server.script = edit_in_place
    with pytest.raises(BulkError, match="was written to while the job ran"):
        job.run(rows, max_concurrent_requests=1)
    assert not job.output.exists()
    job.run(rows, skip_filled=True)
    assert sorted(server.prompts) == [row["prompt"] for row in rows]


def test_results_are_deleted_only_with_overwrite(job, server):
    stop_at(job, server, "p1", numbered(2))
    with pytest.raises(BulkError, match=r"out\.jsonl-async exists"):
        job.run()
    assert len(job.run(numbered(3), overwrite=True)) == 3
    with pytest.raises(BulkError, match=r"out\.jsonl exists"):
        job.run()
    with pytest.raises(BulkError, match="would replace the input"):
        job.run(output_file=job.input, overwrite=True)
    assert len(job.run(numbered(1), overwrite=True)) == 1


def test_two_jobs_cannot_write_one_output(job, tmp_path):
    (link := tmp_path / "link.jsonl").symlink_to(job.output)

    def start_another(row):
        with pytest.raises(BulkError, match="another job is writing"):
            job.run(output_file=link, overwrite=True)
        row["refused"] = True

    assert job.run(numbered(1), postprocess=start_another)[0]["refused"]


def test_a_missing_position_is_an_error_that_keeps_the_side_file(job, monkeypatch):
    append = Journal.append
    monkeypatch.setattr(Journal, "append", lambda self, rows: append(self, [(0, text) for _, text in rows]))
    with pytest.raises(BulkError, match="no row at position 1"):
        job.run(numbered(2))
    assert job.side.exists()
    assert not job.output.exists()


@pytest.mark.parametrize(
    ("stored", "sent"),
    [("stopped", ["four", "two"]), ("finished", ["two"]), ("nemo_skills", ["four", "three", "two"])],
)
def test_stored_files_of_version_1_resume(tmp_path, server, stored, sent):
    """Users have files like these. Never regenerate them: a new format gets a new folder."""
    shutil.copy(VERSION_1 / "in.jsonl", tmp_path)
    shutil.copytree(VERSION_1 / stored, tmp_path, dirs_exist_ok=True)
    rows = Job(tmp_path, base_url=server.url, model="m").run(skip_filled=True)
    assert [row["generation"] for row in rows] == ["ZÉRO", "ONE", "TWO", "THREE", "FOUR"]
    assert sorted(server.prompts) == sent
    assert not any(key.startswith("_async") for row in rows for key in row)


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
@pytest.mark.parametrize("stored", ["stopped/out.jsonl-async", "finished/out.jsonl"])
def test_json_lines_that_version_1_stored_under_a_tables_name_become_that_table(job, server, stored, name):
    job.name_files("in.txt", name)
    shutil.copy(VERSION_1 / "in.jsonl", job.input)
    shutil.copy(VERSION_1 / stored, job.side if stored.endswith("async") else job.output)
    rows = job.run(skip_filled=True)
    assert [row["generation"] for row in rows] == ["ZÉRO", "ONE", "TWO", "THREE", "FOUR"]
    assert (rows[0]["id"], rows[1]["error"]) == ("12345678901234567890123", "a field of the input")
    assert set(server.prompts) <= {"two", "four"}


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.parquet", "batch_out.jsonl"])
def test_stored_tables_and_batch_outputs_resume(job, server, name):
    """As for version 1, never regenerate these."""
    job.name_files({"batch_out.jsonl": "batch_in.jsonl", "out.parquet": "in.parquet"}.get(name, "in.csv"), name)
    for path in (job.input, job.output):
        shutil.copy(OUTPUTS_1 / path.name, path)
    assert [text for _, text in answers(job.run(skip_filled=True))] == [
        "ZÉRO",
        "'=ONE" if name.endswith("sv") else "=ONE",
        "TWO",
    ]
    assert server.prompts == ["two"]


def test_what_is_written_today_is_version_1(job, server):
    shutil.copy(VERSION_1 / "in.jsonl", job.input)
    server.script = lambda seen: {"two": refusal(400), "four": refusal(401)}.get(seen.prompt)
    with pytest.raises(BulkError, match="API key"):
        job.run(max_concurrent_requests=1)
    *whole_lines, _ = (VERSION_1 / "stopped/out.jsonl-async").read_bytes().splitlines()
    written, stored = read_rows(job.side), [json.loads(line) for line in whole_lines]
    assert written[0].pop("_async_job") == stored[0].pop("_async_job")
    stored.sort(key=lambda row: row["_async_position"])
    stored[2]["error"] = re.sub(r"http://.*/v1", server.url, stored[2]["error"])
    assert without_timings(written) == without_timings(stored)


def test_a_later_format_is_refused_and_left_alone(job):
    job.side.write_text(text := '{"_async_position": 0, "_async_job": {"version": 2}}\ntorn')
    with pytest.raises(BulkError, match="format version 2"):
        job.run(numbered(1), skip_filled=True)
    assert job.side.read_text() == text
