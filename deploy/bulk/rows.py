"""A row, and how it is written back. Users keep these lines: `docs/bulk.md` has the stored format."""

import ast
import hashlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from deploy.bulk.errors import RowError

POSITION_KEY = "_async_position"
JOB_KEY = "_async_job"
DIGEST_KEY = "_input_digest"
RESERVED_KEYS = frozenset({POSITION_KEY, JOB_KEY, DIGEST_KEY})
# NeMo-Skills writes over these input fields, and leaves no digest.
_ANSWER_KEYS = frozenset(
    {"generation", "finish_reason", "num_generated_tokens"}
    | {"generation_start_time", "generation_end_time", "generation_time"}
)
RESULT_KEYS = frozenset(
    {*_ANSWER_KEYS, *RESERVED_KEYS, "error", "reasoning_content", "tool_calls", "refusal", "samples", "response"}
    | {"tokens", "logprobs", "top_logprobs", "num_reasoning_tokens", "usage"}
)
_MAX_LITERAL_CHARACTERS = 2**20  # Python's parser takes far more memory than JSON's
# NumPy prints `array(['a' 'b'], dtype=object)`. Python would read its two items as one text.
_NUMPY_PRINT = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[])}])(\s+(?=['"[{a]))?|array(?=\()|,\s+dtype=\w+"""
)
_PUNCTUATION = re.compile(r"[\s:,]*")
_ABSENT = object()

# int() refuses more than 4,300 digits.
DECODER = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 4000 else Decimal(digits))
_encode = json.JSONEncoder(ensure_ascii=False).encode
encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=str).encode


class Origin(Enum):
    JSON = auto()
    TEXT = auto()  # a line or cells, in which every value is text
    RECORD = auto()  # of a file whose rows have no lines, and are counted


@dataclass(slots=True)
class Row:
    """`text` is the object as the input has it. A line that could not be read has a `problem` and no fields."""

    line: int
    fields: dict[str, Any]
    text: str
    problem: str | None = None
    origin: Origin = Origin.JSON
    arrow: Any = None  # of a Parquet file, the row in its own types

    @classmethod
    def of(cls, line: int, fields: dict[str, Any], origin: Origin) -> "Row":
        return cls(line, fields, encode(fields), origin=origin)

    @property
    def place(self) -> str:
        return f"{'row' if self.origin is Origin.RECORD else 'line'} {self.line}"

    @property
    def names(self) -> Mapping[str, list[str]]:
        return _by_folded_name(tuple(self.fields))

    def get(self, name: str) -> Any:
        return self.fields.get(find_field(self.fields, name))

    def digest(self) -> str:
        """The same however the file is encoded, spaced or compressed."""
        return hashlib.sha256(_canonical(self.fields).encode()).hexdigest()[:32]

    def is_source_of(self, result: dict[str, Any]) -> bool:
        if DIGEST_KEY in result:
            return result[DIGEST_KEY] == self.digest()
        return self.problem is None and all(key in _ANSWER_KEYS or self.keeps(key, result) for key in self.fields)

    def serialize(self, result: dict[str, Any]) -> str:
        """`result` as JSON. The fields that it shares with this row keep their text, so no number is rounded."""
        kept = {key for key in self.fields if key not in RESERVED_KEYS and self.keeps(key, result)}
        added = {key: value for key, value in result.items() if key not in kept and key not in RESERVED_KEYS}
        is_whole = len(kept) == len(self.fields)
        text = self.text if is_whole else select_members(self.text, kept)
        if not is_whole or not _ANSWER_KEYS.isdisjoint(kept):  # `is_source_of` could not compare every field
            added[DIGEST_KEY] = self.digest()
        return f"{text[:-1]}{', ' if kept and added else ''}{_encode(added)[1:]}"

    def keeps(self, key: str, result: dict[str, Any]) -> bool:
        value, other = self.fields[key], result.get(key, _ABSENT)
        if value is other:  # the decoder has one NaN, which equals nothing
            return True
        return value == other and _canonical(value) == _canonical(other)  # to Python, 1, 1.0 and True are equal


def folded(name: str) -> str:
    """The same for `max_tokens` and `Max Tokens`."""
    return "_".join(name.casefold().replace("-", " ").split())


def find_field(fields: dict[str, Any], name: str) -> str:
    """`name` as the row spells it, or as it is if the row has no such field."""
    if name in fields:
        return name
    first, *others = _by_folded_name(tuple(fields)).get(folded(name), [name])
    if others:
        raise RowError(f"both {first!r} and {others[0]!r} may be the field {name}")
    return first


def structured(value: Any) -> Any:
    """The list or object that a text spells in JSON or, as pandas writes cells, in Python. Else `value` itself."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{")):
        return value
    try:
        try:
            return json.loads(text)
        except ValueError:
            return _read_python(text) if len(text) <= _MAX_LITERAL_CHARACTERS else value
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value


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


def _read_python(text: str) -> Any:
    literal = _NUMPY_PRINT.sub(lambda match: (match[1] or "") + ("," if match[2] else ""), text)
    return json.loads(json.dumps(ast.literal_eval(literal)))


@lru_cache(64)
def _by_folded_name(names: tuple[str, ...]) -> dict[str, list[str]]:
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(folded(name), []).append(name)
    return spellings


def _skip_punctuation(text: str, start: int) -> int:
    match = _PUNCTUATION.match(text, start)
    return match.end() if match else start
