"""Rewrites a conversation with tools into what a given template can render."""

import hashlib
import itertools
import re
from typing import Any

from engine.chat.arguments import to_json
from engine.chat.formats import TOOL_FORMATS, ToolFormat
from engine.chat.recognition import ToolSupport
from engine.chat.request import REASONING_KEYS
from engine.text.chat_template import Json

RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"


def adapted_to_template(
    messages: list[Json], functions: list[Json], support: ToolSupport
) -> tuple[list[Json], list[Json] | None]:
    """The messages, and the `tools` for the template."""
    layout = TOOL_FORMATS[support.format_name]
    if support.takes_one_call_at_once:
        messages = _one_call_at_once(messages)
    messages = [_with_calls_adapted(message, support, layout) for message in messages]
    messages = _with_results_as(support.result_role, messages)
    if not functions:
        return messages, None
    if support.lists_tools:
        if support.needs_whole_definitions:
            defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
            functions = [each | {key: defaults[key] for key in defaults if key not in each} for each in functions]
        return messages, [{"type": "function", "function": function} for function in functions]
    first, *rest = messages
    if support.tools_key is not None:
        first, rest = (first, rest) if first["role"] == "system" else ({"role": "system", "content": ""}, messages)
        return [first | {support.tools_key: to_json(functions)}, *rest], None
    parts = [first["content"], _tools_note(functions, layout)]  # not every template has a system role
    return [first | {"content": "\n\n".join(parts if first["role"] == "system" else reversed(parts))}, *rest], None


def without_system_role(messages: list[Json]) -> list[Json]:
    """Each system message opens the user's next message, or becomes one."""
    merged: list[Json] = []
    for is_system_or_user, run in itertools.groupby(messages, lambda message: message["role"] in ("system", "user")):
        group = list(run)
        if is_system_or_user and any(message["role"] == "system" for message in group):
            group = [{"role": "user", "content": "\n\n".join(filter(None, (each["content"] for each in group)))}]
        merged += group
    return merged


def with_printable_schemas(value: Any, key: str = "") -> Any:
    """For a template that spells out schemas, and takes each property for an object and an enum's default for text."""
    if isinstance(value, list):
        return [with_printable_schemas(item) for item in value]
    if not isinstance(value, dict):
        return value
    if key == "properties":
        return {name: with_printable_schemas(each) if isinstance(each, dict) else {} for name, each in value.items()}
    changed = {name: with_printable_schemas(each, name) for name, each in value.items()}
    if not isinstance(value.get("default", ""), str) and value.keys() & {"enum", "oneOf"}:
        changed["default"] = to_json(value["default"])
    return changed


def _tools_note(functions: list[Json], layout: ToolFormat) -> str:
    if layout.arguments_key:
        call = layout.before_arguments("\0").replace('"\0"', "<its name>") + "<its arguments, as a JSON object>"
        example = layout.opener + call + layout.after_arguments + layout.closer
    else:
        example = layout.write([{"name": "function_name", "arguments": {"argument_name": "value"}}])
    return "\n".join(["You can call these functions:", *map(to_json, functions), "", "To call one, write:", example])


def _one_call_at_once(messages: list[Json]) -> list[Json]:
    """Each call is followed by its result, as such a template takes a result to answer the latest call."""
    ordered: list[Json] = []
    waiting: list[Json] = []  # the calls of the latest message that have had no result yet
    for message in messages:
        if message["role"] == "tool" and waiting:
            answered = (each for each in waiting if each["tool_calls"][0].get("id") == message.get("tool_call_id"))
            waiting.remove(caller := next(answered, waiting[0]))
            ordered += [caller, message]
            continue
        ordered += waiting
        first, *others = message.get("tool_calls") or [None]
        waiting = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in others]
        if first is None:
            ordered.append(message)
        else:
            waiting.insert(0, message | {"tool_calls": [first]})
    return ordered + waiting


def _with_calls_adapted(message: Json, support: ToolSupport, layout: ToolFormat) -> Json:
    message = dict(message)
    if support.needs_short_ids and "tool_call_id" in message:
        message["tool_call_id"] = _short_id(message["tool_call_id"])
    if not (calls := message.pop("tool_calls", None)):
        return message
    if not support.writes_calls:
        text = layout.write([call["function"] for call in calls])
        return message | {
            "content": ("" if support.is_own_format else "\n").join(filter(None, [message["content"], text]))
        }
    if support.takes_content_or_thought and message["content"] and REASONING_KEYS[0] in message:
        thought = f"{message[REASONING_KEYS[0]]}\n\n{message['content']}"
        message |= {"content": "", **dict.fromkeys(REASONING_KEYS[:2], thought)}
    return message | {"tool_calls": [_adapted_call(call, support) for call in calls]}


def _adapted_call(call: Json, support: ToolSupport) -> Json:
    arguments = call["function"]["arguments"]
    if support.takes_arguments_as_text:
        arguments = arguments if isinstance(arguments, str) else to_json(arguments)
    elif isinstance(arguments, str):  # a call that was cut short; most templates can only loop over an object
        arguments = {"arguments": arguments}
    ids = {"id": _short_id(call.get("id"))} if support.needs_short_ids else {}
    return call | ids | {"function": call["function"] | {"arguments": arguments}}


def _short_id(given: object) -> str:
    """Mistral's older templates refuse any id but one of nine letters and digits."""
    return text if re.fullmatch("[A-Za-z0-9]{9}", text := str(given)) else hashlib.sha256(text.encode()).hexdigest()[:9]


def _with_results_as(role: str | None, messages: list[Json]) -> list[Json]:
    changed: list[Json] = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if not is_result:
            changed += run
        elif role is not None:
            changed += (message | {"role": role} for message in run)
        else:  # in one message, as some templates insist that roles alternate
            results = (f"{RESULT_OPEN}\n{message['content']}\n{RESULT_CLOSE}" for message in run)
            changed.append({"role": "user", "content": "\n".join(results)})
    return changed
