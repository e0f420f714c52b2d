"""JSON schemas as generators write them, turned into grammars for llguidance."""

from engine.schemas.document import Document
from engine.schemas.grammar import Notation, ValueGrammar, schema_grammar
from engine.schemas.lark import Lark
from engine.schemas.subschemas import Schema, SchemaError, Shape

__all__ = ["Document", "Lark", "Notation", "Schema", "SchemaError", "Shape", "ValueGrammar", "schema_grammar"]
