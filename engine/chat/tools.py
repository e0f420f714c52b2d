"""A function that the model may call."""

import inspect
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from engine.errors import InvalidRequestError, describe
from engine.schemas import Document, SchemaError, Shape, shapes
from engine.schemas.limits import time_limit

NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


class Tool:
    def __init__(self, given: Any, field: str) -> None:
        """From OpenAI's `{"type": "function", "function": ...}`, the inner object alone, or a Python function."""
        if inspect.isroutine(given):
            given = _described(given, field)
        function = given.get("function", given) if isinstance(given, Mapping) else None
        if not isinstance(function, Mapping):
            raise InvalidRequestError(field, f"must be an object or a function, got {type(given).__name__}")
        if not isinstance(name := function.get("name"), str) or not NAME.fullmatch(name):
            raise InvalidRequestError(field, f"must have a name that matches {NAME.pattern}, got {name!r:.140}")
        if given.get("type", "function") != "function" or "input_schema" in function:
            raise InvalidRequestError(field, "must be a function in OpenAI's shape, with its schema as `parameters`")
        self.name = name
        self._types: dict[str, set[str]] = {}
        self._is_readable = True
        self.is_strict = bool(function.get("strict"))
        self.function = {key: value for key, value in function.items() if key != "strict" and value is not None}
        self._parameters = self.function.get("parameters", {})
        if not isinstance(self._parameters, dict):
            raise InvalidRequestError(field, "must have the schema of an object as its parameters")

    @cached_property
    def document(self) -> Document:
        return Document({"type": "object"} | self._parameters, exact=self.is_strict)

    @cached_property
    def shapes(self) -> list[Shape]:
        """The alternatives for the arguments. An invented argument would break the caller's function."""
        found = self.document.alternatives({"allOf": [self.document.root, {"type": ["object"]}]})
        is_open = [bool(self._parameters) and not shape.keys() & {"properties", "patternProperties"} for shape in found]
        return [shape if free else shapes.closed(shape) for shape, free in zip(found, is_open, strict=True)]

    def read_types(self) -> None:
        """Does ahead of time the work of `types_of`, which a costly schema makes slow."""
        self.types_of("")  # a name that is not listed
        if self._is_readable:
            for name in [name for shape in self.shapes for name in shape.get("properties", ())]:
                self.types_of(name)

    def types_of(self, argument: str) -> set[str]:
        """Empty if the schema does not say."""
        if argument not in self._types and self._is_readable:
            try:
                with time_limit():
                    schemas = [shapes.property_schema(shape, argument) for shape in self.shapes]
                    self._types[argument] = self.document.types({"anyOf": schemas})
            except SchemaError:  # without a grammar, a tool's schema may be anything
                self._is_readable = False
        return self._types.get(argument, set())

    def admits(self, argument: str, value: Any) -> bool:
        try:
            with time_limit():
                return any(self.document.admits(shapes.property_schema(each, argument), value) for each in self.shapes)
        except SchemaError:
            return False


def _described(function: Any, field: str) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # its own two classes, and whatever a type hint raises
        raise InvalidRequestError(field, f"cannot be described: {describe(error)}") from error
