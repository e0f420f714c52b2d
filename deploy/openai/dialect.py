"""How models write their thoughts and their tool calls."""

from enum import Enum, auto

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
LLAMA_CALL_OPEN = "<|python_tag|>"  # optional, and a special token, so never in the text


class Thinking(Enum):
    """Where an answer starts."""

    NEVER = auto()  # the model does not think, or the prompt has closed its thought
    MAYBE = auto()  # the model may open a thought
    OPEN = auto()  # inside a thought


class Dialect(Enum):
    """The value is the key of a call's arguments."""

    HERMES = "arguments"  # <tool_call>{"name": "f", "arguments": {}}</tool_call>, anywhere; Qwen's too
    LLAMA = "parameters"  # {"name": "f", "parameters": {}}, as the whole answer
