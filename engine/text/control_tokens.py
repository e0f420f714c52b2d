"""Keeps a control token that a user spells out, such as `<|im_end|>`, from becoming that token in the prompt."""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import tokenizers


class ControlTokens:
    """`guard` puts each spelled-out token between two secret numbers, and `encode` takes them out again.

    Digits pass unchanged through whatever a template does to a string, and no character has to be reserved.
    """

    def __init__(self, pretrained: Any, tokens: Iterable[str]) -> None:
        self._pretrained = pretrained
        self._open, self._close = (f"{digit}{secrets.randbelow(10**30):030}" for digit in "12")
        longest_first = sorted(tokens, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._marks = re.compile(f"{self._open}({self._pattern.pattern}){self._close}|{self._open}|{self._close}")
        self._newline = self._ids("\n")
        self._spellings: dict[str, list[int]] = {}

    def guard(self, value: Any, keep: Collection[str] = ()) -> Any:
        """A copy, with every string guarded at any depth, keys too. The tokens in `keep` stay tokens."""
        if isinstance(value, str):
            return self._pattern.sub(lambda found: self._guarded(found[0], keep), value)
        if isinstance(value, Mapping):
            return {self.guard(key, keep): self.guard(item, keep) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guard(item, keep) for item in value]
        return self.guard(value.model_dump(), keep) if hasattr(value, "model_dump") else value

    def unguard(self, text: str) -> str:
        return text.replace(self._open, "").replace(self._close, "")

    def encode(self, guarded: str) -> list[int]:
        # A mark that a template has parted from its token still divides the text, so no token can form across it.
        first, *rest = self._marks.split(guarded)
        tokens = self._ids(first)
        for token, text in zip(rest[::2], rest[1::2], strict=True):
            tokens += self._spelling(token) if token else []
            tokens += self._after_newline(text, self._ids) if text else []
        return tokens

    def _guarded(self, token: str, keep: Collection[str]) -> str:
        return token if token in keep else self._open + token + self._close

    def _ids(self, text: str) -> list[int]:
        return self._pretrained.encode(text, add_special_tokens=False, verbose=False)

    def _after_newline(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """SentencePiece adds a space to the start of a text, which a later piece must not get."""
        ids = encode("\n" + text)
        return ids[len(self._newline) :] if ids[: len(self._newline)] == self._newline else encode(text)

    def _spelling(self, token: str) -> list[int]:
        if token not in self._spellings:
            ids = self._after_newline(token, self._plain_ids)
            if self._pretrained.get_added_vocab()[token] in ids:
                raise ValueError(f"the tokenizer cannot spell {token} without making it that token")
            self._spellings[token] = ids
        return self._spellings[token]

    def _plain_ids(self, text: str) -> list[int]:
        if not self._pretrained.is_fast:
            return self._pretrained.encode(text, add_special_tokens=False, split_special_tokens=True)
        backend = self._pretrained.backend_tokenizer
        plain = tokenizers.Tokenizer(backend.model)  # shares the vocabulary, and has no added tokens
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        return plain.encode(text).ids
