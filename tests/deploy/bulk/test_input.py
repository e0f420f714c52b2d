import contextlib
import gzip
import io
import json
import re
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.bulk.stub import REPOSITORY
from deploy.bulk import BulkError, FailedRowsError, Options, main, parsing, run
from deploy.bulk.errors import RowError
from deploy.bulk.requests import RequestBuilder
from deploy.bulk.rows import DIGEST_KEY, Row, to_bytes
from deploy.bulk.source import open_source
from deploy.bulk.templates import Template

ROWS = [{"id": 2**70, "prompt": "Café\u2028\x85 ]"}, {"messages": [{"role": "user", "content": "你好 🙂"}]}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED_AS = {
    "plain": LINES.encode(),
    "bom": LINES.encode("utf-8-sig"),
    "crlf and blank lines": ("\n" + LINES).replace("\n", "\r\n \r\n").encode(),
    "cr": LINES.replace("\n", "\r").encode(),
    "no last line end": LINES.strip().encode(),
    "joined files": LINES.replace("\n", "\ufeff").encode(),
    "commas, a comment and a fence": ("```json\n// rows\n" + LINES.replace("\n", ",\n") + "```").encode(),
    **{encoding: LINES.encode(encoding) for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "gzip": gzip.compress(LINES.encode()),
    "array": json.dumps(ROWS).encode(),
    "indented array in gzip and utf-16": gzip.compress(json.dumps(ROWS, indent=2).encode("utf-16")),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
OBJECTS = st.dictionaries(st.text(max_size=3), VALUES, max_size=3)
USER = {"role": "user", "content": "hi"}


def read(tmp_path, data):
    (path := tmp_path / "rows").write_bytes(data)
    with open_source(path) as source:
        return list(source.rows())


def build(fields, **options):
    builder = RequestBuilder(Options(input_file="in", output_file="out", dry_run=True, **options))
    return builder.build(Row(1, fields, json.dumps(fields))).body


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_to_save_rows_gives_the_same_rows(tmp_path, form):
    rows = read(tmp_path, SAVED_AS[form])
    assert [row.fields for row in rows] == [json.loads(row.text) for row in rows] == ROWS


@pytest.mark.parametrize(
    ("text", "conversations"),
    [
        (f"{json.dumps([USER, USER])}\n{json.dumps([USER])}", [[USER, USER], [USER]]),
        (json.dumps([[USER, USER], [USER]]), [[USER, USER], [USER]]),
        (json.dumps([USER, USER], indent=1), [[USER, USER]]),
        (f"[]\n{json.dumps([USER])}", [[], [USER]]),
        ("[]\n", []),
    ],
)
def test_a_list_of_messages_is_one_row(tmp_path, text, conversations):
    assert [row.fields["messages"] for row in read(tmp_path, text.encode())] == conversations


def test_an_array_of_rows_with_a_role_field_is_not_a_conversation(tmp_path):
    rows = [{"role": "baker", "question": "a"}, {"role": "judge", "question": "b"}]
    assert [row.fields for row in read(tmp_path, json.dumps(rows).encode())] == rows


@settings(max_examples=60)
@given(st.lists(OBJECTS, max_size=4), st.sampled_from([None, 1]), st.booleans(), st.integers(1, 40))
def test_rows_are_found_wherever_a_block_ends(rows, indent, as_array, block):
    dumps = json.JSONEncoder(indent=indent, ensure_ascii=False).encode
    rows = [{"prompt": "", **row} for row in rows]
    text = dumps(rows) if as_array else "\n".join(map(dumps, rows))
    with mock.patch.object(parsing, "_BLOCK", block):
        found = list(parsing.parse_rows(io.StringIO(text)))
    assert [row.fields for row in found] == [json.loads(row.text) for row in found] == rows


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*'{}[],:"\\\n 1#', '"a"', '{"a":1}', '{"role":1}', "NaN", "\udc80"])).map("".join))
def test_any_text_gives_rows_or_names_a_line(text):
    try:
        for row in parsing.parse_rows(io.StringIO(text)):
            assert 1 <= row.line <= text.count("\n") + 1
            assert json.loads(row.serialize({**row.fields, "z": 1}))["z"] == 1
    except parsing.DocumentError as error:
        assert str(error).startswith("line ")


@settings(max_examples=60)
@given(OBJECTS, OBJECTS)
def test_a_written_row_reads_back_and_is_known_by_its_source(fields, added):
    row, result = Row(1, fields, json.dumps(fields)), {**fields, **added}
    written = json.loads(to_bytes(row.serialize(result)))
    assert row.is_source_of(written)
    assert not Row(1, {**fields, "another": 1}, "").is_source_of(written)
    written.pop(DIGEST_KEY, None)
    assert written == result


@given(st.text("{}[].!:0ar ", max_size=8), VALUES)
def test_any_template_fills_or_says_why_not(text, value):
    try:
        template = Template("t", text)
    except ValueError as error:
        assert "brace" in str(error)
        return
    with contextlib.suppress(RowError):
        assert template.fill({"a": value}) == text.format(a=value)


@pytest.mark.parametrize("overwritten", ["", '"generation": "old", '])
def test_other_fields_keep_their_text(job, overwritten):
    members = f'"n": {"9" * 5000}, "x": 0.12345678901234567890, "big": 1e999, "s": "é\\ud800", "error": "mine"'
    job.input.write_text(f'{{{members}, {overwritten}"prompt": "a"}}\n', "utf-8")
    run(**job.options)
    assert job.output.read_text("utf-8").startswith(f'{{{members}, "prompt": "a", ')
    assert run(**job.options, skip_filled=True).kept == 1


def test_bad_lines_fail_alone_and_can_be_repaired(job, server, caplog):
    job.input.write_bytes(b'{"prompt": "a",\n\n{"prompt": "b"}\n42\n{"prompt": "\xe9"}\n{"text": "c"}\n' + b"[" * 9999)
    with pytest.raises(FailedRowsError, match="5 of 6 rows failed"):
        job.run()
    starts = ["line 1: not valid JSON", "B", "line 4: a row must", "line 5: not UTF-8", "line 6: the row's"]
    for row, start in zip(job.rows, [*starts, "line 7: nested more than"], strict=True):
        assert (row["generation"] or row["error"]).startswith(start)
    assert "in.jsonl, line 4" in caplog.text
    rows = job.run([{"prompt": letter} for letter in "abcdef"], skip_filled=True)
    assert [row["generation"] for row in rows] == list("ABCDEF")
    assert sorted(server.prompts) == list("abcdef")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "line 3: not valid JSON"),
        (b'{"prompt": "a", }', "line 1: not valid JSON: a comma after the last item"),
        (b'[{"prompt": "a"},\n', "line 2: the file ends too early"),
        (gzip.compress(LINES.encode())[:-9], "cannot read"),
        (b"id,prompt\n1,a\n", "no row can be used: .* line 1.*--input_format"),
    ],
)
def test_an_unreadable_file_is_refused_before_any_request(job, server, data, message):
    job.input.write_bytes(data)
    with pytest.raises(BulkError, match=message):
        job.run()
    assert server.seen == []
    assert list(job.input.parent.iterdir()) == [job.input]


def test_the_first_bad_lines_are_named_and_all_are_counted(job, caplog):
    with pytest.raises(FailedRowsError):
        job.run([{"prompt": "a"}, *[{}] * 7])
    assert (len(caplog.messages), caplog.messages[-1]) == (6, "warning: 7 of 8 rows will fail in all")


def test_a_row_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_ROW_CHARACTERS", 100_000)
    fits, just_past, far_past = (f'{{"a": "{"a" * (size - 9)}"}}' for size in (100_000, 100_001, 300_000))
    rows = read(tmp_path, f"{far_past}\n{just_past}\n{fits}\n".encode())
    assert [(row.line, "longer than" in (row.problem or "")) for row in rows] == [(1, True), (2, True), (3, False)]
    with pytest.raises(BulkError, match="line 1: the next row is longer than"):
        read(tmp_path, f"[\n{far_past}]".encode())


@pytest.mark.parametrize("depth", [199, 200, 960])
def test_deep_nesting(tmp_path, depth):
    (row,) = read(tmp_path, f'{{"b": [], "a": {"[" * depth}{"]" * depth}}}'.encode())
    assert (row.problem is None) == (depth < 200)


def test_default_request_has_only_what_every_server_takes():
    assert build({"prompt": "a"}) == {"prompt": "a", "temperature": 0, "top_p": 0.95, "seed": 0}
    assert build({"prompt": "a"}, top_k=5, extra_body={"seed": None, "top_p": 1}) == {
        "prompt": "a",
        "temperature": 0,
        "top_p": 1,
        "top_k": 5,
    }


@pytest.mark.parametrize(
    ("fields", "options", "system"),
    [
        ({"prompt": [USER]}, {}, None),
        ({"prompt": "hi"}, {"endpoint_type": "chat"}, None),
        ({"prompt": "hi"}, {"system_message": "new"}, "new"),
        ({"messages": [{"role": "system", "content": "old"}, USER]}, {"system_message": "new"}, "new"),
        ({"a": "h", "b": ["i"]}, {"prompt_template": "{a}{b[0]}"}, None),
    ],
)
def test_rows_that_become_chats(fields, options, system):
    assert build(fields, **options)["messages"] == [*([{"role": "system", "content": system}] if system else []), USER]


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"messages": [{"role": "User", "content": "a"}]}, {}, "lower-case"),
        ({"messages": "a"}, {}, "messages must be a list"),
        ({"prompt": 5}, {}, "prompt must be text"),
        ({"a": None}, {"prompt_template": "{a}"}, "'a', which is null"),
        ({"a": 10**400}, {"prompt_template": "{a:.2f}"}, "cannot fill"),
        ({}, {"prompt_template": "{a}"}, "'a', which is missing"),
    ],
)
def test_rows_that_cannot_be_sent(fields, options, message):
    with pytest.raises(RowError, match=message):
        build(fields, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompt_config(tmp_path, encoding):
    text = "few_shot_examples:\n  prefix: x\nsystem: Sé {tone}\nuser: |-\n  {examples}\\boxed{{}}\n  {q}\n"
    (path := tmp_path / "prompt.yaml").write_text(text, encoding, newline="\r\n")
    messages = build({"q": "{1}", "tone": "breve"}, prompt_config=path)["messages"]
    assert [message["content"] for message in messages] == ["Sé breve", "\\boxed{}\n{1}"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must have a line 'user"),
        ("user: {q}", "put it in quotes"),
        ("user: a\nsytem: b", "the key 'sytem'"),
        ("user: a\n  b: [", "not valid YAML"),
        ("system:\xa0a\nuser: b", "no-break space"),
        ("user: \\boxed{}", "literal brace"),
    ],
)
def test_a_bad_prompt_config_is_refused(tmp_path, text, message):
    (path := tmp_path / "prompt.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        build({}, prompt_config=path)


def test_the_manuals_prompt_config(tmp_path):
    (example,) = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/bulk.md").read_text(), re.DOTALL)
    (path := tmp_path / "prompt.yaml").write_text(example)
    system, user = build({"subject": "maths", "question": "2 + 2?"}, prompt_config=path)["messages"]
    assert "maths" in system["content"]
    assert user["content"] == "2 + 2?\nPut the answer in \\boxed{}."


SCHEMA = {"enum": ["Zürich"]}


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(SCHEMA, indent=2, ensure_ascii=False).encode("utf-16"),
        f"```json\n// cities\n{json.dumps(SCHEMA, indent=2)}\n```".encode(),
        json.dumps({"name": "city", "strict": True, "schema": SCHEMA}).encode(),
        json.dumps({"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}).encode(),
    ],
)
def test_every_way_to_save_a_schema_sends_that_schema(job, server, tmp_path, data):
    job.write([{"prompt": "1"}])
    (path := tmp_path / "schema.json").write_bytes(data)
    main([*job.flags, f"--response_format={path}"])
    assert server.seen[0].body["response_format"]["json_schema"]["schema"] == SCHEMA


@pytest.mark.parametrize(
    ("text", "message"), [("", "exactly one"), ("{} {}", "exactly one"), ('{\n"a": 1,\n}', "line 3: not valid JSON")]
)
def test_a_bad_schema_file_is_refused(job, tmp_path, capsys, text, message):
    (path := tmp_path / "schema.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        main([*job.flags, f"--response_format={path}"])
    assert message in capsys.readouterr().err
