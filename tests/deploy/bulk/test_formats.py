import contextlib
import csv
import datetime
import decimal
import gzip
import io
import json
import tracemalloc

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deploy import bulk
from deploy.bulk import BulkError, FailedRowsError, parsing
from deploy.bulk.formats import delimited, parquet
from deploy.bulk.formats.layout import Layout
from deploy.bulk.parsing import DocumentError
from deploy.bulk.rows import DIGEST_KEY, Origin, Row
from deploy.bulk.source import open_source
from tests.deploy.bulk.support import batch_row, numbered, refusal, reply
from tests.deploy.bulk.test_input import OBJECTS, USER, build

ROWS = [{"id": "007", "prompt": 'Café; "a", b\nc'}, {"id": "1e3", "prompt": "NA"}]
CSV = 'id,prompt\n007,"Café; ""a"", b\nc"\n1e3,NA\n'


def separated(separator):
    return CSV.replace("id,", f"id{separator}").replace("7,", f"7{separator}").replace("3,", f"3{separator}")


SAVED_AS = {
    "plain": CSV,
    "bom and crlf": "\ufeff" + CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    **{repr(separator): separated(separator) for separator in (";", "\t", "|", ", ")},
    "excel's hint": "sep=:\n" + separated(":"),
    "title": "Prompts of May,\n,\n" + CSV,
    "comments": "# From: a, b, c\n\n" + CSV,
    "a code fence": f"```csv\n{CSV}```\n",
    "empty rows": CSV.replace("1e3", "\n , \n1e3") + ",\n,\n",
    "spaces in the header": CSV.replace("id,prompt", "id ,prompt "),
    "an empty last column": CSV.replace("prompt\n", "prompt,\n").replace("NA", "NA,"),
    "an empty first column": ",,\n," + CSV.replace("007", ",007").replace("1e3", ",1e3"),
    "joined files": CSV.replace("1e3", "\ufeffid,prompt\n1e3"),
}


def read(tmp_path, name, data, **layout):
    (path := tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    with open_source(path, Layout(**{"format": "auto", **layout})) as source:
        return [row.problem or row.fields for row in source.rows()]


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_to_save_a_table_gives_the_same_rows(tmp_path, form):
    assert read(tmp_path, "rows.csv", SAVED_AS[form]) == ROWS


def test_a_table_in_other_encodings_and_under_other_names(tmp_path):
    assert read(tmp_path, "ROWS.TSV.GZ", gzip.compress(CSV.encode("utf-16"))) == ROWS
    assert read(tmp_path, "rows", CSV.encode("cp1252"), format="csv", encoding="cp1252") == ROWS


@pytest.mark.parametrize(
    ("text", "layout", "rows"),
    [
        (
            'prompt\nOne, two; three\n"a, ""b"""\n 4\n',
            {},
            [{"prompt": text} for text in ("One, two; three", 'a, "b"', " 4")],
        ),
        (",prompt\n0,a\n", {}, [{"column 1": "0", "prompt": "a"}]),
        ('id\tprompt\n1\t"Hi," I said\n', {"quoted_cells": False}, [{"id": "1", "prompt": '"Hi," I said'}]),
        ("Prompt\nid,prompt\n1,a\n", {"header_line": 2}, [{"id": "1", "prompt": "a"}]),
        ("Report\nQ Text;kind\na;prompt\n", {"columns": ("q_text",)}, [{"Q Text": "a", "kind": "prompt"}]),
        ("id,prompt\n", {}, []),
    ],
)
def test_tables_of_other_shapes(tmp_path, text, layout, rows):
    assert read(tmp_path, "rows.csv", text, **layout) == rows


def parquet_bytes(table):
    pq.write_table(table, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "Title\n\nid;question\n1;a, b\n", r"line 3: .* are: 'id', 'question'\. .*--prompt_column"),
        ("a.csv", "question,kind\na,prompt\nb,other\n", r"line 1: .* 'question', 'kind'.*--header_line 2"),
        ("a.csv", "What is a prompt?\nWhy?\n", "--prompt_column"),
        ("a.csv", "Prompt\nid,prompt\n1,a\n", "line 1: this or line 2 may be the header"),
        ("a.csv", "prompt,prompt\na,b\n", "line 1: two columns are named 'prompt'"),
        ("a.csv", "Prompt,PROMPT\na,b\n", "line 2: both 'Prompt' and 'PROMPT'"),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: a cell opens with a quote"),
        ("a.tsv", 'id\tprompt\n1\t"Hi," I said\n', "line 2: .*--no-quoted_cells"),
        ("a.csv", CSV.encode("cp1252"), "line 2: not UTF-8.*--input_encoding"),
        ("a.csv", "", "there is no header"),
        ("a.txt", separated("\t"), "line 1: this looks like a table"),
        ("a.txt", "prompt\na\n", "line 1: this looks like a table"),
        ("a.txt", "first\na\0b\n", "line 2: holds a NUL"),
        ("a.csv", b"PK\x03\x04", "save the sheet as CSV"),
        ("a.csv.bz2", b"BZh91AY&SY\xc4", r"unpack a \.bz2 file"),
        ("a.feather", b"ARROW1\0\0\xff", r"\.feather file as CSV"),
        ("a.parquet", CSV, "not valid Parquet"),
        ("a.parquet", parquet_bytes(pa.table({"prompt": ["a"]}))[:-9], "not valid Parquet"),
        ("a.parquet", parquet_bytes(pa.table({"question": ["a"]})), "are: 'question'.*--prompt_column"),
        ("a.parquet", parquet_bytes(pa.table({"prompt": [7]})), "row 1: prompt must be text"),
        ("a.json", '{"question": {"0": "a", "1": "b"}}', "row 1: .*are: 'question'.*--prompt_column"),
        ("a.jsonl", "\n".join(map(json.dumps, [batch_row("a", "x")] * 2)), "line 2: custom_id 'a' is on line 1 too"),
        ("a.jsonl", json.dumps(batch_row("a", "x")) + '\n{"prompt": "b"}', "line 2: batch requests and other rows"),
        ("a.jsonl", json.dumps(batch_row(None, "x")), "line 1: custom_id must be text"),
        ("a.jsonl", json.dumps(batch_row("a", "x") | {"url": "/v1/files"}), "line 1: url must be one of"),
        ("a.jsonl", '{"conversations": [{"from": "narrator", "value": "a"}]}', "line 1: turn 1 is from 'narrator'"),
        ("a.jsonl", '{"conversations": [{"from": "gpt", "value": "a"}]}', "line 1: .* no turn to answer"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_unclear_file_is_refused_before_any_request(job, server, name, data, message):
    job.name_files(name)
    job.input.write_bytes(data.encode() if isinstance(data, str) else data)
    with pytest.raises(BulkError, match=message):
        job.run()
    assert server.seen == []
    assert list(job.input.parent.iterdir()) == [job.input]


def test_rows_of_the_wrong_width_fail_alone(job):
    job.name_files("in.csv")
    job.input.write_text('ID,Prompt,kind\n1,"a\nb",x\n2,c, d,x\n3,e\nTotal,,3\n')
    with pytest.raises(FailedRowsError, match="3 of 4"):
        job.run()
    starts = [
        "A\nB",
        "line 4: the row has 4 cells",
        "line 5: the row has 2 of 3 cells",
        "line 6: the row's prompt is empty",
    ]
    for row, start in zip(job.rows, starts, strict=True):
        assert (row["generation"] or row["error"]).startswith(start)
    assert job.rows[0]["ID"] == "1"


def test_a_line_or_a_cell_past_the_limit(tmp_path, monkeypatch):
    assert read(tmp_path, "a.csv", f"prompt\n{'a' * 200_000}") == [{"prompt": "a" * 200_000}]
    monkeypatch.setattr(parsing, "MAX_ROW_CHARACTERS", 100)
    with pytest.raises(BulkError, match="line 2: longer than"):
        read(tmp_path, "a.txt", f"a\n{'b' * 101}\n")


def test_plain_text(tmp_path):
    prompts = ["007", "# One, two", "  [1, 2]", '"Hi"']
    text = "\ufeff" + " \r\n\r\n".join(prompts)
    assert read(tmp_path, "a.TXT", text) == [{"prompt": prompt} for prompt in prompts]
    assert read(tmp_path, "a.txt", '{"prompt": "a"}') == [{"prompt": "a"}]
    assert read(tmp_path, "a.txt", '{"prompt": "a"}', format="text") == [{"prompt": '{"prompt": "a"}'}]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize(("index", "columns"), [(None, None), (["x", "y"], ("prompt",))])
def test_pandas_json(tmp_path, orient, indent, index, columns):
    text = pd.DataFrame(ROWS, index).to_json(orient=orient, indent=indent)
    rows = read(tmp_path, "a.json", text, columns=columns)
    labels = [row.pop("index", None) for row in rows]
    assert rows == ROWS
    assert not index or orient == "records" or labels == index


def test_pandas_json_with_a_cell_missing_or_a_field_added(tmp_path):
    table, layout = {"id": {"1": 7}, "q": {"0": ["a"], "1": ["b"]}}, {"columns": ("q",), "reads_inside_columns": True}
    rows = read(tmp_path, "a.json", json.dumps(table), **layout)
    assert {row["q"][0]: row["id"] for row in rows} == {"a": None, "b": 7}
    with pytest.raises(BulkError, match="one row or the columns of many, as q has numbered values"):
        read(tmp_path, "a.json", json.dumps({"q": table["q"], "title": "May"}), **layout)


def test_an_object_of_lists_or_of_objects_may_be_one_row(tmp_path):
    lists = {"prompt": ["a", "b"]}
    assert read(tmp_path, "a.json", json.dumps(lists)) == [{"prompt": "a"}, {"prompt": "b"}]
    assert read(tmp_path, "a.json", json.dumps(lists), format="jsonl") == [lists]
    with pytest.raises(BulkError, match="one row or the columns of many"):
        read(tmp_path, "a.json", json.dumps(lists), columns=("prompt",))
    nested = {"q": {"en": "a", "de": "b"}}
    assert read(tmp_path, "a.json", json.dumps(nested), columns=("q",), reads_inside_columns=True) == [nested]


@pytest.mark.parametrize("name", ["in.csv", "in.parquet", "in.jsonl"])
def test_columns_are_found_in_any_letter_case(job, name):
    job.name_files(name)
    assert job.run([{"PROMPT": "a", "My Text": "b"}])[0]["generation"] == "A"
    assert job.run(prompt_column="my_text", overwrite=True)[0]["generation"] == "B"
    assert job.run(prompt_template="{prompt}{my_text}", overwrite=True)[0]["generation"] == "AB"


@pytest.mark.parametrize("spell", [json.dumps, repr])
@pytest.mark.parametrize("column", ["messages", "prompt"])
def test_a_cell_can_hold_messages(job, server, spell, column):
    job.name_files("in.csv")
    job.run([{column: spell([USER])}])
    assert server.seen[0].body["messages"] == [USER]


TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"required": ["a", "b"]}}} for name in "fg"]
CHAT = {"messages": [USER, {"role": "user", "content": 'it\'s "array(" } {\\'}], "tools": TOOLS, "stop": ["\n", "a b"]}


def test_lists_in_cells_as_numpy_prints_them(job, server):
    job.name_files("in.csv")
    pa.Table.from_pylist([CHAT]).to_pandas().to_csv(job.input)  # as `datasets` saves a CSV file
    job.run(row_settings=True)
    assert {name: server.seen[0].body[name] for name in CHAT} == CHAT


@pytest.mark.skipif(not hasattr(pa, "json_"), reason="pyarrow 18 cannot make the type")
def test_parquets_json_type_is_decoded_and_kept(job, server):
    job.name_files("in.parquet", "out.parquet")
    messages = pa.array(map(json.dumps, CHAT["messages"]), pa.json_())
    functions = pa.array([json.dumps(tool["function"]) for tool in TOOLS], pa.json_())
    tools = pa.StructArray.from_arrays([["function"] * 2, functions], ["type", "function"])
    table = pa.table([pa.ListArray.from_arrays([0, 2], each) for each in (messages, tools)], ["messages", "tools"])
    pq.write_table(table, job.input)
    job.run()
    assert (server.seen[0].body["messages"], server.seen[0].body["tools"]) == (CHAT["messages"], TOOLS)
    assert pq.read_table(job.output, columns=table.column_names).equals(pq.read_table(job.input))


@pytest.mark.parametrize("name", ["in.csv", "in.parquet", "in.json"])
def test_batch_requests_in_a_table(job, name):
    job.name_files(name)
    (line,) = job.run([batch_row("007", "a")])
    assert (line["custom_id"], line["response"]["body"]["choices"][0]["message"]["content"]) == ("007", "A")


def test_sharegpt():
    turns = [("Human", "a"), ("function_call", '{"name": "f", "arguments": {}}'), ("observation", "1"), ("gpt", "b")]
    conversation = [{"from": speaker, "value": text} for speaker, text in turns]
    body = build({"conversations": conversation, "system": "s", "tools": '[{"name": "f"}]'})
    call = {"id": "call00002", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    assert body["messages"] == [
        {"role": "system", "content": "s"},
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "1", "tool_call_id": "call00002"},
    ]
    assert body["tools"] == [{"type": "function", "function": {"name": "f"}}]


def test_parquet_columns_keep_their_types(job, server):
    job.name_files("in.parquet", "out.parquet")
    table = pa.table(
        {
            "messages": [[USER], [USER | {"name": "n"}]],
            "small": pa.array([1, None], pa.int8()),
            "when": pa.array([1, 2], pa.timestamp("ns", "UTC")),
            "day": [datetime.date(2024, 2, 1), None],
            "price": [decimal.Decimal("1.10"), None],
            "image": [b"\xff", b""],
            "kind": pa.array(["a", "b"]).dictionary_encode(),
            "tags": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int32())),
        }
    )
    pq.write_table(table, job.input)
    server.script = lambda seen: refusal(400) if len(server.seen) == 2 else None
    with pytest.raises(FailedRowsError, match="row 2: HTTP 400"):
        bulk.run(**job.options, max_concurrent_requests=1)
    bulk.run(**job.options, skip_filled=True)
    written = pq.read_table(job.output)
    assert written.select(table.column_names).equals(pq.read_table(job.input))
    assert (
        written.select(["generation", "usage"]).to_pylist()
        == [{"generation": "HI", "usage": {"completion_tokens": 2}}] * 2
    )
    assert server.seen[0].body["messages"] == [USER]
    job.name_files("in.parquet")
    first, _ = job.run()
    assert [first[name] for name in ("day", "price", "image")] == ["2024-02-01", "1.10", "/w=="]


def results_of(objects):
    rows = [Row.of(1, fields, Origin.JSON) for fields in objects]
    return lambda: ((row, row.text) for row in rows)


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


@settings(max_examples=50)
@given(st.lists(OBJECTS, max_size=4))
def test_any_rows_fit_in_parquet(objects):
    parquet.write(file := io.BytesIO(), results_of(objects))
    for fields, row in zip(objects, parquet.read(file, Layout(columns=(DIGEST_KEY,))), strict=True):
        for name, value in fields.items():
            assert row.fields[name] in (without_nulls(value), json.dumps(value, ensure_ascii=False))


@settings(max_examples=100)
@given(st.lists(st.text("=+-@' \t\r\n\",;1a\0", max_size=6), max_size=4), st.sampled_from(",\t"))
def test_any_text_comes_back_from_csv_and_none_is_a_formula(texts, separator):
    delimited.write(file := io.BytesIO(), results_of({"a": text} for text in texts), separator)
    text, layout = io.StringIO(file.getvalue().decode(), newline=""), Layout(columns=(DIGEST_KEY,))
    for cell, *_ in csv.reader(text, delimiter=separator):
        assert not cell.lstrip().startswith(tuple("=+-@")) or float(cell.replace(",", "."))
    text.seek(0)
    header = delimited.find_header(text, layout)
    text.seek(0)
    assert [row.fields["a"] for row in delimited.read(text, header, layout)] == texts


@settings(max_examples=200)
@given(st.lists(st.sampled_from(["prompt", "sep=", *',;"\n\r #a'])).map("".join))
def test_any_text_gives_a_table_or_names_a_line(content):
    text = io.StringIO(content, newline="")
    with contextlib.suppress(DocumentError):
        header = delimited.find_header(text, Layout())
        text.seek(0)
        numbers = [row.line for row in delimited.read(text, header, Layout())]
        assert numbers == sorted(set(numbers))
        assert all(header.line < number <= len(content.splitlines()) for number in numbers)


def test_a_generated_formula_is_text_in_csv(job, server):
    job.name_files("in.csv", "out.csv")
    server.script = lambda seen: reply("=1+1\ud800")
    (row,) = job.run([{"prompt": "a", "id": "007", "n": "-5"}], row_settings=False)
    assert (row["generation"], row["id"], row["n"]) == ("'=1+1?", "007", "-5")


def test_the_output_format_can_be_named(job):
    job.name_files(output_name="out.csv")
    job.write(numbered(2))
    for _ in range(2):
        bulk.run(**job.options, output_format="json", skip_filled=True)
    assert [row["generation"] for row in json.loads(job.output.read_text())] == ["P0", "P1"]
    with pytest.raises(ValueError, match=r"cannot be \.xlsx"):
        job.run(output_file="out.xlsx")


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_tables_are_read_and_written_in_flat_memory(job, monkeypatch, name):
    monkeypatch.setattr(parquet, "_GROUP_ROWS", 200)
    job.name_files(name, f"out_{name}")
    peaks = []
    for count in (400, 400, 1200):  # the first does the imports
        job.write(rows := [{"prompt": f"{index:0200}"} for index in range(count)])
        job.side.write_text("".join(json.dumps({**row, "_async_position": n}) + "\n" for n, row in enumerate(rows)))
        tracemalloc.start()
        try:
            bulk.run(**job.options, skip_filled=True)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
        assert len(job.rows) == count
        job.output.unlink()
    assert peaks[2] - peaks[1] < 100 * 800  # half of the added text
