"""The fields of a row that may set its own request's sampling, with `--row_settings`."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from deploy.bulk.errors import RowError
from deploy.bulk.options import MAX_SAMPLES_PER_ROW
from deploy.bulk.rows import Row, structured
from engine.coerce import FLOAT32_MAX, Check, integer, number
from engine.errors import InvalidRequestError

_WHOLE = re.compile(r"[-+]?\d{1,20}")
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+|\d+,\d{1,2}|0,\d+)(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")  # or one, with three decimals


def _numeric(check: Check, name: str, value: Any) -> Any:
    if isinstance(value, str) and _DECIMAL.fullmatch(text := value.strip()):
        if _THOUSANDS.fullmatch(text) and isinstance(check(name, 1), int):
            raise RowError(f"{name} is {text}, which may have a thousands point: write it without one")
        value = int(text) if _WHOLE.fullmatch(text) else float(text.replace(",", "."))
    try:
        return check(name, value)
    except InvalidRequestError as error:
        raise RowError(str(error)) from None


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise RowError(f"{name} must be text, got {value!r:.40}")
    return value.strip()


def _object(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value := structured(value), dict):
        raise RowError(f"{name} must be a JSON object, got {value!r:.40}")
    return value


def _stops(name: str, value: Any) -> list[str]:
    phrases = parsed if isinstance(parsed := structured(value), list) else [value]
    if not all(isinstance(phrase, str) and phrase for phrase in phrases):
        raise RowError(f"{name} must be a text or a list of texts, got {value!r:.40}")
    return phrases


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "max_tokens": partial(_numeric, integer(1)),
    "max_completion_tokens": partial(_numeric, integer(1)),
    "n": partial(_numeric, integer(1, MAX_SAMPLES_PER_ROW)),
    "seed": partial(_numeric, integer(-(2**63), 2**63 - 1)),
    "temperature": partial(_numeric, number(0, FLOAT32_MAX)),
    "top_k": partial(_numeric, integer(-1)),
    "top_p": partial(_numeric, number(0, 1)),
    "min_p": partial(_numeric, number(0, 1)),
    "repetition_penalty": partial(_numeric, number(1e-6, FLOAT32_MAX)),
    "presence_penalty": partial(_numeric, number(-2, 2)),
    "frequency_penalty": partial(_numeric, number(-2, 2)),
    "stop": _stops,
    "response_format": _object,
    "logit_bias": _object,
    "tool_choice": lambda name, value: structured(value),
    "reasoning_effort": _text,
    "model": _text,
    "lora_name": _text,
}
# From a column's name to the request's field.
FIELDS = {
    **{name: name for name in _READERS},
    **dict.fromkeys(("max_new_tokens", "tokens_to_generate"), "max_tokens"),
    **dict.fromkeys(("schema", "json_schema", "guided_json"), "response_format"),
    "random_seed": "seed",
    "stop_phrase": "stop",
    "adapter": "lora_name",
}


def setting_columns(row: Row) -> list[tuple[str, str]]:
    """Each column that is named like a setting and is not empty, with the request's field."""
    named = ((column, FIELDS[name]) for name, columns in row.names.items() if name in FIELDS for column in columns)
    return [(column, field) for column, field in named if not _is_empty(row.fields[column], field)]


def read_settings(row: Row) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for column, field in setting_columns(row):
        value = _READERS[field](column, row.fields[column])
        if settings.setdefault(field, value) != value:
            raise RowError(f"{column} and another column both set {field}")
    return settings


def _is_empty(value: Any, field: str) -> bool:
    if isinstance(value, str):
        return not (value if field == "stop" else value.strip())  # a line break is a common stop
    return value is None or (isinstance(value, float) and math.isnan(value))
