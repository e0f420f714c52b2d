"""The grammar of the values that fit a schema.

llguidance compiles plain JSON itself. The structure is spelled out here only on the way to an integer that it
would round, and for models that write a call's arguments in a notation of their own.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from engine.schemas import patterns, shapes
from engine.schemas.document import Document
from engine.schemas.integers import integer_pattern
from engine.schemas.keywords import BOUNDS, TYPES
from engine.schemas.lark import Lark, either, escaped, quoted, regex
from engine.schemas.limits import check_time, time_limit
from engine.schemas.plain import has_large_bound, has_large_integer, plain_schema
from engine.schemas.subschemas import Schema, SchemaError, Shape

# Given free whitespace, a weak model fills its whole budget with it. A schema's `x-guidance` overrides this.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NUMBERS = ("integer", "number")
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format", "allOf")
_BARE_KEY = r"[\w.-]+"
_QUOTED_KEY = r'[^"\\\x00-\x1f\x7f]*'

# From the expression for a key and the schema of its value to the expression for both. None if no value fits.
Member = Callable[[str, Schema], str | None]


@dataclass(frozen=True)
class Notation:
    """JSON, or with `quote`, a notation with sorted bare keys and with unescaped strings between two such marks."""

    comma: str = ", "
    colon: str = ": "
    quote: str | None = None


def schema_grammar(source: str) -> str:
    """For a schema as JSON text. Raises `SchemaError` unless every text that the grammar allows fits the schema."""
    lark = Lark()
    return lark.grammar(answer_rule(lark, json.loads(source)))


def answer_rule(lark: Lark, schema: dict[str, Any]) -> str:
    with time_limit():
        if not isinstance(options := schema.get("x-guidance", {}), dict):
            raise SchemaError("x-guidance must be an object")
        document = Document(schema, exact=not (options.get("lenient") or options.get("coerce_one_of")))
        if (rule := ValueGrammar(lark, document, options=options).value(document.root)) is None:
            raise SchemaError("no text fits it")
        return rule


class ValueGrammar:
    """Each method returns an expression of the grammar, or None if no value fits."""

    def __init__(
        self, lark: Lark, document: Document, notation: Notation | None = None, options: dict[str, Any] | None = None
    ) -> None:
        self.lark = lark
        self.document = document
        self._notation = notation or Notation()
        self._options = JSON_LAYOUT | ({} if document.exact else {"lenient": True}) | (options or {})
        self._rules: dict[str, str | None] = {}

    def value(self, schema: Schema) -> str | None:
        if (key := json.dumps(schema)) not in self._rules:
            self._rules[key] = name = self.lark.new_name("value")  # first, as a schema may hold itself
            if not (found := self.document.alternatives(schema)):
                options = []
            elif self._notation.quote is None and not has_large_integer(self.document, schema):
                options = [self._json(schema)]
            else:
                options = [option for shape in found for option in self._options_of(shape) if option is not None]
            self.lark.add(name, " | ".join(options) or name)
            self._rules[key] = name if options else None
        return self._rules[key]

    def raw_string(self, shape: Shape, closer: str, also_without: tuple[str, ...] = ()) -> str | None:
        """A string that is written as it is, and the `closer` after it."""
        markers = [closer.strip(), *also_without]
        if "enum" in shape:
            texts = [text for text in shape["enum"] if isinstance(text, str) and shapes.admits_scalar(shape, text)]
            texts = [text for text in texts if not any(marker in text for marker in markers)]
            terminal = self.lark.define("TEXT", " | ".join(map(quoted, texts))) if texts else None
        elif shape.get("minLength", 0) > shape.get("maxLength", shape.get("minLength", 0)):
            terminal = None
        else:
            length = f"(?s:.{{{shape.get('minLength', 0)},{shape.get('maxLength', '')}}})"
            matching = [length, *map(patterns.whole_match, shapes.string_patterns(shape))]
            terminal = self.lark.text(without=markers, matching=matching)
        return terminal and self.lark.text_then(terminal, closer)

    def members(self, shape: Shape, member: Member, separator: str, *, quoted_keys: bool = False) -> str | None:
        """An object's properties in order, then any others that it allows."""
        required = dict.fromkeys(shape.get("required", ()))
        names = list(dict.fromkeys([*shape.get("properties", ()), *required]))
        if self._notation.quote is not None:
            names.sort(key=str.lower)
        entries: list[tuple[str, bool]] = []
        for name in names:
            key = quoted(json.dumps(name, ensure_ascii=False) if quoted_keys else name)
            if (entry := member(key, shapes.property_schema(shape, name))) is not None:
                entries.append((entry, name in required))
            elif name in required:
                return None
        others = self._other_members(shape, names, member, quoted_keys)
        fewest, most = 0, None  # of the other properties
        if self.document.exact:
            fewest = max(0, shape.get("minProperties", 0) - len(required))
            most = shape["maxProperties"] - len(names) if "maxProperties" in shape else None
            # Two of them could have one key, and would then count once.
            if fewest > bool(others) or (most is not None and most < fewest):
                raise SchemaError("minProperties and maxProperties cannot be enforced here")
        comma = self.lark.literal(separator)
        if others and most != 0:
            repeats = "*" if most is None else f"{{0,{most - 1}}}"
            entries.append((others if most == 1 else f"{others} ({comma} {others}){repeats}", fewest > 0))
        first = later = '""'  # the remaining entries, without and with one before them
        for entry, is_required in reversed(entries):
            first = self.lark.define("members", f"{entry} {later}" + ("" if is_required else f" | {first}"))
            later = self.lark.define("members", f"({comma} {entry}){'' if is_required else '?'} {later}")
        return first

    def _other_members(self, shape: Shape, names: list[str], member: Member, quoted_keys: bool) -> str | None:
        by_pattern = shape.get("patternProperties", {})
        if self.document.exact and (key := next(filter(patterns.has_anchor_in_group, by_pattern), None)):
            raise SchemaError(f"patternProperties {key!r:.100} cannot be enforced here, as it has ^ or $ in a group")
        wholes = {key: regex(patterns.whole_match(key)) for key in by_pattern}
        options = []
        for own, schema in [*by_pattern.items(), (None, shape.get("additionalProperties", True))]:
            if schema is False:
                continue
            check_time()
            terms = [regex(_QUOTED_KEY if quoted_keys else _BARE_KEY)]
            terms += [whole if key == own else f"~{whole}" for key, whole in wholes.items()]
            terms += [f"~{regex('|'.join(map(escaped, names)))}"] if names else []
            key = self.lark.define("KEY", " & ".join(terms))
            options.append(member(self.lark.define("KEY", f'"\\"" {key} "\\""') if quoted_keys else key, schema))
        found = [option for option in options if option is not None]
        return either(found) if found else None

    def _json(self, schema: Schema) -> str:
        source = {"x-guidance": self._options} | plain_schema(self.document, schema)
        return self.lark.define("json", "%json " + json.dumps(source, ensure_ascii=False, separators=(",", ":")))

    def _options_of(self, shape: Shape) -> Iterator[str | None]:
        if "enum" in shape:
            yield from (self._constant(shape, value) for value in shape["enum"])
            return
        types = shapes.types_of(shape)
        for name in (name for name in TYPES if name in types and not (name == "integer" and "number" in types)):
            if name == "object":
                yield self._object(shape)
            elif name == "array":
                yield self._array(shape)
            elif name == "string" and (quote := self._notation.quote) is not None:
                text = self.raw_string(shape, quote)
                yield text and f"{self.lark.literal(quote)} {text}"
            elif name == "integer" and has_large_bound(shape):
                yield self._large_integer(shape)
            elif name not in _NUMBERS or not shapes.has_empty_range(shape):
                yield self._scalar(name, shape)

    def _scalar(self, type_name: str, shape: Shape) -> str:
        kept = (*BOUNDS, "multipleOf") if type_name in _NUMBERS else _STRING_KEYWORDS if type_name == "string" else ()
        return self._json({"type": [type_name]} | {key: shape[key] for key in kept if key in shape})

    def _constant(self, shape: Shape, value: Any) -> str | None:
        if isinstance(value, list | dict):
            rest = {keyword: each for keyword, each in shape.items() if keyword != "enum"}
            if (both := shapes.intersection(rest, shapes.shape_of_container(value))) is None:
                return None
            return self._array(both) if isinstance(value, list) else self._object(both)
        if isinstance(value, str) and (quote := self._notation.quote) is not None:
            text = self.raw_string(shape | {"enum": [value]}, quote)
            return text and f"{self.lark.literal(quote)} {text}"
        return quoted(json.dumps(value, ensure_ascii=False)) if shapes.admits_scalar(shape, value) else None

    def _large_integer(self, shape: Shape) -> str | None:
        if self.document.exact and shape.get("multipleOf", 1) != 1:
            try:  # with its bounds drawn in
                return self._scalar("integer", shape)
            except SchemaError:
                raise SchemaError("multipleOf cannot be enforced on integers that all lie past 2**53") from None
        pattern = integer_pattern(shape)
        return pattern and self.lark.define("INTEGER", regex(pattern))

    def _object(self, shape: Shape) -> str | None:
        def member(key: str, schema: Schema) -> str | None:
            value = self.value(schema)
            return value and f"{key} {quoted(self._notation.colon)} {value}"

        members = self.members(shape, member, self._notation.comma, quoted_keys=self._notation.quote is None)
        return members and f'"{{" {members} "}}"'

    def _array(self, shape: Shape) -> str | None:
        at_least, at_most = shape.get("minItems", 0), shape.get("maxItems")
        comma, listed = quoted(self._notation.comma), max(1, len(shape.get("prefixItems", ())))
        items = []
        for index in range(listed + 1 if at_most is None else min(listed + 1, at_most)):
            if (item := self.value(shapes.item(shape, index))) is None:
                at_most = index
                break
            items.append(item if index == 0 else f"{comma} {item}")
        if at_most is not None and at_most < at_least:
            return None
        rest = ""
        if len(items) > listed:
            rest = f"({items.pop()}){{{max(0, at_least - listed)},{'' if at_most is None else at_most - listed}}}"
        for index, item in reversed(list(enumerate(items))):
            rest = self.lark.define("items", f"({item} {rest}){'' if index < at_least else '?'}")
        return f'"[" {rest} "]"'
