"""Turns a text or a pair into the tokens that sentence-transformers would give the model."""

from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import tokenizers
from tokenizers import normalizers

from engine.errors import InvalidRequestError, ModelLoadError, PromptTooLongError
from engine.pooling.params import PoolingParams

CACHED_QUERIES = 8


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]  # which text of a pair each belongs to


class _Piece(NamedTuple):
    """Of the tokenizer's template: a special token, or the place of one of the texts."""

    text: int | None
    token: int
    type: int


class TextEncoder:
    """Cuts and joins by itself. The library would also build every overflowing part, and every pair of those."""

    def __init__(self, pretrained: Any, texts: int, lower_case: bool) -> None:
        """Each input has that many `texts`."""
        if pretrained is None or not pretrained.is_fast:
            raise ModelLoadError("an embedding model or a cross-encoder needs a tokenizer.json, or a vocab.txt")
        self._backend = backend = tokenizers.Tokenizer.from_str(pretrained.backend_tokenizer.to_str())
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = pretrained.backend_tokenizer.encode_special_tokens
        if lower_case:
            stages = [normalizers.Lowercase(), *([] if backend.normalizer is None else [backend.normalizer])]
            backend.normalizer = normalizers.Sequence(stages)
        self._side: str = pretrained.truncation_side
        self._special_ids = frozenset(pretrained.all_special_ids)
        self._template = _template(backend, texts, "token_type_ids" in pretrained.model_input_names)
        self.texts_per_input, self.num_special = texts, len(self._template) - texts
        self._repeated = lru_cache(CACHED_QUERIES)(self._ids)

    def encode(self, texts: list[str], limit: int, params: PoolingParams) -> Tokens:
        parts = [*map(self._repeated, texts[:-1]), self._ids(texts[-1])]
        side = params.truncation_side or self._side
        parts[-1] = _cut(parts[-1], params.max_document_tokens or len(parts[-1]), side)
        if (length := sum(map(len, parts)) + self.num_special) > limit:
            if not params.truncate:
                raise too_long(length, limit)
            shares = _shares(list(map(len, parts)), limit - self.num_special)
            parts = [_cut(part, share, side) for part, share in zip(parts, shares, strict=True)]
        return self._join(parts)

    def prompt_length(self, prompt: str) -> int:
        """How many of a text's first tokens are taken for its prompt's."""
        ids = self._join([self._repeated(prompt)] * self.texts_per_input).ids
        return len(ids) - (bool(ids) and ids[-1] in self._special_ids)

    def _ids(self, text: str) -> list[int]:
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids  # this form releases the GIL

    def _join(self, parts: list[list[int]]) -> Tokens:
        tokens = Tokens([], [])
        for piece in self._template:
            ids = [piece.token] if piece.text is None else parts[piece.text]
            tokens.ids.extend(ids)
            tokens.types.extend([piece.type] * len(ids))
        return tokens


def too_long(length: int, limit: int) -> InvalidRequestError:
    return PromptTooLongError("input", f"is too long: it has {length} tokens, and the limit is {limit}")


def _template(backend: tokenizers.Tokenizer, texts: int, has_types: bool) -> list[_Piece]:
    """Learned from an example, whatever kind of post-processor the tokenizer has."""
    parts = [backend.encode("a" * (1 + index), add_special_tokens=False) for index in range(texts)]
    example = backend.post_process(parts[0], parts[1] if texts > 1 else None)
    rows = zip(example.special_tokens_mask, example.ids, example.type_ids, strict=True)
    template: list[_Piece] = []
    places = iter([index for index, part in enumerate(parts) for _ in part.ids])
    for text, group in groupby(rows, lambda row: None if row[0] else next(places)):
        pieces = [_Piece(text, token, kind if has_types else 0) for _, token, kind in group]
        template += pieces if text is None else pieces[:1]
    return template


def _shares(lengths: list[int], room: int) -> list[int]:
    """The longer text of a pair is cut first, and keeps the odd token."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


def _cut(ids: list[int], length: int, side: str) -> list[int]:
    return ids[:length] if side == "right" else ids[max(0, len(ids) - length) :]
