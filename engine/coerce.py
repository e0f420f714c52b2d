"""Checked conversion of Python, NumPy and torch scalars to plain values."""

import math
import reprlib
from typing import Any

from engine.errors import InvalidRequestError

INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4028234e38


def _plain(name: str, value: Any) -> Any:
    if not hasattr(value, "item") or not isinstance(getattr(value, "shape", None), tuple):
        return value
    if math.prod(value.shape) != 1:
        raise InvalidRequestError(name, f"must be one value, got shape {tuple(value.shape)}")
    return value.item()


def _show(value: Any) -> str:
    return "a huge number" if isinstance(value, int) and value.bit_length() > 128 else reprlib.repr(value)


def as_int(name: str, value: Any, low: int, high: int) -> int:
    value = _plain(name, value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise InvalidRequestError(name, f"must be an integer from {low} to {high}, got {_show(value)}")
    return value


def as_float(name: str, value: Any, low: float, high: float) -> float:
    value = _plain(name, value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise InvalidRequestError(name, f"must be a number from {low:g} to {high:g}, got {_show(value)}")
    return float(value) if value >= -FLOAT32_MAX else -math.inf  # an int can be too large for `float`


def as_bool(name: str, value: Any) -> bool:
    value = _plain(name, value)
    if not isinstance(value, int | float) or value not in (0, 1):
        raise InvalidRequestError(name, f"must be true or false, got {_show(value)}")
    return bool(value)


def as_text(name: str, value: Any, max_length: int) -> str:
    if not isinstance(value, str):
        raise InvalidRequestError(name, f"must be text, got {type(value).__name__}")
    if not value:
        raise InvalidRequestError(name, "must not be empty")
    if len(value) > max_length:
        raise InvalidRequestError(name, f"has {len(value)} characters; the limit is {max_length}")
    try:
        return value.encode().decode()  # a plain copy: `str` would give an enum member's name
    except UnicodeEncodeError as error:
        raise InvalidRequestError(name, f"is not valid Unicode at character {error.start}") from None
