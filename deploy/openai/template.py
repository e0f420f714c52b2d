"""Turns a conversation and its tools into a prompt, whatever the model's chat template knows of tools."""

import contextlib
import inspect
import itertools
import json
import re
from collections.abc import Sequence

from deploy.openai.bodies import Conversation, Message, Tool
from deploy.openai.dialect import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN, Dialect, Thinking
from deploy.openai.errors import invalid
from deploy.openai.job import Json
from deploy.openai.strict_json import read_json
from engine import InvalidRequestError
from engine.execution.prepare import MAX_CHARACTERS_PER_TOKEN
from engine.text.tokenizer import Tokenizer

_TOOLS_NOTE = f"""\
You can call these functions:
{{tools}}

To call one, write:
{CALL_OPEN}
{{{{"name": <its name>, "arguments": <its arguments, as a JSON object>}}}}
{CALL_CLOSE}"""
_TAIL_TOKENS = 16


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, max_seq_len: int) -> None:
        self.tokenizer = tokenizer
        self._max_characters = MAX_CHARACTERS_PER_TOKEN * max_seq_len
        native = self._native_dialect()
        self.dialect = native or Dialect.HERMES
        self._knows_tools = native is not None
        self._thinks = (pretrained := tokenizer.pretrained) is not None and (
            THINK_CLOSE in str(pretrained.chat_template) or THINK_CLOSE in pretrained.get_added_vocab()
        )

    def render(self, body: Conversation, tools: Sequence[Tool]) -> list[int]:
        messages = [_as_dict(message) for message in body.messages]
        definitions = [tool.model_dump(exclude_unset=True, exclude={"function": {"strict"}}) for tool in tools]
        options = self._options(body)
        self.check_length("tools", json.dumps(definitions, ensure_ascii=False))
        self.check_length("messages", json.dumps([messages, options], ensure_ascii=False))
        _parse_arguments(messages)
        if not self._knows_tools:
            return self.tokenizer.apply_chat_template(_with_tools_as_text(messages, definitions), **options)
        if self.dialect is Dialect.LLAMA:  # its template refuses two calls in one message
            messages = [each for message in messages for each in _one_per_call(message)]
        return self.tokenizer.apply_chat_template(messages, tools=definitions or None, **options)

    def check_length(self, param: str, text: str) -> None:
        """Refuses, without tokenizing it, what cannot fit in the context."""
        if len(text) > self._max_characters:
            problem = f"is too long: it has {len(text)} characters, and the limit is {self._max_characters}"
            raise invalid(param, problem, "context_length_exceeded")

    def thinking_after(self, prompt: list[int]) -> Thinking:
        if not self._thinks:
            return Thinking.NEVER
        tail = self.tokenizer.decode(prompt[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith(THINK_OPEN):
            return Thinking.OPEN
        return Thinking.NEVER if tail.endswith(THINK_CLOSE) else Thinking.MAYBE

    def _options(self, body: Conversation) -> Json:
        if body.chat_template_kwargs and self.tokenizer.pretrained is not None:
            # These would steer transformers, not the template: `chat_template` would run the client's own.
            reserved = {*inspect.signature(self.tokenizer.pretrained.apply_chat_template).parameters} - {"documents"}
            if clashes := body.chat_template_kwargs.keys() & {*reserved, "messages", "self"}:
                raise invalid(f"chat_template_kwargs.{min(clashes)}", "is not a template variable")
        options: Json = {"continue_final_message": body.continue_final_message}
        if body.add_generation_prompt is not None:
            options["add_generation_prompt"] = body.add_generation_prompt
        if body.reasoning_effort is not None:
            if body.reasoning_effort != "none" and not self._thinks:
                raise invalid("reasoning_effort", "is not supported: this model does not think")
            options |= {"reasoning_effort": body.reasoning_effort, "enable_thinking": body.reasoning_effort != "none"}
        return options | body.chat_template_kwargs

    def _native_dialect(self) -> Dialect | None:
        """Has the template write out a call, and looks at the result. None if it uses neither dialect."""
        parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
        tool = {"type": "function", "function": {"name": "offered", "description": "d", "parameters": parameters}}
        call = {"id": "123456789", "type": "function", "function": {"name": "called", "arguments": {"x": 1}}}
        messages: list[Json] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            text = self.tokenizer.decode(self.tokenizer.apply_chat_template(messages, tools=[tool]))
        except InvalidRequestError:
            return None
        if "offered" not in text:
            return None
        if re.search(CALL_OPEN + r'\s*\{[^<]*"name": "called"', text):
            return Dialect.HERMES
        return Dialect.LLAMA if '{"name": "called", "parameters": ' in text else None


def _as_dict(message: Message) -> Json:
    fields = message.model_dump(exclude_none=True, exclude={"content"})
    fields |= {"role": "system" if message.role == "developer" else message.role, "content": message.text}
    if not message.tool_calls:  # templates go by whether the key is there
        fields.pop("tool_calls", None)
    return fields


def _parse_arguments(messages: list[Json]) -> None:
    """Templates expect an object where OpenAI sends its text."""
    for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        with contextlib.suppress(ValueError):  # a call that was cut short stays text
            function["arguments"] = read_json(function["arguments"].encode() or b"{}")


def _one_per_call(message: Json) -> list[Json]:
    return [{**message, "tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def _with_tools_as_text(messages: list[Json], tools: list[Json]) -> list[Json]:
    """The conversation in the Hermes dialect, in roles that every template has."""
    plain: list[Json] = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:  # in one message, as some templates insist that roles alternate
            responses = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            plain.append({"role": "user", "content": "\n".join(responses)})
            continue
        for message in run:
            calls = [_call_text(call["function"]) for call in message.pop("tool_calls", ())]
            plain.append({**message, "content": "\n".join(filter(None, [message["content"], *calls]))})
    if tools:  # in the first message, as not every template has a system role
        note = _TOOLS_NOTE.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
        parts = [plain[0]["content"], note]
        plain[0]["content"] = "\n\n".join(parts if plain[0]["role"] == "system" else reversed(parts))
    return plain


def _call_text(function: Json) -> str:
    return f"{CALL_OPEN}\n{json.dumps(function, ensure_ascii=False)}\n{CALL_CLOSE}"
