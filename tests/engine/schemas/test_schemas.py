"""Schemas as Pydantic, zod, TypeBox and OpenAPI write them, checked against the `jsonschema` package."""

import decimal
import json
import re

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.schemas import Document, Lark, SchemaError, ValueGrammar, limits, patterns, schema_grammar
from engine.schemas.integers import integer_pattern
from tests.engine.schemas.examples import BIG, EMAIL, EXACT, FLAG, INT, TEXT, part, validator
from tests.engine.schemas.support import BYTES, accepts, draws, matcher_of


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


INEXACT = [
    (TEXT | {"pattern": EMAIL}, r"\(\?!", ["a@b.org"], ["a"]),
    (TEXT | {"pattern": r"^(?=.*(\d|x))\w{2}$"}, r"\(\?=", ["a1"], ["a1b"]),
    (TEXT | {"pattern": r"\bcat\b"}, r"\\b", ["a cat"], ["dog"]),
    (TEXT | {"pattern": r"^(a|b)\1$"}, r"\\1", ["aa"], ["ca"]),
    (pydantic.TypeAdapter(decimal.Decimal).json_schema() | {"not": {"const": 0}}, "not", [1.5, "1.5"], [True]),
    ({"type": "array", "items": INT, "uniqueItems": True}, "uniqueItems", [[1]], [["a"]]),
    ({"type": "array", "unevaluatedItems": TEXT}, "unevaluatedItems", [["a"]], ["a"]),
    ({"type": "object", "propertyNames": {"enum": ["a"]}, "unevaluatedProperties": False}, "propertyNames", [{}], [1]),
    ({"patternProperties": {"(^a|b$)": {"const": BIG}}}, "patternProperties", [{"a": BIG}], [{"a": 1}]),
    (TEXT | {"format": "colour"}, "colour", ["a"], [1]),
    ({"oneOf": [INT, {"type": "number"}]}, "oneOf", [1.5], ["a"]),
    (INT | {"if": {"minimum": 0}, "then": {"maximum": 5}}, "if", [1], ["a"]),
    ({"type": "number", "multipleOf": 1e-12}, "multipleOf", [1], ["a"]),
    ({"type": "number", "minimum": 1e30}, "minimum", [10**31], ["a"]),
    (INT | {"minimum": 2**62, "maximum": 2**63, "multipleOf": 2}, "multipleOf", [2**63], [2**63 + 2]),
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


def test_a_required_property_is_not_thereby_evaluated():
    schema = {"type": ["object", "null"], "required": ["a"], "unevaluatedProperties": False}
    assert [text for text in ('{"a": 1}', "null") if accepts(schema_grammar(json.dumps(schema)), text)] == ["null"]


def test_true_is_not_one():
    both = {"allOf": [{"properties": {"a": {"const": True}}}, {"properties": {"a": {"const": 1}}}]}
    grammar = schema_grammar(json.dumps(both | {"properties": {"b": {"const": True, "enum": [1]}}}))
    texts = ["{}", *(json.dumps({key: value}) for key in "ab" for value in (1, True))]
    assert [text for text in texts if accepts(grammar, text)] == ["{}"]


def test_64_bit_bounds_go_with_a_divisor():
    grammar = schema_grammar(json.dumps(INT | {"minimum": 0, "maximum": 2**63 - 1, "multipleOf": 5}))
    assert [number for number in (-5, 4, 5, 10**15, 10**19) if accepts(grammar, str(number))] == [5, 10**15]


@pytest.mark.parametrize("pattern", ["[" * 10**5, r"\p{" * 10**5, "{" + "1" * 10**5], ids=["class", "name", "count"])
def test_what_a_pattern_never_closes_is_read_within_the_time_limit(pattern):
    with limits.time_limit():
        patterns.whole_match(patterns.enforceable(pattern, exact=True))
        limits.check_time()


def test_a_time_has_no_leap_second():
    grammar = schema_grammar(json.dumps(TEXT | {"format": "time"}))
    assert accepts(grammar, '"12:00:59Z"') and not accepts(grammar, '"12:00:60Z"')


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
        ({"$ref": "#/allOf/" + "1" * 5000, "allOf": [{}]}, "points to nothing"),
        ({"$id": "http://a/", "items": {"$id": "http://[a"}}, "cannot be resolved as a URI"),
        ({"$id": "http://a/", "$ref": "http://[a"}, "cannot be resolved as a URI"),
        ({"propertyNames": {"minLength": "x"}}, "minLength cannot be 'x'"),
        ({"pattern": "a\\"}, "ends in a backslash"),
        ({"type": "null", "oneOf": [{"properties": {"a": {"const": tag}}} for tag in "xy"]}, "oneOf cannot be"),
        ({"pattern": "(?i)" + r"\p{Any}" * 5000, "enum": ["a", BIG]}, "too many character classes"),
        ({"type": "text"}, "type cannot be"),
        ({"allOf": [INT, TEXT]}, "no text fits it"),
        ({"allOf": [{"anyOf": [part(**{f"a{i}": INT}), part(**{f"b{i}": INT})]} for i in range(40)]}, "the limit is"),
    ],
)
def test_a_wrong_schema_is_refused_with_its_cause(schema, problem, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.2)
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


@settings(max_examples=60)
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


@pytest.mark.parametrize(("fewest", "most"), [(0, 1), (2, 2), (2, 4)])
def test_a_count_of_properties_is_enforced_beside_a_large_integer(fewest, most):
    counts = {"minProperties": fewest, "maxProperties": most}
    grammar = schema_grammar(json.dumps({"properties": {"a": {"const": BIG}}, "required": ["a"], **counts}))
    objects = [{"a": BIG} | dict.fromkeys("bcde"[:others], 0) for others in range(5)]
    assert [accepts(grammar, json.dumps(each)) for each in objects] == [fewest <= len(each) <= most for each in objects]
