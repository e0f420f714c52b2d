"""Splits a reply into reasoning, content and tool calls, as it arrives."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from engine.chat.arriving_text import ArrivingText, MalformedError, Step, TextEndedError
from engine.chat.calls import CallLog, CallPiece, CallReader
from engine.chat.formats import Channels, ReasoningFormat, ThoughtTags, ToolFormat
from engine.chat.tools import Tool
from engine.result import StreamOutput
from engine.text.tokenizer import Tokenizer

MAX_BROKEN_CALLS = 32  # each may have been read to the end of the text, and is then read again
_HEADER_START = re.compile(r"\s*(<\||to(=|$))")


class Thinking(Enum):
    """Where a reply starts."""

    NEVER = auto()  # the model does not think, or the prompt has closed its thought
    MAYBE = auto()  # the model may open a thought
    OPEN = auto()  # inside a thought


@dataclass
class ReplyDelta:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class ReplyParser:
    """How a reply is cut up changes neither its reasoning, its content nor its whole calls.

    What only looks like a call, or calls no tool of ours, is content. If pieces of such a call went out before it
    turned out to be broken, its arguments are left unfinished, so that no client can run it.
    """

    def __init__(
        self,
        tool_format: ToolFormat,
        reasoning_format: ReasoningFormat | None,
        tools: Mapping[str, Tool],
        thinking: Thinking,
        *,
        continues: bool = False,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self.thought_end = 0  # how many characters of the reply were thinking
        self._format = tool_format
        self._tools = tools
        self._text = ArrivingText()
        self._log = CallLog()
        self._reader = CallReader(self._text, tool_format, tools, self._log)
        self._new = ReplyDelta()
        self._is_cut_short = False
        self._first_word_tokenizer = None if continues else tokenizer  # until a token with text has come
        self._has_word_space = False
        self._steps: Step[None] | None
        if isinstance(reasoning_format, Channels):
            self._steps = self._read_messages(reasoning_format, thinking)
        else:
            self._steps = self._read_reply(reasoning_format, thinking, continues)

    @property
    def made_whole_calls(self) -> bool:
        return self._log.whole > 0

    def read(self, output: StreamOutput) -> ReplyDelta:
        """`feed`, less the space with which SentencePiece marks the start of the reply's first word."""
        if (tokenizer := self._first_word_tokenizer) is not None:
            for token in filter(tokenizer.has_text, output.tokens):
                self._has_word_space, self._first_word_tokenizer = tokenizer.drops_leading_space(token), None
                break
        text = output.text
        if text and self._has_word_space:
            text, self._has_word_space = text.removeprefix(" "), False
        return self.feed(text, output.result.finish_reason if output.result else None)

    def feed(self, text: str, finish_reason: str | None = None) -> ReplyDelta:
        """Returns what has become certain since the previous call. The last text comes with its `finish_reason`."""
        if self._steps is None:
            return ReplyDelta(content=text)
        self._text.unread += text
        self._text.ended = finish_reason is not None
        self._is_cut_short = finish_reason not in (None, "stop")
        try:
            next(self._steps)
        except StopIteration:
            self._steps = None
        new, self._new = self._new, ReplyDelta()
        new.calls = self._log.take_pieces()
        return new

    def _read_reply(self, tags: ThoughtTags | None, thinking: Thinking, continues: bool) -> Step[None]:
        text = self._text
        if tags is not None and thinking is not Thinking.NEVER:
            is_resumed = continues and thinking is Thinking.OPEN
            # Some models open their thought again after a prompt that has opened it.
            if (not is_resumed and (yield from text.take(tags.open))) or thinking is Thinking.OPEN:
                if not is_resumed:
                    yield from text.skip_space()
                yield from self._read_thought(tags.close)
                self.thought_end = text.position
                yield from text.skip_space()
        if self._tools:
            yield from self._read_answer(ends=())
        self._add_content(text.unread)

    def _read_thought(self, close: str) -> Step[None]:
        """A call in a thought is a draft, unless the model stops without closing the thought."""
        text = self._text
        triggers, drafts = self._format.triggers if self._tools else [], CallLog()
        while (marker := (yield from text.copy_until([close, *triggers], self._add_reasoning))) in triggers:
            start = text.position
            if (yield from CallReader(text, self._format, self._tools, drafts).has_call()):
                is_closed = yield from text.copy_until([close], lambda piece: None)
                text.rewind(start)
                if not is_closed and not self._is_cut_short:
                    return
                triggers = []
            else:
                text.rewind(start)
                self._add_reasoning((yield from text.skip_space()) + text.consume(len(marker)))
                triggers = triggers if drafts.broken < MAX_BROKEN_CALLS else []
        yield from text.take(close)

    def _read_answer(self, ends: Sequence[str]) -> Step[None]:
        """Stops ahead of any of `ends`."""
        text, triggers = self._text, self._format.triggers if self._tools else []
        if self._tools and not triggers and self._format.arguments_key:
            yield from self._read_calls()
        while True:
            # After a broken call, the calls that shared its opener can still be found.
            starts = [*triggers, *self._reader.restarts] if self._log.broken else triggers
            starts = starts if self._log.broken < MAX_BROKEN_CALLS else []
            if (marker := (yield from text.copy_until([*starts, *ends], self._add_content))) not in starts:
                return
            if not (yield from self._read_calls()):
                self._add_content((yield from text.skip_space()) + text.consume(len(marker)))

    def _read_calls(self) -> Step[bool]:
        """False, with nothing consumed, if no call is next."""
        text, start = self._text, self._text.position
        yield from self._reader.take_opener()
        if not (yield from self._try(self._reader.read_call())):
            text.rewind(start)
            return False
        while not (yield from self._reader.take_closer()):
            yield from text.take(self._format.separator or "")
            if not (yield from self._try(self._reader.read_call())):
                break
        yield from text.skip_space()
        return True

    def _try(self, call: Step[None]) -> Step[bool]:
        start = self._text.position
        try:
            yield from call
        except MalformedError as error:
            if isinstance(error, TextEndedError) and self._is_cut_short and self._log.is_open:
                self._log.leave_unfinished()  # as OpenAI does, beside the finish reason "length"
                self._text.consume(len(self._text.unread))
                return True
            self._log.withdraw()
            self._text.rewind(start)
            return False
        return True

    def _read_messages(self, channels: Channels, thinking: Thinking) -> Step[None]:
        text = self._text
        header = {Thinking.OPEN: channels.thought_header, Thinking.NEVER: channels.answer_header}.get(thinking)
        has_thought = False
        while header is not None or (yield from text.next_character()):
            if header is None:
                yield from text.take(channels.start)
                header = yield from self._read_header(channels)
            recipient = channels.recipient_pattern and re.search(channels.recipient_pattern, header)
            if recipient:
                if not (yield from self._try(self._reader.read_arguments(recipient[1]))):
                    self._add_content(header)
                yield from text.copy_until(channels.ends, self._add_content)
            elif re.search(channels.thought_pattern, header):
                self._add_reasoning("\n\n" if has_thought else "")
                text.consume(len((yield from text.copy_until(channels.ends, self._add_reasoning, strip=False))))
                self.thought_end, has_thought = text.position, True
            else:
                yield from self._read_answer(channels.ends)
            for end in channels.ends:
                yield from text.take(end)
            header = None

    def _read_header(self, channels: Channels) -> Step[str]:
        """Empty, with nothing consumed, if the model wrote text without a header."""
        text, start = self._text, self._text.position
        pieces: list[str] = []
        marker = yield from text.copy_until([*channels.header_ends, *channels.ends], pieces.append, strip=False)
        header = "".join(pieces)
        if marker in channels.header_ends:
            if marker not in self._format.triggers:
                text.consume(len(marker))
            return header + marker
        if marker or not self._is_cut_short or not _HEADER_START.match(header):
            text.rewind(start)
        return ""

    def _add_reasoning(self, text: str) -> None:
        self._new.reasoning += text

    def _add_content(self, text: str) -> None:
        self._new.content += text
