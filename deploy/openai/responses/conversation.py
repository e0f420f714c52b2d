"""Turns a response's items into a chat's messages."""

from collections.abc import Iterable, Iterator

from pydantic import TypeAdapter
from pydantic_core import from_json

from deploy.openai.errors import invalid
from deploy.openai.gate import MAX_BODY_BYTES
from deploy.openai.reply import Json
from deploy.openai.responses.body import (
    CallItem,
    CallOutputItem,
    Item,
    ItemReference,
    MessageItem,
    ReasoningItem,
    ResponsesBody,
    TextContent,
)
from deploy.openai.responses.store import ResponseStore

read_item = TypeAdapter[Item](Item).validate_json
NOT_STORED = "is not stored: it was made with store false, deleted, or dropped for newer ones; send its items instead"


def conversation(body: ResponsesBody, store: ResponseStore) -> list[Json]:
    """The earlier turns and the new input."""
    messages = []
    if (previous := body.previous_response_id) is not None:
        if (stored := store.get(previous)) is None:
            raise invalid("previous_response_id", f"{previous[:100]!r} {NOT_STORED}", "previous_response_not_found")
        messages = from_json(stored.messages)
    items = [MessageItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    messages += as_messages(_resolved(items, store))
    if not messages and body.instructions is None:
        raise invalid("input", "is required")
    return messages


def with_instructions(messages: list[Json], instructions: str | None) -> list[Json]:
    """In one system message, as some templates refuse a second."""
    if instructions is None:
        return messages
    if messages and messages[0]["role"] in ("system", "developer"):
        return [{"role": "system", "content": f"{instructions}\n\n{messages[0]['content']}"}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]


def as_messages(items: Iterable[Item]) -> list[Json]:
    """A thought, the text after it and the calls after those are one message of the assistant's."""
    turns: list[list[Item]] = []
    for item in items:
        if turns and _continues(turns[-1], item):
            turns[-1].append(item)
        else:
            turns.append([item])
    return list(map(_message, turns))


def _resolved(items: Iterable[Item], store: ResponseStore) -> Iterator[Item]:
    size = 0
    for index, item in enumerate(items):
        if isinstance(item, ItemReference):
            if (data := store.item(item.id)) is None:
                raise invalid(f"input[{index}].id", f"{item.id[:100]!r} {NOT_STORED}")
            if (size := size + len(data)) > MAX_BODY_BYTES:
                problem = f"is too long: the items that it refers to have over {MAX_BODY_BYTES} bytes"
                raise invalid("input", problem, "context_length_exceeded")
            item = read_item(data)
        yield item


def _is_assistants(item: Item) -> bool:
    return isinstance(item, ReasoningItem | CallItem) or (isinstance(item, MessageItem) and item.role == "assistant")


def _continues(turn: list[Item], item: Item) -> bool:
    both_are_text = isinstance(turn[-1], MessageItem) and isinstance(item, MessageItem)
    return _is_assistants(turn[-1]) and _is_assistants(item) and not both_are_text


def _message(turn: list[Item]) -> Json:
    if isinstance(first := turn[0], CallOutputItem):
        return {"role": "tool", "tool_call_id": first.call_id, "content": _text(first.output)}
    message: Json = {
        "role": first.role if isinstance(first, MessageItem) else "assistant",
        "content": "".join(_text(item.content) for item in turn if isinstance(item, MessageItem)),
    }
    if thoughts := [
        part.text for item in turn if isinstance(item, ReasoningItem) for part in item.content or item.summary
    ]:
        message["reasoning"] = message["reasoning_content"] = "\n".join(thoughts)
    if calls := [item for item in turn if isinstance(item, CallItem)]:
        message["tool_calls"] = [
            {"id": call.call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
    return message


def _text(content: str | list[TextContent]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text or part.refusal or "" for part in content)
