"""Gathers whatever a schema refers to into one table, so that `$id`, `$anchor` and the draft no longer matter."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from engine.schemas.limits import check_time
from engine.schemas.subschemas import Schema, SchemaError, map_subschemas

MAX_REFERENCE_CHAIN = 64
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAME_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")


class _Resource(NamedTuple):
    """The nearest schema with an id, which is where a reference starts from."""

    uri: str
    schema: Any


def bundle(root: Any, simplify: Callable[[dict[str, Any]], Schema]) -> tuple[Schema, dict[str, Schema]]:
    """The root and the definitions by `$ref`, with each schema in them passed through `simplify`."""
    bundler = _Bundler(root, simplify)
    bundled, definitions = bundler.convert(root, bundler.root), {}
    while bundler.pending:
        reference, schema, resource = bundler.pending.pop()
        definitions[reference] = bundler.convert(schema, resource)
    for definition in definitions.values():
        _check_chain(definition, definitions)
    return bundled, definitions


def _check_chain(schema: Schema, definitions: dict[str, Schema]) -> None:
    for _ in range(MAX_REFERENCE_CHAIN):
        if not isinstance(schema, dict) or "$ref" not in schema:
            return
        if (target := definitions[schema["$ref"]]) is schema:
            raise SchemaError("no text fits it: a $ref refers to itself")
        schema = target
    raise SchemaError(f"it has too long a chain of references; the limit is {MAX_REFERENCE_CHAIN}")


class _Bundler:
    def __init__(self, root: Any, simplify: Callable[[dict[str, Any]], Schema]) -> None:
        self._simplify = simplify
        draft = str(root.get("$schema")) if isinstance(root, dict) else ""
        self._ref_stands_alone = re.search(r"draft-0[3-7]", draft) is not None
        self._resource_of: dict[int, _Resource] = {}
        self._named: dict[str, Any] = {"": root}
        self._references: dict[int, str] = {}
        self.pending: list[tuple[str, Any, _Resource]] = []
        self._index(root, _Resource("", root))
        self.root = self._resource_of.get(id(root), _Resource("", root))

    def convert(self, schema: Any, resource: _Resource) -> Schema:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise SchemaError(f"a schema must be an object or a boolean, got {schema!r:.60}")
        check_time()
        resource = self._resource_of.get(id(schema), resource)
        if "$ref" in schema:
            siblings = {} if self._ref_stands_alone else schema
            schema = {**siblings, "$ref": self._reference(schema["$ref"], resource)}
        if isinstance(names := schema.get("propertyNames"), dict) and isinstance(names.get("$ref"), str):
            siblings = {keyword: value for keyword, value in names.items() if keyword != "$ref"}
            if isinstance(target := self._target(names["$ref"], resource), dict):  # `simplify` must see the names
                schema = schema | {"propertyNames": target | siblings}
        if isinstance(simple := self._simplify(schema), bool):
            return simple
        return map_subschemas(simple, lambda each: self.convert(each, resource))

    def _index(self, value: Any, resource: _Resource) -> None:
        if isinstance(value, list):
            for item in value:
                self._index(item, resource)
        if not isinstance(value, dict):
            return
        if isinstance(name := value.get("$id", value.get("id")), str):
            uri = _joined(resource.uri, name)
            self._named.setdefault(uri.removesuffix("#"), value)  # generators repeat a schema with its id
            if not name.startswith("#"):
                resource = _Resource(uri.partition("#")[0], value)
        if isinstance(anchor := value.get("$anchor"), str):
            self._named.setdefault(f"{resource.uri}#{anchor}", value)
        self._resource_of[id(value)] = resource
        for keyword, inner in value.items():
            if keyword in _NAME_KEYWORDS and isinstance(inner, dict):
                self._index(list(inner.values()), resource)
            elif keyword not in _DATA_KEYWORDS:
                self._index(inner, resource)

    def _reference(self, reference: Any, resource: _Resource) -> str:
        if not isinstance(reference, str):
            raise SchemaError(f"$ref must be a string, got {reference!r:.60}")
        target = self._target(reference, resource)
        if id(target) not in self._references:
            self._references[id(target)] = f"#/$defs/{len(self._references)}"
            self.pending.append((self._references[id(target)], target, resource))
        return self._references[id(target)]

    def _target(self, reference: str, resource: _Resource) -> Any:
        address, _, fragment = reference.partition("#")
        # Generators put an id on a part and still point from the root, so that is the second place to look.
        for base in (resource, self.root):
            uri = _joined(base.uri, address) if address else base.uri
            if fragment and not fragment.startswith("/"):
                target = self._named.get(f"{uri}#{fragment}")
            else:
                target = _follow(self._named.get(uri) if address else base.schema, fragment)
            if target is not None:
                return target
        raise SchemaError(f"$ref {reference!r:.100} points to nothing in the schema")


def _joined(base: str, uri: str) -> str:
    try:
        return urljoin(base, uri)
    except ValueError:
        raise SchemaError(f"{uri!r:.100} cannot be resolved as a URI against {base!r:.100}") from None


def _follow(value: Any, pointer: str) -> Any:
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(value, list):
            value = value[int(step)] if re.fullmatch("[0-9]{1,9}", step) and int(step) < len(value) else None
        else:
            value = value.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(value, dict) else None
    return value
