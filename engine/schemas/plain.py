"""The part of a schema that llguidance compiles itself, in a form that it gets right."""

import json
from typing import Any

from engine.schemas.document import COMBINATORS, Document
from engine.schemas.keywords import BOUNDS
from engine.schemas.limits import check_time
from engine.schemas.subschemas import Schema, SchemaError, Shape, map_subschemas, subschemas

LARGEST_EXACT = 2**53  # llguidance keeps numbers as doubles


def has_large_integer(document: Document, schema: Schema) -> bool:
    """Whether anything within the schema needs an integer that llguidance would round."""
    pending, seen = [schema], set()
    while pending:
        if isinstance(part := pending.pop(), bool):
            continue
        check_time()
        if _is_large(part.get("enum")) or (has_large_bound(part) and "number" not in part.get("type", ())):
            return True
        pending += subschemas(part)
        if "$ref" in part and part["$ref"] not in seen:
            seen.add(part["$ref"])
            pending.append(document.definitions[part["$ref"]])
    return False


def has_large_bound(shape: Shape) -> bool:
    return any(abs(shape[bound]) >= LARGEST_EXACT for bound in BOUNDS if bound in shape)


def plain_schema(document: Document, schema: Schema) -> dict[str, Any]:
    """Stands alone, and has no `oneOf`, nor a `$ref` inside an intersection, which llguidance cannot recurse into."""
    names: dict[str, str] = {}
    pending: list[tuple[str, Schema]] = []

    def refer(key: str, target: Schema) -> Schema:
        if key not in names:
            names[key] = str(len(names))
            pending.append((names[key], target))
        return {"$ref": f"#/$defs/{names[key]}"}

    def convert(part: Schema) -> Schema:
        if isinstance(part, bool):
            return part
        if part.keys() == {"$ref"}:
            return refer(part["$ref"], document.definitions[part["$ref"]])
        if not _needs_expanding(part):
            return of_shape(part)
        if not document.alternatives(part):  # llguidance does not see that through a `$ref`
            return False
        return refer(json.dumps(part), part)

    def of_shape(shape: Shape) -> Shape:
        check_time()
        return map_subschemas(_within_doubles(shape, document.exact), convert)

    def expand(part: Schema) -> Schema:
        if isinstance(part, bool) or not _needs_expanding(part):
            return convert(part)
        return {"anyOf": [of_shape(shape) for shape in document.alternatives(part)]}

    root, definitions = expand(schema), {}
    while pending:
        name, target = pending.pop()
        definitions[name] = expand(target)
    root = root if isinstance(root, dict) else {} if root else {"anyOf": []}
    return root | {"$defs": definitions} if definitions else root


def _needs_expanding(schema: dict[str, Any]) -> bool:
    if schema.keys() in ({"anyOf"}, {"$ref"}):
        return False
    return any(keyword in schema for keyword in (*COMBINATORS, "unevaluatedProperties"))


def _is_large(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_is_large, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) >= LARGEST_EXACT


def _within_doubles(shape: Shape, exact: bool) -> Shape:
    """Bounds such as the largest float, which llguidance cannot spell out, are drawn in or left out."""
    if not has_large_bound(shape):
        return shape
    shape = dict(shape)
    for bound in BOUNDS:
        if abs(value := shape.get(bound, 0)) < LARGEST_EXACT:
            continue
        if not exact:
            del shape[bound]
        elif (value < 0) == bound.endswith("inimum"):
            shape[bound] = LARGEST_EXACT - 1 if value > 0 else 1 - LARGEST_EXACT
        else:
            raise SchemaError(f"{bound} {value} cannot be enforced on numbers that are not integers")
    return shape
