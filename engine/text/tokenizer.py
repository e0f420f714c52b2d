"""The checkpoint's own tokenizer, safe to call from several threads."""

import contextlib
import json
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from engine.errors import InvalidRequestError
from engine.text.chat_template import JinjaTemplate

logger = logging.getLogger(__name__)

# Some checkpoints call these special, but they are part of what the model says.
VISIBLE_MARKERS = frozenset(["<think>", "</think>", "<tool_call>", "</tool_call>"])


def _decodes_by_token(decoder: Any) -> bool:
    """Whether a token's text is the same after any whole characters. Other decoders join, trim or drop neighbours."""
    settings = json.loads(decoder.__getstate__()) if decoder is not None else {"type": None}
    steps = settings.get("decoders", [settings])
    kinds = [step["type"] for step in steps]
    if kinds[-1:] == ["Strip"] and steps[-1]["start"] <= 1 and not steps[-1]["stop"]:  # the space that starts a text
        kinds.pop()
    return kinds in (["ByteLevel"], ["Metaspace"], ["Replace", "ByteFallback", "Fuse"])


class Tokenizer:
    """With `None` for a checkpoint that has no tokenizer, prompts are token ids and all text is empty."""

    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        self.special_ids: frozenset[int] = frozenset()
        self.size = 0  # a model's vocabulary is often padded beyond this
        # SentencePiece drops the space that starts a text, so tokens that continue one are decoded after this word.
        self.plain_word: list[int] = []
        self.plain_text = ""
        self.decode: Callable[[list[int]], str] = lambda tokens: ""
        self.decodes_by_token = False
        self.whole_texts: dict[int, str] = {}  # if so: of the tokens met so far that are whole characters
        self._token_texts: dict[int, str] = {}
        self._vocabulary_options: dict[str, Any] = {}
        self._building = threading.Lock()
        self._latest_template: tuple[tuple[str | None, str], JinjaTemplate] | None = None
        if pretrained is None:
            return
        added = pretrained.added_tokens_decoder
        special = {*pretrained.all_special_ids, *(token for token, entry in added.items() if entry.special)}
        self.special_ids = frozenset(special - {token for token in added if added[token].content in VISIBLE_MARKERS})
        self.size = max(pretrained.get_vocab().values()) + 1
        if pretrained.is_fast:  # its wrapper costs ten times the decoding
            self.decode = partial(pretrained.backend_tokenizer.decode, skip_special_tokens=False)
        else:
            self.decode = partial(pretrained.decode, clean_up_tokenization_spaces=False)
        # The first call resets saved padding and truncation, which must not race with other calls.
        self.plain_word = self.encode("a", add_special_tokens=False)
        self.plain_text = self.decode(self.plain_word)
        if pretrained.is_fast and self.plain_text:
            with contextlib.suppress(Exception):  # which is what a decoder that is written in Python raises
                self.decodes_by_token = _decodes_by_token(pretrained.backend_tokenizer.decoder)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Releases the GIL while it works."""
        tokenizer = self._required()
        tokens = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        # Text that a chat template made already starts with BOS.
        doubled = tokens[:2] == [tokenizer.bos_token_id] * 2 and text.startswith(tokenizer.bos_token)
        return tokens[1:] if doubled and add_special_tokens else tokens

    def with_bos(self, tokens: list[int]) -> list[int]:
        bos = getattr(self.pretrained, "bos_token_id", None)
        if bos is None:
            raise InvalidRequestError("add_BOS", "cannot apply: this model has no BOS token")
        return tokens if tokens[0] == bos else [bos, *tokens]

    def spellings(self, word: str) -> list[list[int]]:
        """How the word is tokenized at the start of a text and after a space."""
        forms = dict.fromkeys([word, " " + word.lstrip()] if word.strip() else [word])
        return [ids for form in forms if (ids := self.encode(form, add_special_tokens=False))]

    def has_text(self, token: int) -> bool:
        """Whether the token shows in generated text."""
        return token < self.size and token not in self.special_ids

    def token_text(self, token: int) -> str:
        """What the token adds to a text, with its leading space."""
        if token >= self.size:
            return ""
        if token not in self._token_texts:
            self._token_texts[token] = self.decode([*self.plain_word, token]).removeprefix(self.plain_text)
        return self._token_texts[token]

    def token_names(self, tokens: list[int]) -> list[str]:
        """As the vocabulary spells them."""
        if self.pretrained.is_fast:
            return list(map(self.pretrained.backend_tokenizer.id_to_token, tokens))
        return self.pretrained.convert_ids_to_tokens(tokens)

    def drops_leading_space(self, token: int) -> bool:
        """Whether the token's space only marks the start of a word, and so is no part of a text that it starts."""
        return self.token_text(token).startswith(" ") and self.decode([token]) != self.token_text(token)

    def token_bytes(self, token: int) -> bytes:
        """Unlike a token's text, these can be part of a character."""
        if token < self.size and "\ufffd" in self.token_text(token) and (vocabulary := self.vocabulary()) is not None:
            return vocabulary.decode_bytes([token])
        return self.token_text(token).encode()

    def describe_model(self, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._vocabulary_options = {"n_vocab": max(vocab_size, self.size), "eos_token": list(eos_ids) or None}

    def vocabulary(self) -> Any:
        """llguidance's index of the tokens' bytes, or None if it cannot read this tokenizer.

        The first call holds the GIL for about 0.3 s per 50,000 tokens, so servers make it before they listen.
        """
        with self._building:
            return self._vocabulary

    @cached_property
    def _vocabulary(self) -> Any:
        from llguidance import LLTokenizer

        if self.pretrained is None or not self.pretrained.is_fast:
            return None
        try:
            return LLTokenizer(self.pretrained.backend_tokenizer.to_str(), **self._vocabulary_options)
        except ValueError as error:
            logger.warning("Schemas and grammars are unavailable with this tokenizer: %s", error)
            return None

    def apply_chat_template(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
        """A control token that a message spells out stays text, unless `sanitize_control_tokens=False`."""
        tokenizer = self._required()
        is_list = isinstance(messages, list | tuple) and len(messages) > 0
        if not is_list or not all(isinstance(item, Mapping) and "role" in item for item in messages):
            raise InvalidRequestError("messages", "must be a non-empty list of objects with a role")
        if tokenizer.chat_template is None and "chat_template" not in options:
            raise InvalidRequestError("messages", "cannot be used: this model has no chat template")
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        template = self._template_for(options.pop("chat_template", None), str(tokenizer.chat_template))
        if options.pop("sanitize_control_tokens", True):
            guard = template.control_tokens.guard
            messages = [guard(each, VISIBLE_MARKERS if each["role"] == "assistant" else ()) for each in messages]
            options = guard(options)
        tokens = template.encode(template.render(messages, **options))
        if options.get("truncation") and (limit := options.get("max_length") or tokenizer.model_max_length) < len(
            tokens
        ):
            return tokens[:limit] if tokenizer.truncation_side == "right" else tokens[-limit:]
        return tokens

    def _template_for(self, given: str | None, own: str) -> JinjaTemplate:
        """The latest is kept. A caller may replace the tokenizer's own template at any time."""
        if (latest := self._latest_template) is None or latest[0] != (given, own):
            latest = self._latest_template = (given, own), JinjaTemplate(self.pretrained, given)
        return latest[1]

    def _required(self) -> Any:
        if self.pretrained is None:
            raise InvalidRequestError("prompt", "must be token ids: this checkpoint has no tokenizer")
        return self.pretrained
