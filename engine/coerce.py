"""Checked conversion of Python, NumPy and torch scalars to plain values, and of a dataclass's fields."""

import math
import reprlib
from collections.abc import Callable
from dataclasses import MISSING, fields
from functools import cache, partial
from typing import Any

from engine.errors import InvalidRequestError

INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4028234e38

Check = Callable[[str, Any], Any]  # takes a name and a value, and returns the plain value or raises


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


def integer(low: int, high: int = INT32_MAX) -> Check:
    return partial(as_int, low=low, high=high)


def number(low: float, high: float) -> Check:
    return partial(as_float, low=low, high=high)


def one_of(*choices: Any) -> Check:
    def check(name: str, value: Any) -> Any:
        if value not in choices:
            raise InvalidRequestError(name, f"must be one of {', '.join(map(str, choices))}; got {_show(value)}")
        return value

    return check


@cache
def field_checks(kind: type) -> dict[str, Check]:
    """The check of each field that is declared `Annotated[type, check]` or `bool`."""
    checks = {
        each.name: getattr(each.type, "__metadata__", [each.type is bool and as_bool])[0] for each in fields(kind)
    }
    return {name: check for name, check in checks.items() if check}


def check_fields(instance: Any, kind: type) -> None:
    """For the `__post_init__` of the dataclass `kind`: replaces each value but a default by its checked form."""
    for name, check in field_checks(kind).items():
        if (value := getattr(instance, name)) is not getattr(kind, name, MISSING):
            object.__setattr__(instance, name, check(name, value))
