"""Keeps an answer inside a JSON schema or a grammar, through llguidance."""

import functools
from typing import Any

from engine.errors import InvalidRequestError
from engine.params import SamplingParams
from engine.text.tokenizer import Tokenizer

CACHED_GRAMMARS = 32
MAX_ERROR_CHARACTERS = 400
# Given free whitespace, a weak model fills its whole budget with it. A schema's `x-guidance` overrides this.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Guide:
    """One request's place in its grammar."""

    def __init__(self, matcher: Any, mask: bytes) -> None:
        self._matcher = matcher
        self.mask = mask  # a bit for each token that may come next

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def observe(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.mask = self._matcher.compute_bitmask()[: len(self.mask)]
        if self._matcher.is_error():
            raise ValueError(f"the grammar cannot be followed further: {_brief_error(self._matcher)}")


class Grammars:
    """Compiling releases the GIL, so on another thread it does not hold up the batch."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._mask_bytes = -(-vocab_size // 32) * 4  # a tokenizer can have more tokens than its model
        self._compile = functools.lru_cache(CACHED_GRAMMARS)(functools.partial(_compile, tokenizer))

    def guide(self, params: SamplingParams) -> Guide:
        field = "grammar" if params.json_schema is None else "json_schema"
        matcher, mask = self._compile(field, getattr(params, field))
        return Guide(matcher.deep_copy(), mask[: self._mask_bytes])


def _compile(tokenizer: Tokenizer, field: str, source: str) -> tuple[Any, bytes]:
    from llguidance import LLMatcher, LLParserLimits

    if (vocabulary := tokenizer.vocabulary()) is None:
        raise InvalidRequestError(field, "cannot apply: it needs a byte-level or SentencePiece tokenizer.json")
    try:
        is_schema = field == "json_schema"
        grammar = LLMatcher.grammar_from_json_schema(source, defaults=JSON_LAYOUT) if is_schema else source
    except ValueError as error:
        raise InvalidRequestError(field, f"cannot be used: {error}") from None
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise InvalidRequestError(field, f"cannot be used: {_brief_error(matcher)}")
    return matcher, mask


def _brief_error(matcher: Any) -> str:
    return " ".join(matcher.get_error().split())[:MAX_ERROR_CHARACTERS]
