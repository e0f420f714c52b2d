"""A row, and how it is written back. Users keep these lines: `docs/bulk.md` has the stored format."""

import hashlib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

POSITION_KEY = "_async_position"
JOB_KEY = "_async_job"
DIGEST_KEY = "_input_digest"
RESERVED_KEYS = frozenset({POSITION_KEY, JOB_KEY, DIGEST_KEY})
# NeMo-Skills writes over these input fields, and leaves no digest.
_ANSWER_KEYS = frozenset(
    {"generation", "finish_reason", "num_generated_tokens"}
    | {"generation_start_time", "generation_end_time", "generation_time"}
)
_PUNCTUATION = re.compile(r"[\s:,]*")
_ABSENT = object()

# int() refuses more than 4,300 digits.
DECODER = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 4000 else Decimal(digits))
_encode = json.JSONEncoder(ensure_ascii=False).encode
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=str).encode


@dataclass(slots=True)
class Row:
    """`text` is the object as the input has it. A line that could not be read has a `problem` and no fields."""

    line: int
    fields: dict[str, Any]
    text: str
    problem: str | None = None

    def digest(self) -> str:
        """The same however the file is encoded, spaced or compressed."""
        return hashlib.sha256(_canonical(self.fields).encode()).hexdigest()[:32]

    def is_source_of(self, result: dict[str, Any]) -> bool:
        if DIGEST_KEY in result:
            return result[DIGEST_KEY] == self.digest()
        return self.problem is None and all(key in _ANSWER_KEYS or self._is_kept(key, result) for key in self.fields)

    def serialize(self, result: dict[str, Any]) -> str:
        """`result` as JSON. The fields that it shares with this row keep their text, so no number is rounded."""
        kept = {key for key in self.fields if key not in RESERVED_KEYS and self._is_kept(key, result)}
        added = {key: value for key, value in result.items() if key not in kept and key not in RESERVED_KEYS}
        is_whole = len(kept) == len(self.fields)
        text = self.text if is_whole else select_members(self.text, kept)
        if not is_whole or not _ANSWER_KEYS.isdisjoint(kept):  # `is_source_of` could not compare every field
            added[DIGEST_KEY] = self.digest()
        return f"{text[:-1]}{', ' if kept and added else ''}{_encode(added)[1:]}"

    def _is_kept(self, key: str, result: dict[str, Any]) -> bool:
        value, other = self.fields[key], result.get(key, _ABSENT)
        if value is other:  # the decoder has one NaN, which equals nothing
            return True
        return value == other and _canonical(value) == _canonical(other)  # to Python, 1, 1.0 and True are equal


def has_failed(result: dict[str, Any]) -> bool:
    # Not the `error` field: an input row may have one of its own.
    return result.get("finish_reason") == "error"


def select_members(text: str, keys: Collection[str]) -> str:
    """The JSON object `text`, with only these keys."""
    members = []
    start = _skip_punctuation(text, 1)
    while text[start] != "}":
        key, end = DECODER.raw_decode(text, start)
        _, end = DECODER.raw_decode(text, _skip_punctuation(text, end))
        if key in keys:
            members.append(text[start:end])
        start = _skip_punctuation(text, end)
    return "{" + ", ".join(members) + "}"


def to_bytes(text: str) -> bytes:
    """Half of a surrogate pair has no UTF-8, and becomes its JSON escape."""
    return text.encode(errors="backslashreplace")


def _skip_punctuation(text: str, start: int) -> int:
    match = _PUNCTUATION.match(text, start)
    return match.end() if match else start
