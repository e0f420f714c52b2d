"""Schemas as Pydantic, zod, TypeBox and OpenAPI write them, checked against the `jsonschema` package."""

import datetime
import decimal
import enum
import json
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.schemas import Document, Lark, SchemaError, ValueGrammar, schema_grammar
from engine.schemas.integers import integer_pattern
from tests.engine.schemas.support import BYTES, accepts, draws, matcher_of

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


def lenient_grammar(schema):
    lark, document = Lark(), Document(schema, exact=False)
    return lark.grammar(ValueGrammar(lark, document).value(document.root))


@pytest.mark.parametrize("name", EXACT)
def test_a_grammar_allows_what_fits_the_schema_and_nothing_else(name):
    schema, allowed, barred = EXACT[name]
    grammar = schema_grammar(json.dumps(schema))
    for each in (grammar, lenient_grammar(schema)):
        assert all(accepts(each, json.dumps(value)) for value in allowed)
    assert not any(accepts(grammar, json.dumps(value)) for value in barred)
    values = [json.loads(BYTES.decode_str(tokens)) for tokens in draws(grammar, 8)]
    assert values
    if name != "one $id for two schemas":  # to which the package gives one of the two
        assert [value for value in allowed + barred + values if validator(schema).is_valid(value)] == allowed + values


EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
INEXACT = [
    (TEXT | {"pattern": EMAIL}, r"\(\?!", ["a@b.org"], ["a"]),
    (TEXT | {"pattern": r"^(?=.*(\d|x))\w{2}$"}, r"\(\?=", ["a1"], ["a1b"]),
    (TEXT | {"pattern": r"\bcat\b"}, r"\\b", ["a cat"], ["dog"]),
    (TEXT | {"pattern": r"^(a|b)\1$"}, r"\\1", ["aa"], ["ca"]),
    (pydantic.TypeAdapter(decimal.Decimal).json_schema() | {"not": {"const": 0}}, "not", [1.5, "1.5"], [True]),
    ({"type": "array", "items": INT, "uniqueItems": True}, "uniqueItems", [[1]], [["a"]]),
    (TEXT | {"format": "colour"}, "colour", ["a"], [1]),
    ({"oneOf": [INT, {"type": "number"}]}, "oneOf", [1.5], ["a"]),
    (INT | {"if": {"minimum": 0}, "then": {"maximum": 5}}, "if", [1], ["a"]),
    ({"type": "number", "multipleOf": 1e-12}, "multipleOf", [1], ["a"]),
    ({"type": "number", "minimum": 1e30}, "minimum", [10**31], ["a"]),
    (INT | {"maximum": 2**63, "multipleOf": 2}, "multipleOf", [2**63], [2**63 + 2]),
]


@pytest.mark.parametrize(("schema", "cause", "allowed", "barred"), INEXACT)
def test_what_cannot_be_enforced_is_refused_by_name_or_left_out(schema, cause, allowed, barred):
    with pytest.raises(SchemaError, match=f"{cause}.* cannot be enforced"):
        schema_grammar(json.dumps(schema))
    grammar = lenient_grammar(schema)
    assert [value for value in allowed + barred if accepts(grammar, json.dumps(value))] == allowed


def test_overlapping_or_unreadable_patterns_do_not_stop_a_lenient_grammar():
    overlapping = {"type": "object", "patternProperties": {"a": INT, "b": FLAG}, "additionalProperties": False}
    grammar = lenient_grammar(overlapping)
    assert accepts(grammar, '{"a": 1, "b": true}') and not accepts(grammar, '{"c": 1}')
    assert accepts(lenient_grammar(TEXT | {"pattern": "(?>a"}), '"b"')


def test_openapis_nullable_and_draft_4s_exclusive_bounds():
    grammar = schema_grammar(json.dumps(INT | {"nullable": True, "minimum": 0, "exclusiveMinimum": True}))
    assert [text for text in ("null", "0", "1") if accepts(grammar, text)] == ["null", "1"]


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        ({"$ref": "#/missing"}, "points to nothing"),
        ({"$ref": "other.json"}, "points to nothing"),
        ({"$ref": "#"}, "refers to itself"),
        ({"properties": []}, "properties cannot be"),
        ({"properties": {"a": "string"}}, "must be an object or a boolean"),
        ({"type": "text"}, "type cannot be"),
        ({"allOf": [INT, TEXT]}, "no text fits it"),
        ({"allOf": [{"anyOf": [part(**{f"a{i}": INT}), part(**{f"b{i}": INT})]} for i in range(40)]}, "the limit is"),
    ],
)
def test_a_wrong_schema_is_refused_with_its_cause(schema, problem):
    with pytest.raises(SchemaError, match=problem):
        schema_grammar(json.dumps(schema))


integers = st.integers(-120, 120) | st.integers(-(2**70), 2**70)


@given(integers, integers, integers)
def test_a_range_of_integers_matches_just_its_members(low, high, other):
    pattern = integer_pattern({"minimum": low, "exclusiveMaximum": high}) or "(?!)"
    for number in (low - 1, low, high - 1, high, other, 0, (low + high) // 2):
        assert bool(re.fullmatch(pattern, str(number))) == (low <= number < high)


names = st.sampled_from("ab")
leaves = st.sampled_from(
    [
        *({}, INT, FLAG, TEXT | {"maxLength": 2}, {"type": ["null", "integer"], "minimum": 3}, {"maximum": 4}),
        *({"const": BIG}, {"enum": [1, "a", None]}, {"const": "a"}, {"required": ["a"]}, {"pattern": "^a"}),
    ]
)


def containers(inner):
    keywords = {"required": st.lists(names, unique=True), "additionalProperties": st.just(False) | inner}
    keywords["patternProperties"] = st.fixed_dictionaries({"^a": inner})
    objects = st.fixed_dictionaries(
        {"type": st.just("object"), "properties": st.dictionaries(names, inner)}, optional=keywords
    )
    sizes = {"minItems": st.integers(0, 2), "maxItems": st.integers(2, 3), "prefixItems": st.lists(inner, max_size=2)}
    arrays = st.fixed_dictionaries({"type": st.just("array"), "items": inner}, optional=sizes)
    combined = st.dictionaries(st.sampled_from(["allOf", "anyOf", "oneOf"]), st.lists(inner, min_size=1, max_size=2))
    return objects | arrays | combined | st.builds(dict.__or__, objects, combined)


@settings(max_examples=100)
@given(st.recursive(leaves, containers, max_leaves=6))
def test_any_schema_is_enforced_exactly_or_refused(schema):
    try:
        grammar = schema_grammar(json.dumps(schema))
        matcher_of(grammar)
    except (SchemaError, AssertionError) as error:
        assert re.search("cannot be enforced|no text fits|nsatisfiable", str(error))
        return
    for tokens in draws(grammar, 3, max_tokens=150):
        validator(schema).validate(json.loads(BYTES.decode_str(tokens)))
