"""Reads text that is still arriving. Each step is a generator that yields when it needs more."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], None]


@dataclass
class Nesting:
    """How many JSON objects are open."""

    depth: int = 1
    in_string: bool = False
    escaped: bool = False

    def push(self, character: str) -> None:
        if self.escaped:
            self.escaped = False
        elif character == '"':
            self.in_string = not self.in_string
        elif self.in_string:
            self.escaped = character == "\\"
        else:
            self.depth += (character == "{") - (character == "}")


class ArrivingText:
    """A step waits until no further text can change its outcome."""

    def __init__(self) -> None:
        self.unread = ""
        self.ended = False

    def skip_space(self) -> Step[None]:
        while not (rest := self.unread.lstrip()) and not self.ended:
            yield
        self.unread = rest

    def take(self, marker: str) -> Step[str]:
        """If the marker is next, bar spaces, consumes and returns both."""
        while len(rest := self.unread.lstrip()) < len(marker) and marker.startswith(rest) and not self.ended:
            yield
        return self._consume(len(self.unread) - len(rest) + len(marker)) if rest.startswith(marker) else ""

    def copy_until(self, marker: str, sink: Sink) -> Step[bool]:
        """Stops ahead of the marker and the spaces before it. False if the text ended first."""
        while (end := self.unread.find(marker)) < 0 and not self.ended:
            start = self.unread.rfind(marker[0])  # no marker has its first character twice
            undecided = start >= 0 and marker.startswith(self.unread[start:])
            sink(self._consume(len((self.unread[:start] if undecided else self.unread).rstrip())))
            yield
        sink(self._consume(len(self.unread[:end].rstrip() if end >= 0 else self.unread)))
        return end >= 0

    def copy_json(self, nesting: Nesting, depths: tuple[int, ...], sink: Sink) -> Step[bool]:
        """Stops at any of these depths. False if the text ended first."""
        while True:
            count = 0
            while count < len(self.unread) and nesting.depth not in depths:
                nesting.push(self.unread[count])
                count += 1
            sink(self._consume(count))
            if nesting.depth in depths or self.ended:
                return nesting.depth in depths
            yield

    def _consume(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken
