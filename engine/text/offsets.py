"""Where each token starts in a text, in characters."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from engine.text.detokenizer import Detokenizer
from engine.text.lazy_tokenizer import LazyTokenizer
from engine.text.tokenizer import Tokenizer


class Offset(NamedTuple):
    start: int
    lacks_space: bool  # SentencePiece starts a word with a space that the text may not have


class DecodedOffsets:
    """Follows the text that tokens decode to after `prompt`. The tokens of one character all start where it does."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], is_shown: Callable[[int], bool], start: int = 0
    ) -> None:
        self._token_text = tokenizer.token_text
        self._is_shown = is_shown
        self._detokenizer = Detokenizer(tokenizer, prompt, is_shown)
        self._end = start

    def push(self, token: int) -> Offset:
        own, piece, start = self._token_text(token), self._detokenizer.push(token), self._end
        self._end += len(piece)
        if own and piece.endswith(own):  # broken bytes before it are released with it
            return Offset(self._end - len(own), False)
        return Offset(start, own == " " + piece and self._is_shown(token))


def offsets_in(tokenizer: Tokenizer, text: str, tokens: Sequence[int], add_special_tokens: bool) -> list[Offset]:
    """For the tokens that `text` was encoded to. They may not decode to it, as a tokenizer can normalize."""
    if not tokenizer.pretrained.is_fast:  # it keeps no offsets
        return list(map(DecodedOffsets(tokenizer, (), tokenizer.has_text).push, tokens))
    spans = _spans(tokenizer.pretrained, text, add_special_tokens)
    starts, end = [], 0
    for first, last in spans[-len(tokens) :]:
        starts.append(min(first, end) if last else end)  # a span can leave out its space, and an added token has none
        end = max(end, last)
    return [
        Offset(start, own.startswith(" ") and (text[start : start + 1] != " " or text[start:stop] == own[1:]))
        for own, start, stop in zip(map(tokenizer.token_text, tokens), starts, [*starts[1:], end], strict=True)
    ]


def _spans(pretrained: Any, text: str, add_special_tokens: bool) -> list[tuple[int, int]]:
    if isinstance(pretrained, LazyTokenizer):  # calling it would load transformers' tokenizer
        return pretrained.backend_tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].offsets
    encoded = pretrained(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
    return encoded["offset_mapping"]
