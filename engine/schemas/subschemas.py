"""Where a schema holds other schemas, and how it sees JSON's values."""

from collections.abc import Callable, Iterator
from typing import Any

Schema = dict[str, Any] | bool
# A schema without `$ref`, `allOf`, `anyOf` or `oneOf` at its top.
Shape = dict[str, Any]

_SINGLE = ("items", "additionalProperties")
_LISTED = ("allOf", "anyOf", "oneOf", "prefixItems")
_NAMED = ("properties", "patternProperties")


class SchemaError(ValueError):
    """The schema is wrong, or asks for something that a grammar cannot enforce."""


def map_subschemas(schema: dict[str, Any], change: Callable[[Any], Schema]) -> dict[str, Any]:
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SINGLE:
            changed[keyword] = change(value)
        elif keyword in _LISTED:
            changed[keyword] = [change(each) for each in value]
        elif keyword in _NAMED:
            changed[keyword] = {name: change(each) for name, each in value.items()}
    return changed


def subschemas(schema: dict[str, Any]) -> Iterator[Schema]:
    for keyword, value in schema.items():
        if keyword in _SINGLE:
            yield value
        elif keyword in _LISTED:
            yield from value
        elif keyword in _NAMED:
            yield from value.values()


def all_of(*schemas: Schema) -> Schema:
    parts: list[Schema] = []
    seen = {identity(True), identity({})}
    for schema in schemas:
        nested = schema["allOf"] if isinstance(schema, dict) and schema.keys() == {"allOf"} else [schema]
        for part in nested:
            if (key := identity(part)) not in seen:
                seen.add(key)
                parts.append(part)
    if any(part is False for part in parts):
        return False
    return {"allOf": parts} if len(parts) > 1 else parts[0] if parts else True


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}.get(type(value), "null")


def identity(value: Any) -> Any:
    """Equal where JSON's values are: 1 is 1.0, and is not true."""
    if isinstance(value, dict):
        return frozenset((name, identity(each)) for name, each in value.items())
    return tuple(map(identity, value)) if isinstance(value, list) else (type_of(value), value)
