"""Decodes one token at a time, in whole characters, at a constant cost per token."""

from collections.abc import Callable, Mapping, Sequence

from engine.text.tokenizer import Tokenizer

NO_TEXTS: Mapping[int, str] = {}
_INCOMPLETE = "\ufffd"
_MAX_PENDING = 16
_MAX_CHARACTER_TOKENS = 4


class Detokenizer:
    """A token's text depends on those before it, so each is decoded after a few of them."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], is_shown: Callable[[int], bool]) -> None:
        self._decode = tokenizer.decode
        self._is_shown = is_shown
        self._pending: list[int] = []
        continues_text = any(map(tokenizer.has_text, prompt))
        self._context, self._context_text = (tokenizer.plain_word, tokenizer.plain_text) if continues_text else ([], "")
        self._tokenizer = tokenizer
        # After whole characters, most tokenizers give a token one text. Pushing one of these changes nothing here.
        self.ready_texts = tokenizer.whole_texts if continues_text and tokenizer.decodes_by_token else NO_TEXTS

    def push(self, token: int) -> str:
        if (text := self.ready_texts.get(token)) is not None:
            return text
        if not self._is_shown(token):
            return ""
        tokenizer, follows_whole_text, self.ready_texts = self._tokenizer, self.ready_texts is not NO_TEXTS, NO_TEXTS
        if follows_whole_text:  # so any other will do for a context
            self._context, self._context_text = tokenizer.plain_word, tokenizer.plain_text
        self._pending.append(token)
        text = self._pending_text()
        if not text.endswith(_INCOMPLETE):
            self._context, self._context_text = self._pending, self._decode(self._pending)
            if text and tokenizer.decodes_by_token and not self._context_text.endswith(_INCOMPLETE):
                self.ready_texts = tokenizer.whole_texts
                if follows_whole_text and tokenizer.has_text(token):
                    tokenizer.whole_texts[token] = text
        elif len(self._pending) < _MAX_PENDING:
            return ""
        else:
            # A long run that never ends on a whole character: only the last can still change.
            self._context = self._pending[-_MAX_CHARACTER_TOKENS:]
            self._context_text, text = self._decode(self._context)[:-1], text[:-1]
        self._pending = []
        return text

    def flush(self) -> str:
        """What is left at the end: an incomplete character, as U+FFFD."""
        return self._pending_text() if self._pending else ""

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # SentencePiece voids a whole run of byte tokens for one bad byte, context included.
        return self._decode(self._pending)
