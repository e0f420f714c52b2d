"""Runs a checkpoint's Jinja chat template, with each message's content in the form that the template reads."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from engine.errors import InvalidRequestError, describe
from engine.text.control_tokens import ControlTokens

Json = dict[str, Any]
ContentForm = Literal["string", "parts"]

_FORMS: list[ContentForm] = ["string", "parts"]
_PROBE = "probe7text"
_CACHED_ROLES = 32


class JinjaTemplate:
    def __init__(self, pretrained: Any, template: str | None = None, other_text: str = "") -> None:
        """Control tokens are the special ones, and the added ones in the template or in `other_text`."""
        self._pretrained = pretrained
        self._template = template
        source = template or pretrained.chat_template or ""
        self.source: str = "\n".join(source.values()) if isinstance(source, Mapping) else source
        listed = getattr(pretrained, "chat_control_tokens", None) or ()
        self.control_tokens = ControlTokens(
            pretrained,
            (
                token.content
                for token in pretrained.added_tokens_decoder.values()
                if token.special or token.content in listed or _is_marker_in(token.content, self.source + other_text)
            ),
        )
        self.content_form = functools.lru_cache(_CACHED_ROLES)(self._content_form)

    def render(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        """Guards nothing: pass the inputs through `control_tokens.guard`, and the result to its `encode`."""
        try:
            return self._run([self._in_form(message) for message in messages], **options)
        except Exception as error:  # a template can raise anything
            raise self._refusal(error) from error

    def encode(self, text: str) -> list[int]:
        try:
            return self.control_tokens.encode(text)
        except (ValueError, TypeError) as error:  # half a surrogate pair, say
            raise self._refusal(error) from error

    def probe(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        """Empty if the template refuses the conversation."""
        try:
            return self.render(messages, **options)
        except InvalidRequestError:
            return ""

    def _refusal(self, error: Exception) -> InvalidRequestError:
        problem = self.control_tokens.unguard(describe(error))
        return InvalidRequestError("messages", f"do not fit the chat template: {problem}")

    def _run(self, messages: list[Json], **options: Any) -> str:
        return self._pretrained.apply_chat_template(messages, chat_template=self._template, tokenize=False, **options)

    def _in_form(self, message: Mapping[str, Any]) -> Json:
        content = message.get("content")
        if isinstance(content, str) and self.content_form(message["role"]) == "parts":
            return {**message, "content": [{"type": "text", "text": content}]}
        is_text_parts = isinstance(content, list) and all(
            isinstance(part, Mapping) and "text" in part for part in content
        )
        if is_text_parts and self.content_form(message["role"]) == "string" and not self._reads_both_forms:
            return {**message, "content": "\n".join(part["text"] for part in message["content"])}
        return dict(message)

    @functools.cached_property
    def _reads_both_forms(self) -> bool:
        try:
            string, parts = (self._run([{"role": "user", "content": _content(_PROBE, form)}]) for form in _FORMS)
        except Exception:
            return False
        return string == parts

    def _content_form(self, role: str) -> ContentForm | None:
        """None if the template drops or refuses messages of this role."""
        for form in _FORMS:
            user_form = form if role == "user" else self.content_form("user")
            user = {"role": "user", "content": _content("?", user_form)}
            message = {"role": role, "content": _content(_PROBE, form)}
            conversations = {"user": [[message]], "system": [[message, user]]}.get(role, [[user, message], [message]])
            if role == "tool":
                call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
                caller: Json = {
                    "role": "assistant",
                    "content": _content("", self.content_form("assistant")),
                    "tool_calls": [call],
                }
                conversations.insert(0, [user, caller, message | {"tool_call_id": call["id"]}])
            if any(self._shows_probe(conversation) for conversation in conversations):
                return form
        return None

    def _shows_probe(self, messages: list[Json]) -> bool:
        try:
            return _PROBE in self._run(messages)
        except Exception:
            return False


def _is_marker_in(token: str, text: str) -> bool:
    """Some tokenizers add ordinary words, whitespace and punctuation as tokens too."""
    return token in text and len(token) > 2 and token.startswith(("<", "[", "\uff5c"))


def _content(text: str, form: ContentForm | None) -> str | list[Json]:
    return [{"type": "text", "text": text}] if form == "parts" else text
