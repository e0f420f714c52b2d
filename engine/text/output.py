"""A request's generated text. Streams and results are both made of these pieces, so they agree."""

from collections.abc import Callable, Mapping

from engine.params import SamplingParams
from engine.text.detokenizer import NO_TEXTS, Detokenizer
from engine.text.stop_strings import StopStrings
from engine.text.tokenizer import Tokenizer


def shown_in_text(tokenizer: Tokenizer, params: SamplingParams) -> Callable[[int], bool]:
    """Says of a token whether it shows in this request's text."""
    if not params.skip_special_tokens:
        return lambda token: token < tokenizer.size
    if visible := params.visible_token_ids:
        return lambda token: tokenizer.has_text(token) or token in visible
    return tokenizer.has_text


class OutputText:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams) -> None:
        self.tokenizer = tokenizer
        self.stopped = False
        self._is_shown = shown_in_text(tokenizer, params)
        self._detokenizer = Detokenizer(tokenizer, prompt, self._is_shown)
        self._keep_stop = params.detokenize_stop_sequence
        self._stops = StopStrings(params.stop_words, self._keep_stop) if params.stop_words else None

    @property
    def ready_texts(self) -> Mapping[int, str]:
        """Tokens that a caller need not push, unless they end the text, and what `push` would return for each."""
        return self._detokenizer.ready_texts if self._stops is None else NO_TEXTS

    def push(self, token: int, *, may_stop: bool, is_last: bool, is_stop_token: bool) -> str:
        """Returns the text that this token releases."""
        if is_stop_token:
            text = self._detokenizer.flush() + (self.tokenizer.token_text(token) if self._keep_stop else "")
        else:
            text = self._detokenizer.push(token)
            if is_last:
                text += self._detokenizer.flush()
        if self._stops is None:
            return text
        text = self._stops.push(text, may_stop)
        if not (is_stop_token or self._stops.found or self._is_shown(token)):
            text += self._stops.push_hidden(self.tokenizer.token_text(token), may_stop)
        self.stopped = self._stops.found
        return text + self._stops.flush() if is_last or is_stop_token else text
