"""What can be worked out about shapes: the values that fit one, and the shape of those that fit two."""

import math
import operator
from fractions import Fraction
from typing import Any

from engine.schemas import patterns
from engine.schemas.keywords import TYPES
from engine.schemas.subschemas import Schema, SchemaError, Shape, all_of, identity, type_of

_LOWER = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_COMPARISONS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}
_OBJECT_KEYWORDS = {"properties", "patternProperties", "additionalProperties"}


def types_of(shape: Shape) -> set[str]:
    """With "integer" wherever there is "number"."""
    types = set(shape.get("type", TYPES))
    types |= {"integer"} if "number" in types else set()
    return types & set(map(type_of, shape["enum"])) if "enum" in shape else types


def string_patterns(shape: Shape) -> list[str]:
    """All that a string must match, its format's included."""
    parts = [shape, *shape.get("allOf", ())]
    formats = [patterns.of_format(part["format"]) for part in parts if "format" in part]
    return formats + [part["pattern"] for part in parts if "pattern" in part]


def admits_scalar(shape: Shape, value: Any) -> bool:
    if type_of(value) not in types_of({"type": shape.get("type", TYPES)}):
        return False
    if isinstance(value, str):
        has_length = shape.get("minLength", 0) <= len(value) <= shape.get("maxLength", math.inf)
        return has_length and all(patterns.matches(pattern, value) for pattern in string_patterns(shape))
    if type_of(value) in ("integer", "number"):
        in_range = all(compare(value, shape[bound]) for bound, compare in _COMPARISONS.items() if bound in shape)
        return in_range and (
            "multipleOf" not in shape or Fraction(str(value)) % Fraction(str(shape["multipleOf"])) == 0
        )
    return True


def has_empty_range(shape: Shape) -> bool:
    lows = [(shape[bound], bound) for bound in ("minimum", "exclusiveMinimum") if bound in shape]
    highs = [(shape[bound], bound) for bound in ("maximum", "exclusiveMaximum") if bound in shape]
    return any(
        low > high or (low == high and (lower, upper) != ("minimum", "maximum"))
        for low, lower in lows
        for high, upper in highs
    )


def shape_of_container(value: list[Any] | dict[str, Any]) -> Shape:
    if isinstance(value, list):
        items = [{"enum": [item]} for item in value]
        return {"type": ["array"], "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {name: {"enum": [item]} for name, item in value.items()}
    return {"type": ["object"], "properties": properties, "required": list(value), "additionalProperties": False}


def property_schema(shape: Shape, name: str) -> Schema:
    schemas = [schema for key, schema in shape.get("patternProperties", {}).items() if patterns.matches(key, name)]
    if name in shape.get("properties", ()):
        return all_of(shape["properties"][name], *schemas)
    return all_of(*schemas) if schemas else shape.get("additionalProperties", True)


def closed(shape: Shape) -> Shape:
    """With no properties but those that it names, unless it says itself what others may hold."""
    if "additionalProperties" in shape:
        return shape
    listed = shape.get("properties", {})
    unlisted = {name: True for name in shape.get("required", ()) if name not in listed}
    return shape | {"properties": listed | unlisted, "additionalProperties": False}


def intersection(first: Shape, second: Shape) -> Shape | None:
    """None if their types or constants show that no value fits both."""
    both = first | second
    for keyword in first.keys() & second.keys():
        one, other = first[keyword], second[keyword]
        if keyword in _LOWER or keyword in _UPPER:
            both[keyword] = max(one, other) if keyword in _LOWER else min(one, other)
        elif keyword == "type":
            common = types_of({"type": one}) & types_of({"type": other})
            both[keyword] = [name for name in TYPES if name in common]
        elif keyword == "enum":
            others = set(map(identity, other))
            both[keyword] = [value for value in one if identity(value) in others]
        elif keyword == "required":
            both[keyword] = list(dict.fromkeys(one + other))
        elif keyword == "multipleOf" and one != other:
            if type_of(one) != "integer" or type_of(other) != "integer":
                raise SchemaError(f"multipleOf {one} cannot be enforced together with multipleOf {other}")
            both[keyword] = math.lcm(int(one), int(other))
    # A shape's `allOf` holds only the patterns and formats that found their keyword taken.
    displaced = [{key: first[key]} for key in ("pattern", "format") if key in first and first[key] != both[key]]
    if extra := [*first.get("allOf", ()), *second.get("allOf", ()), *displaced]:
        both["allOf"] = extra
    if first.keys() & _OBJECT_KEYWORDS and second.keys() & _OBJECT_KEYWORDS:
        both |= _common_properties(first, second)
    if first.keys() & {"items", "prefixItems"} and second.keys() & {"items", "prefixItems"}:
        length = max(len(shape.get("prefixItems", ())) for shape in (first, second))
        *both["prefixItems"], both["items"] = (all_of(item(first, i), item(second, i)) for i in range(length + 1))
    return both if types_of(both) else None


def item(shape: Shape, index: int) -> Schema:
    listed = shape.get("prefixItems", ())
    return listed[index] if index < len(listed) else shape.get("items", True)


def _common_properties(first: Shape, second: Shape) -> Shape:
    def of_both(keyword: str) -> dict[str, Schema]:
        return first.get(keyword, {}) | second.get(keyword, {})

    def by_pattern(shape: Shape, key: str) -> Schema:
        return shape.get("patternProperties", {}).get(key, shape.get("additionalProperties", True))

    common: Shape = {}
    for keyword, find in (("properties", property_schema), ("patternProperties", by_pattern)):
        if keyword in first or keyword in second:
            common[keyword] = {key: all_of(find(first, key), find(second, key)) for key in of_both(keyword)}
    if "additionalProperties" in first or "additionalProperties" in second:
        common["additionalProperties"] = all_of(*(shape.get("additionalProperties", True) for shape in (first, second)))
    return common
