"""Turns the field that constrains an answer into the engine's schema or grammar."""

import json
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from deploy.openai.bodies import GenerationBody
from deploy.openai.errors import invalid
from engine.coerce import as_text
from engine.params import MAX_GRAMMAR_LENGTH


def constraint_params(body: GenerationBody) -> dict[str, Any]:
    if not (constraints := body.constraints):
        return {}
    (field, kind, value), *others = constraints
    if others:
        raise invalid(others[0].field, f"cannot be set with {field}")
    if kind == "json":
        return {"json_schema": value}
    if kind == "choice":
        value = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
    text = as_text(field, value, MAX_GRAMMAR_LENGTH)
    if kind == "choice":
        return {"grammar": f"start: {text}"}
    if kind == "regex":  # where \d would otherwise match the digits of every script
        return {"grammar": f"start: /{regex_to_lark(text, use_ascii='d')}/"}
    try:
        return {"grammar": any_to_lark(text)}
    except Exception as error:  # the converter raises plain exceptions
        raise invalid(field, f"is neither GBNF nor Lark with a start rule: {error}") from None
