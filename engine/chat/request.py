"""A conversation as a caller gives it, in the shape of OpenAI's chat API."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from engine.chat.tools import Tool
from engine.errors import InvalidRequestError
from engine.text.chat_template import Json

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

MAX_TOOLS = 128
MAX_PARSED_BRACKETS = 2**18  # millions of containers would keep the garbage collector busy for seconds
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class ChatRequest:
    """`docs/chat.md` explains each field."""

    messages: Sequence[Any]
    tools: Sequence[Any] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("parallel_tool_calls", "add_generation_prompt", "continue_final_message"):
            if not isinstance(value := getattr(self, name), bool) and (name, value) != ("add_generation_prompt", None):
                raise InvalidRequestError(name, f"must be True or False, got {value!r:.60}")
        variables = self.chat_template_kwargs or {}
        if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
            raise InvalidRequestError("chat_template_kwargs", "must be a mapping from names to values")

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def callable_tools(self) -> list[Tool]:
        """The model is told only of the tools that it may call."""
        if not isinstance(given := self.tools or [], list | tuple):
            raise InvalidRequestError("tools", f"must be a list, got {type(given).__name__}")
        if len(given) > MAX_TOOLS:
            raise InvalidRequestError("tools", f"has {len(given)} entries; the limit is {MAX_TOOLS}")
        tools = [Tool(each, f"tools[{index}]") for index, each in enumerate(given)]
        match self.tool_choice:
            case "required" if not tools:
                raise InvalidRequestError("tool_choice", "is required, but there are no tools")
            case "auto" | "required":
                return tools
            case "none":
                return []
            case {"function": {"name": str(name)}} if named := [tool for tool in tools if tool.name == name]:
                return named
            case {"function": {"name": name}}:
                raise InvalidRequestError("tool_choice", f"names {name}, which is not among the tools")
        problem = 'must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
        raise InvalidRequestError("tool_choice", problem)

    def plain_messages(self) -> list[Json]:
        """Copies, with one string as the content, any thought as `reasoning_content`, and arguments as objects."""
        if not isinstance(self.messages, list | tuple) or not self.messages:
            raise InvalidRequestError("messages", "must be a non-empty list of objects with a role")
        return [_plain(message, f"messages[{index}]") for index, message in enumerate(self.messages)]


def _plain(message: Any, field: str) -> Json:
    message = message.model_dump() if hasattr(message, "model_dump") else message
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequestError(field, "must be an object with a role")
    plain = {key: value for key, value in message.items() if value is not None}
    texts, thoughts = _texts_and_thoughts(plain.get("content", ""), f"{field}.content")
    plain["role"] = "system" if plain["role"] == "developer" else plain["role"]
    plain["content"] = "\n".join(texts) or _text(plain.pop("refusal", ""), f"{field}.refusal")
    given = [_text(plain.pop(key), f"{field}.{key}") for key in REASONING_KEYS if key in plain]
    if thought := next(filter(None, given), "\n".join(thoughts)):
        plain |= dict.fromkeys(REASONING_KEYS[:2], thought)
    if calls := plain.pop("tool_calls", None):  # templates go by whether the key is there
        if not isinstance(calls, list | tuple):
            raise InvalidRequestError(f"{field}.tool_calls", "must be a list")
        plain["tool_calls"] = [_plain_call(call, f"{field}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return plain


def _texts_and_thoughts(content: Any, field: str) -> tuple[list[str], list[str]]:
    if not isinstance(content, list | tuple):
        return [_text(content, field)], []
    texts, thoughts = [], []
    for index, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(text)} | {"type": "reasoning", "text": str(text)}:
                thoughts.append(text)
            case _:
                raise InvalidRequestError(f"{field}[{index}]", "must be a part of type text, refusal or thinking")
    return texts, thoughts


def _text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise InvalidRequestError(field, f"must be text, got {type(value).__name__}")
    return value


def _plain_call(call: Any, field: str) -> Json:
    from pydantic_core import from_json

    match call:
        case {"function": {"name": str(name), "arguments": str() | dict() as arguments}}:
            if isinstance(arguments, str) and arguments.count("[") + arguments.count("{") <= MAX_PARSED_BRACKETS:
                with contextlib.suppress(ValueError):  # a call that was cut short stays text
                    parsed = from_json(arguments.encode() or b"{}", allow_inf_nan=False)
                    arguments = parsed if isinstance(parsed, dict) else arguments
            return {**call, "type": "function", "function": {"name": name, "arguments": arguments}}
    raise InvalidRequestError(field, "must have a function with a name and arguments")
