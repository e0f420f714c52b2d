"""What `engine.chat` and its streamed form give back."""

import secrets
from dataclasses import dataclass, field
from typing import Any

from engine.chat.calls import CallPiece
from engine.chat.parser import ReplyDelta
from engine.result import InferenceRequest


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text, which is unfinished if the reply was cut short


@dataclass
class ChatResult(InferenceRequest):
    """A request's result, with its `generated_text` split into its parts."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @classmethod
    def of(cls, result: InferenceRequest, reply: ReplyDelta) -> "ChatResult":
        """`reply` holds the whole reply, with each call in one piece."""
        calls = [ToolCall(new_call_id(), call.name or "", call.arguments) for call in reply.calls]
        return cls(**vars(result), reasoning=reply.reasoning, content=reply.content, tool_calls=calls)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the conversation's next message."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True)
class ChatOutput:
    """What is new since the stream's previous output."""

    reasoning: str
    content: str
    calls: list[CallPiece]
    result: ChatResult | None

    @property
    def finished(self) -> bool:
        return self.result is not None
