"""A whole schema, which can list the alternatives that each of its parts allows."""

import functools
import itertools
from typing import Any

from engine.schemas import shapes
from engine.schemas.keywords import simplify
from engine.schemas.limits import check_time
from engine.schemas.references import bundle
from engine.schemas.subschemas import Schema, SchemaError, Shape, identity

COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_MAX_COMPARED_DEPTH = 3
_BRANCH = "branch"  # marks a shape with the branch of `oneOf` that it came from


class Document:
    """If `exact`, no value that it admits breaks the schema. Otherwise it leaves out what it cannot enforce."""

    def __init__(self, schema: Any, *, exact: bool) -> None:
        self.exact = exact
        self.root, self.definitions = bundle(schema, functools.partial(simplify, exact=exact))
        self._expanded: dict[str, list[Shape] | None] = {}

    def alternatives(self, schema: Schema) -> list[Shape]:
        """A value fits the schema if it fits any of these."""
        if isinstance(schema, bool):
            return [{}] if schema else []
        own = {key: value for key, value in schema.items() if key not in (*COMBINATORS, "unevaluatedProperties")}
        check_time()
        groups: list[list[Shape]] = []
        # Properties are written in the order in which the schema comes to them.
        for keyword, value in schema.items():
            if keyword == "properties":
                groups.append([own])
            elif keyword == "$ref":
                groups.append(self._referred(value))
            elif keyword == "allOf":
                groups += map(self.alternatives, value)
            elif keyword == "anyOf":
                groups.append([shape for branch in value for shape in self.alternatives(branch)])
            elif keyword == "oneOf":
                groups.append(
                    [shape | {_BRANCH: i} for i, each in enumerate(value) for shape in self.alternatives(each)]
                )
        found = functools.reduce(self._combined, groups, [{} if "properties" in own else own])
        if "oneOf" in schema:
            found = self._exclusive(found)
        if "unevaluatedProperties" in schema:
            return [{"additionalProperties": False} | shape if self.exact else shapes.closed(shape) for shape in found]
        return found

    def types(self, schema: Schema) -> set[str]:
        return set().union(*map(shapes.types_of, self.alternatives(schema)))

    def admits(self, schema: Schema, value: Any) -> bool:
        return any(self._shape_admits(shape, value) for shape in self.alternatives(schema))

    def _shape_admits(self, shape: Shape, value: Any) -> bool:
        if "enum" in shape and identity(value) not in map(identity, shape["enum"]):
            return False
        if not shapes.admits_scalar(shape, value):
            return False
        if isinstance(value, list):
            counted, inner = "Items", [(shapes.item(shape, index), each) for index, each in enumerate(value)]
        elif isinstance(value, dict):
            if not value.keys() >= set(shape.get("required", ())):
                return False
            counted, inner = "Properties", [(shapes.property_schema(shape, name), value[name]) for name in value]
        else:
            return True
        has_size = shape.get(f"min{counted}", 0) <= len(value) <= shape.get(f"max{counted}", len(value))
        return has_size and all(itertools.starmap(self.admits, inner))

    def _referred(self, reference: str) -> list[Shape]:
        if reference not in self._expanded:
            self._expanded[reference] = None
            self._expanded[reference] = self.alternatives(self.definitions[reference])
        if (found := self._expanded[reference]) is None:
            raise SchemaError("no text fits it: a $ref refers to itself")
        return found

    def _combined(self, firsts: list[Shape], seconds: list[Shape]) -> list[Shape]:
        found = []
        for first, second in itertools.product(firsts, seconds):
            check_time()
            if (both := shapes.intersection(first, second)) is not None:
                found.append(both)
        return found

    def _exclusive(self, found: list[Shape]) -> list[Shape]:
        """A grammar cannot count matches, so each branch of a `oneOf` is narrowed until it overlaps no other."""
        branches = [shape.pop(_BRANCH) for shape in found]
        if _have_distinct_constants(found):  # hundreds of branches need not be compared in pairs
            return found
        for name in found[0].get("properties", ()):
            if all(shapes.types_of(shape) == {"object"} and name in shape.get("properties", ()) for shape in found):
                tags = [tag for shape in found for tag in self.alternatives(shape["properties"][name])]
                if _have_distinct_constants(tags):
                    return [_requiring(shape, name) for shape in found]
        narrowed = []
        for branch, shape in zip(branches, found, strict=True):
            for other_branch, other in zip(branches, found, strict=True):
                if other_branch != branch and not self._are_disjoint(shape, other):
                    shape = self._apart_from(shape, other)
            narrowed.append(shape)
        return narrowed

    def _apart_from(self, shape: Shape, other: Shape) -> Shape:
        types = shapes.types_of(shape)
        if types & shapes.types_of(other) == {"object"} or ("object" in types and "properties" in shape):
            required, objects = set(shape.get("required", ())), shape | {"type": ["object"]}
            for name in shape.get("properties", ()):
                if name in other.get("properties", ()) and self._differ_in(shape, other, name, depth=0):
                    return _requiring(objects, name)
            if self.exact and (extra := [name for name in other.get("required", ()) if name not in required]):
                return objects | {"properties": shape.get("properties", {}) | {extra[0]: False}}
        if self.exact:
            raise SchemaError("oneOf cannot be enforced, because a value could fit two of its branches; use anyOf")
        return shape

    def _are_disjoint(self, first: Shape, second: Shape, depth: int = 0) -> bool:
        """False if in doubt."""
        check_time()
        if not (common := shapes.types_of(first) & shapes.types_of(second)):
            return True
        if common == {"object"}:
            names = dict.fromkeys([*first.get("required", ()), *second.get("required", ())])
            return depth < _MAX_COMPARED_DEPTH and any(self._differ_in(first, second, name, depth) for name in names)
        if (both := shapes.intersection(first, second)) is None:
            return True
        if "enum" in both:
            return not any(shapes.admits_scalar(both, value) for value in both["enum"])
        return common <= {"integer", "number"} and shapes.has_empty_range(both)

    def _differ_in(self, first: Shape, second: Shape, name: str, depth: int) -> bool:
        ones, others = (self.alternatives(shapes.property_schema(each, name)) for each in (first, second))
        return all(self._are_disjoint(one, other, depth + 1) for one in ones for other in others)


def _have_distinct_constants(found: list[Shape]) -> bool:
    values = [identity(value) for shape in found for value in shape.get("enum", ())]
    return all("enum" in shape for shape in found) and len(set(values)) == len(values)


def _requiring(shape: Shape, tag: str) -> Shape:
    """A tag with a default is not listed as required, but it is what tells the branches apart."""
    return shape | {"required": list(dict.fromkeys([*shape.get("required", ()), tag]))}
