"""What a row asks: text to continue, or messages with their tools."""

import re
from typing import Any

from deploy.bulk.errors import RowError
from deploy.bulk.formats import sharegpt
from deploy.bulk.formats.layout import PROMPT_COLUMNS, Layout
from deploy.bulk.options import Options
from deploy.bulk.rows import Origin, Row, folded, structured
from deploy.bulk.templates import Template, read_prompt_config

_ROLE = re.compile(r"[a-z][a-z0-9_-]*")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


class PromptReader:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.user = self.system = None
        if options.prompt_config is not None:
            self.user, self.system = read_prompt_config(options.prompt_config)
        elif options.prompt_template is not None:
            self.user = Template("prompt_template", options.prompt_template)
        if self.system and options.endpoint_type == "text":
            raise ValueError("endpoint_type text has no place for the system template")
        columns = None if options.prompt_column is None else (options.prompt_column,)
        self.layout = Layout(
            options.input_format,
            options.input_encoding,
            options.header_line,
            options.quoted_cells,
            self.user.columns if self.user else columns,
            bool(self.user and self.user.reads_inside_columns),
        )

    def read(self, row: Row) -> dict[str, Any]:
        """The request's `prompt`, or its `messages` and `tools`."""
        endpoint = self._options.endpoint_type
        key, prompt = ("prompt", self.user.fill(row.fields)) if self.user else self._find(row)
        if isinstance(prompt, str):
            if not prompt or (row.origin is Origin.TEXT and prompt.isspace()):
                raise RowError("the prompt is empty")
            if endpoint == "text" or (endpoint == "auto" and not (self.user or self._options.system_message)):
                return {"prompt": prompt}
            prompt = [{"role": "user", "content": prompt}]
        messages = self.with_system_message(_messages(key, prompt, row), row)
        if endpoint == "text":
            raise RowError("endpoint_type text cannot send messages")
        return {"messages": messages, **({} if self.user else _tools(row))}

    def with_system_message(self, messages: list[Any], row: Row) -> list[Any]:
        system = self._options.system_message
        if system is None and self.system:
            system = self.system.fill(row.fields)
        if system is None:
            return messages
        others = messages[1:] if messages[0].get("role") == "system" else messages
        return [{"role": "system", "content": system}, *others] if system else others

    def _find(self, row: Row) -> tuple[str, Any]:
        wanted = self.layout.columns or PROMPT_COLUMNS
        for name in sorted(wanted, key=lambda name: name not in row.fields):  # an exact name comes first
            if (value := row.get(name)) is None or (value == "" and row.origin is Origin.TEXT):
                continue
            if not isinstance(value, str):
                return name, value
            # A cell can hold a conversation only as text.
            is_chat = _MESSAGES_AS_TEXT.match(value) and (row.origin is Origin.TEXT or name != "prompt")
            must_be_chat = is_chat or (self.layout.columns is None and name != "prompt")
            if must_be_chat and isinstance(value := structured(value), str):
                raise RowError(f"{name} must be a list of messages, and is not valid JSON: {value!r:.40}")
            return name, value
        if present := [name for name in wanted if folded(name) in row.names]:
            raise RowError(f"the row's {present[0]} is empty")
        raise RowError(f"the row's prompt is unclear: {self.layout.missing_column(list(row.fields))}")


def _messages(key: str, prompt: Any, row: Row) -> list[Any]:
    if not isinstance(prompt, list) or not prompt or not all(isinstance(message, dict) for message in prompt):
        raise RowError(f"{key} must be {'text or ' if key == 'prompt' else ''}a list of objects with a role")
    if folded(key).startswith("conversation") or ("role" not in prompt[0] and "from" in map(str.lower, prompt[0])):
        prompt = sharegpt.as_messages(prompt, row.get("system"))
    for message in prompt:
        # A chat template would take "User" for an unknown speaker, and say nothing.
        if not isinstance(role := message.get("role"), str) or not _ROLE.fullmatch(role):
            raise RowError(f"a message's role must be a lower-case word such as 'user', got {role!r}")
    return prompt


def _tools(row: Row) -> dict[str, Any]:
    given = row.get("tools")
    if not isinstance(tools := structured(given), list) or not tools:
        if isinstance(tools, str) and re.match(r"\s*\[\s*\{", tools):
            raise RowError("tools is not valid JSON")
        return {}
    if isinstance(given, str) and not isinstance(tools[0], dict):  # plain data
        return {}
    # Data sets often list the bare functions.
    bare = [isinstance(tool, dict) and "name" in tool and "type" not in tool for tool in tools]
    return {"tools": [{"type": "function", "function": tool} for tool in tools] if all(bare) else tools}
