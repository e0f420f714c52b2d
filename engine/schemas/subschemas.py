"""Where a schema holds other schemas."""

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
    for schema in schemas:
        nested = schema["allOf"] if isinstance(schema, dict) and schema.keys() == {"allOf"} else [schema]
        parts += [part for part in nested if part is not True and part != {} and part not in parts]
    if any(part is False for part in parts):
        return False
    return {"allOf": parts} if len(parts) > 1 else parts[0] if parts else True
