"""ShareGPT's conversations, whose turns have `from` and `value`."""

from typing import Any

from deploy.bulk.errors import RowError
from deploy.bulk.rows import encode, structured

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response"), "tool"),
    "system": "system",
}


def as_messages(turns: list[dict[str, Any]], system: Any) -> list[dict[str, Any]]:
    """Without the assistant's last turns, which are the answer that the model is to give anew."""
    messages: list[dict[str, Any]] = []
    for turn in turns:
        messages.append(turn if "role" in turn else _message(turn, messages))
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if all(message["role"] == "system" for message in messages):
        raise RowError("the conversation has no turn to answer")
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _message(turn: dict[str, Any], earlier: list[dict[str, Any]]) -> dict[str, Any]:
    turn = {key.lower(): value for key, value in turn.items()}
    speaker, text, number = str(turn.get("from")).strip().lower(), turn.get("value"), len(earlier) + 1
    if speaker not in _ROLES:
        raise RowError(f"turn {number} is from {turn.get('from')!r:.40}, which is none of {', '.join(_ROLES)}")
    if not isinstance(text, str):
        raise RowError(f"the value of turn {number} must be text")
    if speaker == "function_call":
        match structured(text):
            case {"name": str(name), "arguments": arguments}:
                function = {"name": name, "arguments": arguments if isinstance(arguments, str) else encode(arguments)}
                call = {"id": f"call{number:05}", "type": "function", "function": function}
                return {"role": "assistant", "content": "", "tool_calls": [call]}
        raise RowError(f"the value of turn {number} must be JSON with a name and arguments")
    message = {"role": _ROLES[speaker], "content": text}
    if message["role"] == "tool" and earlier and "role" not in turn and (calls := earlier[-1].get("tool_calls")):
        match calls:
            case [{"id": call_id}]:
                message["tool_call_id"] = call_id
    return message
