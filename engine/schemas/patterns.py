"""Regular expressions: a schema's are JavaScript's or Python's, and llguidance's are Rust's."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from engine.schemas.limits import check_time
from engine.schemas.subschemas import SchemaError

if TYPE_CHECKING:
    from pydantic_core import SchemaValidator

ANYTHING = "(?s:.*)"
# What is never closed runs to the end. Going back would take quadratic time, and Python's `re` holds the GIL.
_TOKEN = re.compile(
    r"\\[pPux]\{[^}]*+\}?|\\k<\w++>|\\.|\[\^\]|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|\{\d*+,?\d*+\}|.", re.DOTALL
)
_ASSERTION = re.compile(r"\\[bB]|\(\?<?[=!]")
_BACK_REFERENCE = re.compile(r"\\[1-9]|\\k<\w+>")
_CASELESS = re.compile(r"\(\?[a-hj-zA-Z]*+i")
# Pydantic holds the GIL while it compiles, and folding the case of one large class takes it milliseconds.
MAX_CLASSES = 1024
MAX_CASELESS_CLASSES = 32
_RESPELLED = {
    r"\A": "^",
    r"\Z": "$",
    r"\z": "$",
    "[^]": "(?s:.)",
    "{": r"\{",
    "}": r"\}",
    "{}": r"\{\}",
    r"\0": r"\x00",
}
_RESPELLED |= {r"\<": "<", r"\>": ">"}

_DAYS = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = r"[1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = rf"([1-9]\d{{3}}-({_DAYS})|({_LEAP_YEAR})-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = "[0-9a-fA-F]{1,4}"
_URI_PART = r"([\w.~:/?@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*"
# The formats that llguidance knows in JSON, for strings that are written in another way.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P(\d+W|\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D|(\d+D)?T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(//{_LABEL}(\.{_LABEL})*(:\d+)?([/?]{_URI_PART})?|\w{_URI_PART})(#{_URI_PART})?",
}


def of_format(name: str) -> str:
    return f"^(?:{FORMATS[name]})$"


def enforceable(pattern: str, *, exact: bool) -> str:
    """In Rust's syntax. Unless `exact`, what no automaton can check is left out, so more texts match."""
    kept: list[str] = []
    dropped = False
    tokens = iter(_TOKEN.findall(pattern))
    for token in tokens:
        is_assertion = _ASSERTION.fullmatch(token) is not None
        if exact and token == "\\":  # which llguidance would drop
            raise SchemaError(f"pattern {pattern!r:.100} ends in a backslash")
        if exact and (is_assertion or _BACK_REFERENCE.fullmatch(token)):
            raise SchemaError(f"pattern {pattern!r:.100} has {token}, which cannot be enforced")
        if is_assertion and token.startswith("("):
            _skip_group(tokens)
        elif not is_assertion and not (dropped and token in "?*+"):
            kept.append(f"(?:{ANYTHING})" if _BACK_REFERENCE.fullmatch(token) else _respelled(token))
        dropped = is_assertion
    result = "".join(kept)
    return result if exact or _validator(result) is not None else ""


def whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a text. A grammar's must match all of it."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(token)
    return "|".join(map(_whole_branch, branches))


def has_anchor_in_group(pattern: str) -> bool:
    """`whole_match` then matches fewer texts than the pattern does."""
    tokens = _TOKEN.findall(pattern)
    depths = itertools.accumulate((token == "(") - (token == ")") for token in tokens)
    return any(depth > 0 and token in ("^", "$") for depth, token in zip(depths, tokens, strict=True))


def matches(pattern: str, text: str) -> bool:
    check_time()
    if (validator := _validator(pattern)) is None:
        raise SchemaError(f"pattern {pattern!r:.100} is no regular expression, or has too many character classes")
    return validator.isinstance_python(text)


def are_disjoint(patterns: list[str]) -> bool:
    """True if the literal text that they start with shows it."""
    starts = sorted(map(_literal_start, patterns))
    return not any(later.startswith(earlier) for earlier, later in itertools.pairwise(starts))


def _literal_start(pattern: str) -> str:
    start = re.match(r"\^([\w-]*)(?![?*{])", pattern)
    return start[1] if start and "|" not in pattern else ""


def _whole_branch(tokens: list[str]) -> str:
    before = "" if "^" in tokens else ANYTHING
    after = "" if "$" in tokens else ANYTHING
    return before + "".join(token for token in tokens if token not in ("^", "$")) + after


def _respelled(token: str) -> str:
    if token.startswith("[") and token not in _RESPELLED:  # Rust nests classes, and has operators in them
        return "[" + re.sub(r"\\.|[\[&~]", lambda found: found[0].rjust(2, "\\"), token[1:])
    return _RESPELLED.get(token, token).replace("{,", "{0,")


def _skip_group(tokens: Iterator[str]) -> None:
    depth = 1
    for token in tokens:
        if (depth := depth + token.startswith("(") - (token == ")")) == 0:
            return


@functools.lru_cache(64)
def _validator(pattern: str) -> "SchemaValidator | None":
    """Pydantic has Rust's engine, which unlike Python's takes linear time on any pattern."""
    import pydantic_core
    from llguidance import regex_to_lark

    check_time()
    most_classes = MAX_CASELESS_CLASSES if _CASELESS.search(pattern) else MAX_CLASSES
    if sum(map(pattern.count, ("[", r"\p", r"\P"))) > most_classes:
        return None
    try:
        return pydantic_core.SchemaValidator(pydantic_core.core_schema.str_schema(pattern=regex_to_lark(pattern, "dw")))
    except pydantic_core.SchemaError:
        return None
