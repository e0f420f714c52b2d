"""Turns the field that constrains an answer into the engine's schema or grammar."""

import re
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from deploy.openai.bodies import GenerationBody
from deploy.openai.errors import invalid
from engine.coerce import as_text
from engine.params import MAX_GRAMMAR_LENGTH
from engine.schemas.lark import quoted

# The converter is written in Python, and takes time in proportion to these two multiplied.
MAX_GBNF_LENGTH = 2**15
MAX_GBNF_RULES = 512
_GBNF_RULE = re.compile(r"^[ \t]*+[\w-]++[ \t]*+::=", re.MULTILINE)


def constraint_params(body: GenerationBody) -> dict[str, Any]:
    if not (constraints := body.constraints):
        return {}
    (field, kind, value), *others = constraints
    if others:
        raise invalid(others[0].field, f"cannot be set with {field}")
    if kind == "json":
        return {"json_schema": value}
    if kind == "choice":
        value = " | ".join(map(quoted, value))
    text = as_text(field, value, MAX_GRAMMAR_LENGTH)
    if kind == "choice":
        return {"grammar": f"start: {text}"}
    if kind == "regex":
        if (len(text) - len(text.rstrip("\\"))) % 2:  # which llguidance would drop
            raise invalid(field, "ends in a backslash")
        # Otherwise \d would match the digits of every script.
        return {"grammar": f"start: /{regex_to_lark(text, use_ascii='d')}/"}
    return {"grammar": _from_gbnf(field, text) if _GBNF_RULE.search(text) else text}


def _from_gbnf(field: str, text: str) -> str:
    if len(text) > MAX_GBNF_LENGTH or text.count("::=") > MAX_GBNF_RULES:
        limit = f"{MAX_GBNF_RULES} rules and {MAX_GBNF_LENGTH} characters"
        raise invalid(field, f"is too large: the limit for GBNF is {limit}. Write it in Lark")
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # the converter raises plain exceptions
        raise invalid(field, f"cannot be read as GBNF: {error}") from None
