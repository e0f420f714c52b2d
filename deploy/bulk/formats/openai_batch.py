"""OpenAI's batch files: a whole request on each line of the input, and its response on each line of the output."""

import re
import sqlite3
from typing import IO, Any

from deploy.bulk.errors import RowError
from deploy.bulk.formats.table import Results
from deploy.bulk.rows import DECODER, DIGEST_KEY, RESULT_KEYS, Row, encode, has_failed, structured, to_bytes

# Each route, and the field that it cannot do without.
ROUTES = {"chat/completions": "messages", "completions": "prompt", "responses": "input", "embeddings": "input"}
_ID = re.compile(r"batch_req_([0-9a-f]{32})_\d+")


def is_request(row: Row) -> bool:
    names = row.fields.keys()
    has_own_prompt = row.fields.get("messages") is not None or row.fields.get("prompt") is not None
    return not has_own_prompt and "body" in names and ("custom_id" in names or {"method", "url"} <= names)


def read_request(row: Row) -> tuple[str, dict[str, Any]]:
    """The route and the body."""
    custom_id, body = row.fields.get("custom_id"), structured(row.fields["body"])
    if type(custom_id) not in (str, int) or custom_id == "":
        raise RowError(f"custom_id must be text, got {custom_id!r:.40}")
    if str(method := row.fields.get("method", "POST")).strip().upper() != "POST":
        raise RowError(f"method must be POST, got {method!r:.40}")
    if not isinstance(body, dict):
        raise RowError("body must be an object")
    url = row.fields.get("url") or ("chat/completions" if "messages" in body else "completions")
    if (route := str(url).strip().lower().strip("/").removeprefix("v1/")) not in ROUTES:
        raise RowError(f"url must be one of {', '.join(f'/v1/{each}' for each in ROUTES)}, got {url!r:.60}")
    if body.get(ROUTES[route]) is None:
        raise RowError(f"the body for /v1/{route} has no {ROUTES[route]}")
    if body.get("stream"):
        raise RowError("a batch request cannot set stream")
    return route, body


class CustomIds:
    """Those seen so far. They are on disk, so that memory does not grow with the rows."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE seen (id BLOB PRIMARY KEY, place TEXT) WITHOUT ROWID")

    def add(self, row: Row) -> str | None:
        """Returns the place of an earlier row with the same id."""
        key = to_bytes(str(row.fields["custom_id"]))
        try:
            if self._database.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (key, row.place)).rowcount:
                return None
            return self._database.execute("SELECT place FROM seen WHERE id = ?", (key,)).fetchone()[0]
        except sqlite3.OperationalError as error:
            raise OSError(f"a temporary file failed: {error}") from None

    def close(self) -> None:
        self._database.close()


def write(file: IO[bytes], results: Results, generation_key: str) -> None:
    for position, (row, text) in enumerate(results()):
        result = DECODER.decode(text)
        line = {
            "id": f"batch_req_{row.digest()}_{position}",
            "custom_id": row.fields.get("custom_id"),
            "response": result.get("response"),
            "error": {"code": "request_failed", "message": result.get("error")} if has_failed(result) else None,
        }
        known = {*line, *row.fields, *RESULT_KEYS, generation_key}
        added = {name: value for name, value in result.items() if name not in known}  # by post-processing
        file.write(to_bytes(encode(line | added) + "\n"))


def stored_result(line: Row) -> str:
    """A line of a finished output as the side file would have it. Any other row is as it was."""
    fields = line.fields
    if "finish_reason" in fields or "custom_id" not in fields or not (known := _ID.fullmatch(str(fields.get("id")))):
        return line.text
    return encode({**fields, "finish_reason": "error" if fields.get("error") else "stop", DIGEST_KEY: known[1]})
