"""A model's two formats, and which of their markers are tokens of its tokenizer."""

import re
from collections.abc import Sequence

from engine.chat.formats import TOOL_FORMATS, ReasoningFormat, ThoughtTags, ToolFormat, has_channels
from engine.text.tokenizer import Tokenizer


class Dialect:
    def __init__(self, tokenizer: Tokenizer, tool_format: ToolFormat, reasoning_format: ReasoningFormat | None) -> None:
        self.tokenizer = tokenizer
        self.tool_format = tool_format
        self.reasoning_format = reasoning_format
        # Whether a call is a message of its own, which it is not if the tool format was overridden.
        self.has_call_messages = any(tool_format is TOOL_FORMATS[name] for name in filter(has_channels, TOOL_FORMATS))
        self.added_tokens: dict[str, int] = tokenizer.pretrained.get_added_vocab()
        self.call_markers = self._tokens_in(tool_format.literals)
        self.thought_markers = self._tokens_in(reasoning_format.literals if reasoning_format else [])
        # An assistant's earlier content may hold these, as the model wrote them. None of them ends a turn.
        self.content_markers = self.call_markers | (
            self.thought_markers if isinstance(reasoning_format, ThoughtTags) else {}
        )
        self._markers = self.call_markers | self.thought_markers | self._tokens_in([tool_format.hidden_opener or ""])

    def split(self, text: str) -> list[str | int]:
        """Into plain text and the ids of the tokens that llguidance keeps apart from text."""
        vocabulary = self.tokenizer.vocabulary()
        apart = {
            marker: token
            for marker, token in self._markers.items()
            if vocabulary and vocabulary.is_special_token(token)
        }
        pattern = "|".join(map(re.escape, sorted(apart, key=len, reverse=True))) or "(?!)"
        return [apart.get(part, part) for part in re.split(f"({pattern})", text) if part]

    def _tokens_in(self, literals: Sequence[str]) -> dict[str, int]:
        text = "\0".join(literals)
        return {marker: token for marker, token in self.added_tokens.items() if marker in text and marker.strip()}
