"""Reads text that is still arriving. Each step is a generator that yields when it needs more."""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], None]


class MalformedError(Exception):
    """The text is not what the step expected."""


class TextEndedError(MalformedError):
    """It was, as far as it went."""


@functools.cache
def words(literal: str) -> tuple[str, ...]:
    """The markers and punctuation of a format's literal text. Models vary the whitespace between them."""
    return tuple(word for part in re.findall(r"[^\n>\]]*[>\]]|[^\n>\]]+", literal) if (word := part.strip()))


class ArrivingText:
    """A step waits until no further text can change its outcome."""

    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.position = 0  # of `unread` in the whole text
        self._read: list[str] = []

    def rewind(self, position: int) -> None:
        """To a position that it has had."""
        pieces = [self.unread]
        while self.position > position:
            pieces.append(self._read.pop())
            self.position -= len(pieces[-1])
        self.unread = "".join(reversed(pieces))

    def consume(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        if taken:
            self._read.append(taken)
            self.position += len(taken)
        return taken

    def skip_space(self) -> Step[str]:
        while not (rest := self.unread.lstrip()) and not self.ended:
            yield
        return self.consume(len(self.unread) - len(rest))

    def peek(self, marker: str) -> Step[bool]:
        """Whether the marker is next, bar spaces."""
        while len(rest := self.unread.lstrip()) < len(marker) and marker.startswith(rest) and not self.ended:
            yield
        return rest.startswith(marker)

    def next_character(self) -> Step[str]:
        """The next that is no space, without consuming it. Empty at the end."""
        while not (rest := self.unread.lstrip()) and not self.ended:
            yield
        return rest[:1]

    def take(self, literal: str) -> Step[bool]:
        """Consumes all of the literal's words, or nothing."""
        start = self.position
        for word in words(literal):
            if not (yield from self.peek(word)):
                self.rewind(start)
                return False
            self.consume(self.unread.index(word) + len(word))
        return True

    def expect(self, literal: str) -> Step[None]:
        for word in words(literal):
            if not (yield from self.take(word)):
                raise TextEndedError if self.ends_within(word) else MalformedError

    def ends_within(self, marker: str) -> bool:
        """Whether the text ended before the marker could be finished."""
        return self.ended and marker.startswith(self.unread.lstrip())

    def take_run(self, characters: re.Pattern[str]) -> Step[str]:
        """`characters` matches any number of them."""
        while (found := characters.match(self.unread)) and found.end() == len(self.unread) and not self.ended:
            yield
        return self.consume(found.end() if found else 0)

    def copy_until(self, markers: Sequence[str], sink: Sink, *, strip: bool = True) -> Step[str]:
        """Returns the first marker, or "" at the end. It stops ahead of it, and with `strip` ahead of any spaces."""
        complete, begun = _patterns(tuple(markers))
        longest = max(map(len, markers), default=0)
        while True:
            found = complete.search(self.unread)
            pending = None if self.ended else begun.search(self.unread, max(0, len(self.unread) - longest))
            if pending and found and pending.start() <= found.start():  # a longer marker may yet start there
                found = None
            end = found.start() if found else pending.start() if pending else len(self.unread)
            is_last = self.ended and not found
            sink(self.consume(len(self.unread[:end].rstrip()) if strip and markers and not is_last else end))
            if found or self.ended:
                return found[0] if found else ""
            yield


@functools.lru_cache(256)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For a whole marker, and for the start of one at the end of the text."""
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole, begun = (
        "|".join(map(re.escape, sorted(each, key=len, reverse=True))) or "(?!)" for each in (markers, starts)
    )
    return re.compile(whole), re.compile(rf"(?:{begun})\Z")
