"""What the outputs with columns share."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from deploy.bulk.rows import DECODER, DIGEST_KEY, Row, encode

# Each call starts again, and gives every input row with the JSON of its result.
Results = Callable[[], Iterator[tuple[Row, str]]]
_SURROGATE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)


def table_rows(results: Results) -> Iterator[tuple[Row, dict[str, Any]]]:
    """A table cannot hold every value exactly, so a resume knows each row by its digest."""
    for row, text in results():
        result = DECODER.decode(text)
        if _SURROGATE.search(text):  # half of a pair has no UTF-8
            result = json.loads(encode(result).encode(errors="replace"))
        if not result.get("error") and "error" not in row.fields:  # an earlier output had the column for other rows
            result.pop("error", None)
        yield row, {**result, DIGEST_KEY: row.digest()}


def as_text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else encode(value).strip('"')
