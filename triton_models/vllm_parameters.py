"""vLLM's sampling parameters, in the engine's terms."""

import contextlib
import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from engine import InvalidRequestError
from engine.coerce import as_bool, as_int, as_text
from engine.params import MAX_GRAMMAR_LENGTH, MAX_TOP_N
from triton_models.errors import TritonError

MAX_SEQUENCES = 128

_SAME_NAME = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "priority", "prompt_cache_key", "lora_name"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "bad_words", "stop_token_ids"),
)
_FIELDS = {
    **{name: name for name in _SAME_NAME},
    "max_tokens": "num_tokens_to_generate",
    "stop": "stop_words",
    "include_stop_str_in_output": "detokenize_stop_sequence",
}
_TEXTS = ("stop", "bad_words", "prompt_cache_key", "lora_name")
_CONSTRAINTS = ("structured_outputs", "guided_decoding", "guided_json", "response_format")
# What the engine cannot do is accepted only with a value that asks for nothing.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "detokenize": (True,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True, False),
    "use_beam_search": (False,),
    "early_stopping": (False,),
    "length_penalty": (1,),
}


@dataclass(frozen=True)
class Parameters:
    fields: dict[str, Any]
    names: dict[str, str]
    n: int
    logprobs: int | None


def read_parameters(sent: Mapping[str, Any]) -> Parameters:
    """Raises `TritonError` for a parameter that cannot be honoured. The engine checks the ranges of `fields`."""
    values = {name: value if name in _TEXTS else _from_text(value) for name, value in sent.items()}
    try:
        return _read(values)
    except InvalidRequestError as error:
        raise TritonError(str(error)) from None


def _read(values: dict[str, Any]) -> Parameters:
    # Null is every parameter's default, but for max_tokens, where it means the rest of the context.
    fields = {"num_tokens_to_generate": values.pop("max_tokens", 16)}
    values = {name: value for name, value in values.items() if value is not None}
    fields |= {field: values.pop(name) for name, field in _FIELDS.items() if name in values}
    names = {field: name for name, field in _FIELDS.items()}
    for name in ("top_k", "seed"):
        if fields.get(name) == -1:  # vLLM's way to turn them off
            del fields[name]
    if isinstance(bias := fields.get("logit_bias"), dict):
        fields["logit_bias"] = {_token_id(token): _from_text(value) for token, value in bias.items()}
    if as_bool("ignore_eos", values.pop("ignore_eos", False)):
        fields["termination_id"] = -1

    if len(constraints := [name for name in _CONSTRAINTS if name in values]) > 1:
        raise TritonError(f"{' and '.join(constraints)} cannot be used together")
    for name in constraints:
        fields |= _constraint(name, values.pop(name))
        names["json_schema"] = names["grammar"] = name

    n = as_int("n", values.pop("n", 1), 1, MAX_SEQUENCES)
    logprobs = as_int("logprobs", values.pop("logprobs"), 0, MAX_TOP_N) if "logprobs" in values else None
    neutral_values = {**_NEUTRAL_VALUES, "best_of": (n,)}
    for name, value in values.items():
        if name not in neutral_values:
            raise TritonError(f"the sampling parameter {reprlib.repr(name)} is not supported")
        if value not in neutral_values[name]:
            raise TritonError(f"{name} is supported only as {json.dumps(neutral_values[name][0])}")
    return Parameters(fields, names, n, logprobs)


def _from_text(value: Any) -> Any:
    """Clients send numbers as text, and Triton's request parameters can hold a list or an object only as text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value.lower() if value in ("True", "False") else value)
        with contextlib.suppress(ValueError):
            return float(value)
    return value


def _token_id(key: str) -> int:
    if not key.isdecimal() or len(key) > 10:
        raise TritonError(f"logit_bias must have token ids as its keys, got {reprlib.repr(key)}")
    return int(key)


def _constraint(name: str, value: Any) -> dict[str, Any]:
    if name == "guided_json":
        return {"json_schema": value}
    if name == "response_format":
        match value:
            case {"type": "text"}:
                return {}
            case {"type": "json_object"}:
                return {"json_schema": {"type": "object"}}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return {"json_schema": schema}
        raise TritonError("response_format must be of type text, json_object, or json_schema with a schema")
    chosen = [item for item in value.items() if item[1] not in (None, False)] if isinstance(value, dict) else []
    match chosen:
        case [("json", schema)]:
            return {"json_schema": schema}
        case [("json_object", True)]:
            return {"json_schema": {"type": "object"}}
        case [("grammar", str(grammar))]:
            return {"grammar": grammar}
        case [("regex", str(pattern))]:
            return {"grammar": f"start: /{regex_to_lark(as_text(name, pattern, MAX_GRAMMAR_LENGTH), '')}/"}
        case [("choice", [_, *_] as choices)] if all(isinstance(choice, str) for choice in choices):
            return {"grammar": "start: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)}
    raise TritonError(f"{name} must be an object with exactly one of json, json_object, regex, choice and grammar")
