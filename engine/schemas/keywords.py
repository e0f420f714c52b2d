"""Rewrites one schema's keywords into those of draft 2020-12 that a grammar can enforce."""

import math
from typing import Any

from engine.schemas import patterns
from engine.schemas.subschemas import Schema, SchemaError, identity

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
MAX_COUNT = 2**31 - 1  # no answer is this long, so a limit from here on says nothing

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_KINDS: dict[str, Any] = {
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems", "enum", "required", "type"), list),
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("items", "additionalProperties", "unevaluatedProperties"), dict | bool),
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys((*BOUNDS, *_COUNTS, "multipleOf"), int | float),
}
_UNENFORCEABLE = (
    *("not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
)
# These say what a string is for, or how wide a number is. Any string fits them.
_LABEL_FORMATS = ("binary", "password", "path", "file-path", "directory-path", "int32", "int64", "float", "double")
_FORMAT_PATTERNS = {
    **{
        f"uuid{n}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{n}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$" for n in "1345"
    },
    **dict.fromkeys(("byte", "base64"), "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"),
}


def simplify(schema: dict[str, Any], *, exact: bool) -> Schema:
    """What cannot be enforced is refused if `exact`, and left out otherwise."""
    if schema.get("not") in ({}, True):  # how zod writes `undefined` and `never`
        return False
    schema = _in_current_draft(schema)
    simple = {keyword: value for keyword, value in schema.items() if keyword in _KINDS}
    _check_values(simple)
    unenforced = [keyword for keyword in _UNENFORCEABLE if _constrains(keyword, schema)]
    if "propertyNames" in unenforced and _restrict_names(simple, schema["propertyNames"]):
        unenforced.remove("propertyNames")
    if "format" in simple and not _rewrite_format(simple):
        unenforced.append(f"format {schema['format']!r:.60}")
    if simple.get("unevaluatedProperties") is not False and simple.pop("unevaluatedProperties", True) not in (True, {}):
        unenforced.append("unevaluatedProperties")
    if "multipleOf" in simple and not _is_short_decimal(simple["multipleOf"]):
        unenforced.append(f"multipleOf {simple.pop('multipleOf')}")
    if exact and unenforced:
        raise SchemaError(f"{unenforced[0]} cannot be enforced")
    for keyword in simple.keys() & _COUNTS:
        simple[keyword] = int(simple[keyword])
        if keyword.startswith("max") and simple[keyword] >= MAX_COUNT:
            del simple[keyword]
    _rewrite_patterns(simple, exact)
    return simple


def _in_current_draft(schema: dict[str, Any]) -> dict[str, Any]:
    schema = {keyword: value for keyword, value in schema.items() if value is not None or keyword == "const"}
    if "const" in schema:
        value = schema.pop("const")
        listed = schema.get("enum")
        schema["enum"] = [value] if not isinstance(listed, list) or identity(value) in map(identity, listed) else []
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    if schema.get("nullable") is True and isinstance(schema.get("type"), list):  # OpenAPI 3.0
        schema["type"] = [*schema["type"], "null"]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("required"), bool):  # on a property, where it has meant nothing since draft 3
        del schema["required"]
    return schema


def _check_values(schema: dict[str, Any]) -> None:
    for keyword, value in schema.items():
        is_right = isinstance(value, _KINDS[keyword]) and not (isinstance(value, float) and not math.isfinite(value))
        if is_right and keyword == "type":
            is_right = all(name in TYPES for name in value)
        elif is_right and keyword == "enum":
            is_right = all(math.isfinite(each) for each in value if isinstance(each, float))
        elif is_right and keyword == "required":
            is_right = all(isinstance(name, str) for name in value)
        elif is_right and keyword in _COUNTS:
            is_right = value >= 0 and value == int(value)
        elif is_right and keyword == "multipleOf":
            is_right = value > 0
        if not is_right:
            raise SchemaError(f"{keyword} cannot be {value!r:.60}")


def _constrains(keyword: str, schema: dict[str, Any]) -> bool:
    if keyword not in schema:
        return False
    match keyword:
        case "uniqueItems" | "not":
            return schema[keyword] is not False
        case "if":
            return "then" in schema or "else" in schema
        case "contains":
            return True
        case "propertyNames" if schema[keyword] == {"type": "string"}:
            return False
    return schema[keyword] not in (True, {})


def _restrict_names(schema: dict[str, Any], names: Any) -> bool:
    """A map with restricted keys, as Pydantic and zod write it, can be said without `propertyNames`."""
    if not isinstance(names, dict) or schema.keys() & {"properties", "patternProperties", "unevaluatedProperties"}:
        return False
    values = schema.get("additionalProperties", True)
    match {keyword: value for keyword, value in names.items() if keyword not in ("type", "title", "description")}:
        case {"enum": list(listed), **rest} if not rest and all(isinstance(name, str) for name in listed):
            schema["properties"] = dict.fromkeys(listed, values)
        case {"pattern": str(pattern), **rest} if not rest:
            schema["patternProperties"] = {pattern: values}
        case {"format": str(name), **rest} if not rest and name in patterns.FORMATS:
            schema["patternProperties"] = {patterns.of_format(name): values}
        case lengths if lengths.keys() <= {"minLength", "maxLength"}:
            _check_values(lengths)
            counts = f"{int(lengths.get('minLength', 0))},{int(lengths['maxLength']) if 'maxLength' in lengths else ''}"
            schema["patternProperties"] = {f"^(?s:.{{{counts}}})$": values}
        case _:
            return False
    schema["additionalProperties"] = False
    return True


def _rewrite_format(schema: dict[str, Any]) -> bool:
    """False if a format is lost. zod names formats of its own, and spells each out in a pattern."""
    # llguidance allows a leap day in any year and a leap second in any minute, which clients then cannot parse.
    if schema["format"] in ("date", "time", "date-time") and "pattern" not in schema:
        schema["pattern"] = patterns.of_format(schema.pop("format"))
        return True
    if schema["format"] in patterns.FORMATS:
        return True
    name = schema.pop("format")
    if name in _FORMAT_PATTERNS:
        schema.setdefault("pattern", _FORMAT_PATTERNS[name])
    has_pattern = any(isinstance(part, dict) and "pattern" in part for part in (schema, *schema.get("allOf", ())))
    return name in _LABEL_FORMATS or has_pattern or "string" not in schema.get("type", TYPES)


def _is_short_decimal(number: float) -> bool:
    """llguidance keeps a divisor's digits in 32 bits."""
    return number < 2**32 and any(round(number, digits) == number < 2**32 / 10**digits for digits in range(9))


def _rewrite_patterns(schema: dict[str, Any], exact: bool) -> None:
    if "pattern" in schema:
        schema["pattern"] = patterns.enforceable(schema["pattern"], exact=exact)
    if given := schema.get("patternProperties"):
        keys = [patterns.enforceable(pattern, exact=exact) for pattern in given]
        if (exact and len(set(keys)) == len(keys)) or patterns.are_disjoint(keys):
            schema["patternProperties"] = dict(zip(keys, given.values(), strict=True))
        else:  # llguidance refuses patterns that one key could both match
            joined = "|".join(f"(?:{key})" for key in keys)
            schema["patternProperties"] = {joined: {"allOf" if exact else "anyOf": list(given.values())}}
