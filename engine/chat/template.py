"""Turns a conversation and its tools into a prompt, whatever the model's chat template knows of tools."""

import json
from functools import cached_property
from typing import Any, get_args

from engine.chat.arguments import TaggedArguments
from engine.chat.conversation import (
    RESULT_CLOSE,
    RESULT_OPEN,
    adapted_to_template,
    with_printable_schemas,
    without_system_role,
)
from engine.chat.dialect import Dialect
from engine.chat.formats import REASONING_FORMATS, TOOL_FORMATS, Channels, ThoughtTags, check_formats
from engine.chat.parser import Thinking
from engine.chat.prompt import ChatPrompt
from engine.chat.recognition import ToolSupport, recognise_reasoning, recognise_tools
from engine.chat.request import REASONING_KEYS, ChatRequest, Effort
from engine.errors import InvalidRequestError, PromptTooLongError, describe
from engine.execution.prepare import MAX_CHARACTERS_PER_TOKEN
from engine.schemas.limits import time_limit
from engine.text.chat_template import JinjaTemplate, Json
from engine.text.lazy_tokenizer import template_arguments
from engine.text.tokenizer import Tokenizer

EFFORTS = get_args(Effort)


class ChatTemplate:
    """Safe to share between threads. The formats are "auto", or names from `engine.chat.formats`."""

    def __init__(
        self, tokenizer: Tokenizer, max_seq_len: int, tool_format: str = "auto", reasoning_format: str = "auto"
    ) -> None:
        self.tokenizer = tokenizer
        self._max_characters = MAX_CHARACTERS_PER_TOKEN * max_seq_len
        self._wanted_tools, self._wanted_reasoning = check_formats(tool_format, reasoning_format)

    @property
    def description(self) -> str | None:
        """None if the model has no chat template."""
        if getattr(self.tokenizer.pretrained, "chat_template", None) is None:
            return None
        note = "" if self._support.is_own_format else " (explained in the prompt)"
        return f"tools: {self.tool_format}{note}, reasoning: {self.reasoning_format}"

    @property
    def tool_format(self) -> str:
        return self._support.format_name

    @cached_property
    def reasoning_format(self) -> str:
        if (wanted := check_formats(self.tool_format, self._wanted_reasoning)[1]) != "auto":
            return wanted
        return recognise_reasoning(self._jinja, self.tokenizer.pretrained.get_added_vocab()) or "none"

    def prepare(self, request: ChatRequest) -> ChatPrompt:
        """Releases the GIL only while it tokenizes, so run it off an event loop."""
        options = self._options(request)
        self._check_size("messages", [request.messages, options])
        messages, tools = request.plain_messages(), request.callable_tools()
        functions = [tool.function for tool in tools]
        self._check_size("tools", functions)
        guard = self._jinja.control_tokens.guard
        guarded = [self._guarded(message, index) for index, message in enumerate(messages)]
        guarded, definitions = adapted_to_template(guarded, guard(functions), self._support)
        options = guard(options) | {"tools": definitions}
        if self._jinja.content_form("system") is None:
            guarded = without_system_role(guarded)
        render = self._continued if request.continue_final_message else self._answered
        try:
            text, thinking = render(guarded, options)
        except InvalidRequestError:
            if (printable := with_printable_schemas(definitions)) == definitions:
                raise
            text, thinking = render(guarded, options | {"tools": printable})
        if isinstance(self._dialect.tool_format.arguments, TaggedArguments):
            with time_limit():  # now, as the parser that needs them may run on an event loop
                for tool in tools:
                    tool.read_types()
        return ChatPrompt(self._jinja.encode(text), request, tools, self._dialect, thinking)

    @cached_property
    def _jinja(self) -> JinjaTemplate:
        if getattr(self.tokenizer.pretrained, "chat_template", None) is None:
            raise InvalidRequestError("messages", "cannot be used: this model has no chat template")
        literals = [
            each for layout in (*TOOL_FORMATS.values(), *REASONING_FORMATS.values()) for each in layout.literals
        ]
        return JinjaTemplate(self.tokenizer.pretrained, other_text="".join([RESULT_OPEN, RESULT_CLOSE, *literals]))

    @cached_property
    def _support(self) -> ToolSupport:
        return recognise_tools(self._jinja, self.tokenizer.pretrained.get_added_vocab(), self._wanted_tools)

    @cached_property
    def _dialect(self) -> Dialect:
        reasoning = REASONING_FORMATS.get(self.reasoning_format)
        return Dialect(self.tokenizer, TOOL_FORMATS[self.tool_format], reasoning)

    def _check_size(self, field: str, value: Any) -> None:
        """Refuses, without tokenizing it, what cannot fit in the context."""
        try:
            text = json.dumps(value, ensure_ascii=False, default=_as_dict)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(field, f"must hold only what JSON can: {describe(error)}") from None
        if len(text) > self._max_characters:
            problem = f"is too long: it has {len(text)} characters, and the limit is {self._max_characters}"
            raise PromptTooLongError(field, problem)

    def _guarded(self, message: Json, index: int) -> Json:
        role, guard = message["role"], self._jinja.control_tokens.guard
        if role not in ("system", "user", "assistant", "tool") and self._jinja.content_form(guard(role)) is None:
            raise InvalidRequestError(
                f"messages[{index}].role", f"is {role!r:.60}, which the chat template does not know"
            )
        if role != "assistant":
            return guard(message)
        return guard(message) | {"content": guard(message["content"], keep=self._dialect.content_markers)}

    def _options(self, request: ChatRequest) -> Json:
        variables = dict(request.chat_template_kwargs or {})
        if variables and self.tokenizer.pretrained is not None:
            # These would steer transformers, not the template: `chat_template` would run the client's own.
            reserved = template_arguments(self.tokenizer.pretrained) - {"documents"}
            if clashes := variables.keys() & {*reserved, "messages", "self", "conversations"}:
                raise InvalidRequestError(f"chat_template_kwargs.{min(clashes)}", "is not a template variable")
        if request.continue_final_message and request.add_generation_prompt:
            raise InvalidRequestError("continue_final_message", "cannot be set with add_generation_prompt")
        options: Json = {"add_generation_prompt": request.add_generation_prompt is not False}
        if (effort := request.reasoning_effort) is not None:
            if effort not in EFFORTS:
                raise InvalidRequestError("reasoning_effort", f"must be one of {', '.join(EFFORTS)}")
            options |= self._effort_options[effort]
        return options | variables

    @cached_property
    def _effort_options(self) -> dict[str, Json]:
        """A template that knows only some efforts gets the nearest, and the greater of two."""
        # DeepSeek's switch has a name that other templates use for a message's thought.
        names = ["enable_thinking", *(["thinking"] if " thinking is defined" in self._jinja.source else [])]

        def options(effort: str, level: str | None) -> Json:
            switches = dict.fromkeys(names, effort != "none")
            return switches | {"reasoning_effort": level} if level else switches

        def nearest(effort: str) -> Json:
            levels = sorted(EFFORTS[:0:-1], key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))
            tried = (options(effort, level) for level in (["none", *levels] if effort == "none" else levels))
            user = [{"role": "user", "content": "?"}]
            working = (each for each in tried if self._jinja.probe(user, add_generation_prompt=True, **each))
            return next(working, options(effort, None))

        return {effort: nearest(effort) for effort in EFFORTS}

    def _thinking_after(self, prompt: str) -> Thinking:
        reasoning, tail = self._dialect.reasoning_format, prompt.rstrip()
        if reasoning is None:
            return Thinking.NEVER
        if isinstance(reasoning, Channels):
            opened, closed = reasoning.thought_header, reasoning.answer_header
        else:
            opened, closed = reasoning.open, reasoning.close
        return Thinking.OPEN if tail.endswith(opened) else Thinking.NEVER if tail.endswith(closed) else Thinking.MAYBE

    def _answered(self, messages: list[Json], options: Json) -> tuple[str, Thinking]:
        text = self._jinja.render(messages, **options)
        return text, self._thinking_after(text)

    def _continued(self, messages: list[Json], options: Json) -> tuple[str, Thinking]:
        """The prompt ends inside the last message: in its thought, if it has that and no content."""
        *earlier, last = messages
        content, thought = last["content"], last.get(REASONING_KEYS[0], "")
        reasoning = self._dialect.reasoning_format
        in_thought = bool(thought) and not content and reasoning is not None
        try:
            key = REASONING_KEYS[0] if in_thought else "content"
            text = self._jinja.render(
                messages, **options | {"add_generation_prompt": False, "continue_final_message": key}
            )
        except InvalidRequestError:
            # Many templates drop or respace a thought, and transformers then cannot find the message's end.
            if reasoning is None or last["role"] != "assistant" or not earlier:
                raise
            text = self._jinja.render(earlier, **options)
            opener = reasoning.open if isinstance(reasoning, ThoughtTags) else reasoning.thought_header
            written = opener + thought if in_thought else content
            if self._thinking_after(text) is Thinking.OPEN and written.lstrip().startswith(opener):
                text = text.rstrip().removesuffix(opener)
            text += written
        if in_thought:
            return text, Thinking.OPEN
        if isinstance(reasoning, ThoughtTags) and content.rfind(reasoning.open) > content.rfind(reasoning.close):
            return text, Thinking.OPEN
        before = self._thinking_after(text.rstrip().removesuffix(content.strip()))
        is_closed = isinstance(reasoning, ThoughtTags) and reasoning.close in content
        return text, before if not content.strip() or (before is Thinking.OPEN and not is_closed) else Thinking.NEVER


def _as_dict(value: Any) -> Json:
    """Messages may be the objects that a client library returned."""
    return value.model_dump() if hasattr(value, "model_dump") else dict(value)
