"""Schemas as Pydantic, zod, TypeBox and OpenAPI write them."""

import datetime
import enum
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic

EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
INT, TEXT, FLAG = {"type": "integer"}, {"type": "string"}, {"type": "boolean"}
BIG = 2**53 + 1


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def part(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(9, ge=0, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Annotated[Cat | Dog, pydantic.Field(discriminator='kind')] | None" = None


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Order(pydantic.BaseModel, extra="forbid"):
    id: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)
    key: pydantic.UUID4
    day: datetime.date
    secret: pydantic.SecretStr
    pair: tuple[int, Colour]
    counts: dict[Literal["a", "b"], bool]
    stock: dict[Colour, bool]
    parts: list["Order"] = pydantic.Field([], max_length=1)


ORDER = {"id": 2**63 - 1, "key": str(uuid.UUID(int=7, version=4)), "day": "2024-02-29", "secret": "s"}
ORDER |= {"pair": [1, "red"], "counts": {"b": True}, "stock": {"red": False}}
NODE = {"$id": "Node", "type": "object", "properties": {"next": {"$ref": "Node"}}, "additionalProperties": False}
# Each has the values that must be allowed, and some that must not.
EXACT = {
    "large const": ({"const": BIG}, [BIG], [BIG - 1, BIG + 1]),
    "large enum": (record(a={"enum": [BIG, -(2**70), 3, "x"]}), [{"a": -(2**70)}, {"a": "x"}], [{"a": BIG - 1}]),
    "large in a constant": ({"const": {"a": [BIG, "b"]}}, [{"a": [BIG, "b"]}], [{"a": [BIG - 1, "b"]}, {"a": [BIG]}]),
    "large and filtered": ({"enum": [BIG, BIG + 2, "x"], "type": "integer", "maximum": BIG}, [BIG], [BIG + 2, "x"]),
    "large in a map": (
        {
            "type": "object",
            "properties": {"a": FLAG},
            "additionalProperties": {"items": {"const": BIG}, "type": "array"},
        },
        [{}, {"a": True, "b": [BIG, BIG]}, {"ab": []}],
        [{"a": []}, {"b": [BIG - 1]}],
    ),
    "uint64": (INT | {"minimum": 0, "maximum": 2**64 - 1}, [0, BIG, 2**64 - 1], [-1, 2**64]),
    "largest float": ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, [-2.5, 0], ["a"]),
    "longest text": (TEXT | {"maxLength": 2**63 - 1}, ["a"], [1]),
    "allOf": ({"allOf": [part(a=INT), part(b=FLAG)]}, [{"a": 1, "b": True}], [{"a": 1}]),
    "anyOf": ({"anyOf": [record(a=INT), record(b=FLAG)]}, [{"a": 1}, {"b": True}], [{}]),
    "oneOf": ({"oneOf": [record(a=INT), record(b=FLAG)]}, [{"a": 1}, {"b": True}], [{"a": 1, "b": True}]),
    "oneOf required": (
        {"type": "object", "properties": {"a": INT, "b": INT}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "oneOf constants": ({"oneOf": [{"const": 1, "title": "a"}, {"const": 2}, {"const": True}]}, [1, 2, True], [3]),
    "oneOf many": ({"oneOf": [record(tag={"const": i}) for i in range(300)]}, [{"tag": 299}], [{"tag": 300}]),
    "oneOf ranges": (INT | {"oneOf": [{"exclusiveMaximum": 0}, {"minimum": 0, "maximum": 5}]}, [-1, 0], [6]),
    "tagged union": (
        pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]).json_schema(),
        [{"kind": "cat", "lives": 3}, {"kind": "dog", "friend": {"kind": "dog", "friend": None}}],
        [{}, {"kind": "cat", "lives": 10}, {"kind": "dog", "friend": {}}],
    ),
    "pydantic": (
        Order.model_json_schema(),
        [ORDER, ORDER | {"parts": [ORDER]}],
        [ORDER | {"id": 2**63}, ORDER | {"counts": {"c": True}}, ORDER | {"stock": {"green": True}}],
    ),
    "draft-07 root $ref": (
        {"$ref": "#/definitions/A", "definitions": {"A": record(a=INT)}, "$schema": DRAFT_7},
        [{"a": 1}],
        [{}],
    ),
    "zod's pointers and optionals": (
        record(a=FLAG, b={"$ref": "#/properties/a"}, c={"anyOf": [{"not": {}}, INT]}) | {"$schema": DRAFT_7},
        [{"a": True, "b": False, "c": 1}],
        [{"a": True, "b": 1, "c": 1}],
    ),
    "zod's record": ({"type": "object", "propertyNames": TEXT, "additionalProperties": INT}, [{"a": 1}], [{"a": "b"}]),
    "zod's format": (TEXT | {"format": "cuid", "pattern": r"^[cC][^\s-]{2,}$"}, ["cab"], ["ab"]),
    "zod's two checks": (
        TEXT | {"format": "ends_with", "allOf": [{"pattern": "^a"}, {"pattern": "b$"}]},
        ["ab"],
        ["a"],
    ),
    "date": (TEXT | {"format": "date"}, ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "2024-04-31"]),
    "draft-07 tuple": (
        {"$schema": DRAFT_7, "type": "array", "items": [INT, FLAG], "additionalItems": False},
        [[1, True]],
        [[1, 1], [1, True, 1]],
    ),
    "repeated $id": (record(a=NODE, b=dict(NODE)), [{"a": {"next": {}}, "b": {}}], [{"a": {"next": 1}, "b": {}}]),
    "one $id for two schemas": (
        record(**{key: {"$id": "urn:a", "$ref": "#/$defs/x", "$defs": {"x": {"const": key}}} for key in "ab"}),
        [{"a": "a", "b": "b"}],
        [{"a": "a", "b": "a"}],
    ),
    "anchor": (record(a={"$ref": "#x"}) | {"$defs": {"b": FLAG | {"$anchor": "x"}}}, [{"a": True}], [{"a": 1}]),
    "recursion beside keywords": (
        {"type": "object", "properties": {"a": {"allOf": [{"$ref": "#"}], "required": ["b"]}, "b": FLAG}},
        [{"a": {"a": {"b": True}, "b": True}}],
        [{"a": {}}],
    ),
    "patternProperties": (
        {"type": "object", "patternProperties": {"^x_": INT, "^y_": FLAG}, "additionalProperties": False},
        [{"x_a": 1, "y_": True}],
        [{"x_a": True}, {"z": 1}],
    ),
    "patternProperties apart from additionalProperties": (
        {"patternProperties": {"^x": INT}, "allOf": [{"type": "object"}], "additionalProperties": False},
        [{"xa": 1}],
        [{"z": 1}],
    ),
    "unevaluatedProperties": (
        {"allOf": [part(a=INT), part(b=FLAG)], "unevaluatedProperties": False},
        [{"a": 1, "b": True}],
        [{"a": 1, "b": True, "c": 1}],
    ),
    "two patterns": ({"allOf": [TEXT | {"pattern": "^a"}, {"pattern": "b$"}]}, ["ab"], ["a", "b"]),
    "other dialects of patterns": (TEXT | {"pattern": r"\A[\w[&]{,2}{}\Z"}, ["[&{}"], ["abc{}"]),
    "properties named as keywords": (
        record(id=INT, enum={"$ref": "#/properties/id"}, format=FLAG),
        [{"id": 1, "enum": 2, "format": True}],
        [{"id": 1, "enum": "a", "format": True}],
    ),
}


def validator(schema):
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"]))
