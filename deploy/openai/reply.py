"""What renders the engine's outputs, which come keyed by the index of their answer."""

from collections.abc import Iterator
from typing import Any, Protocol

from pydantic_core import to_json

from engine import StreamOutput

Json = dict[str, Any]
Outputs = dict[int, StreamOutput]


def event(data: Json) -> bytes:
    # In ASCII, as some clients also split lines at U+2028 and its kin.
    return b"data: %b\n\n" % to_json(data, ensure_ascii=True)


class Reply(Protocol):
    def whole(self, outputs: Outputs) -> Json:
        """For a plain reply, from outputs that hold everything."""

    def events(self, outputs: Outputs) -> Iterator[bytes]:
        """For a streamed reply: the server-sent events that these new outputs add to it."""

    def error_event(self, error: Json) -> bytes:
        """Ends a stream that has begun."""
        return event(error)

    def extra_tokens(self, outputs: Outputs) -> int:
        """How many tokens beside their own these outputs would render, which tells how long that will take."""
        return 0
