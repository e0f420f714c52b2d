"""Finds stop strings in growing text, holding back whatever could be the start of one."""

from bisect import bisect_left
from collections.abc import Iterable


class StopStrings:
    def __init__(self, stops: Iterable[str], keep_stop: bool) -> None:
        self._stops = sorted(set(stops))
        self._keep_stop = keep_stop
        self.held = ""
        self.found = False
        self._hidden: set[int] = set()  # positions in `held`

    def push(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that is now safe to show."""
        already_searched = len(self.held)
        text = self.held + text
        match = self._first_match(text, already_searched) if may_stop else None
        if match is not None:
            end, start = match
            self.found, self.held = True, ""
            return self._without_hidden(text[:start]) + (text[start:end] if self._keep_stop else "")
        safe = next((i for i in range(len(text)) if self._could_start_stop(text[i:])), len(text))
        self.held = text[safe:]
        return self._without_hidden(text[:safe])

    def push_hidden(self, special_token: str, may_stop: bool = True) -> str:
        """A special token counts if a stop string spells it out, but shows only as part of a stop that is kept."""
        if not any(special_token in stop for stop in self._stops):
            return ""
        self._hidden.update(range(len(self.held), len(self.held) + len(special_token)))
        return self.push(special_token, may_stop)

    def flush(self) -> str:
        """What was held back, once no more text will come."""
        text, self.held = self.held, ""
        return self._without_hidden(text)

    def _without_hidden(self, released: str) -> str:
        if not self._hidden:
            return released
        hidden, self._hidden = self._hidden, {at - len(released) for at in self._hidden if at >= len(released)}
        return "".join(character for at, character in enumerate(released) if at not in hidden)

    def _first_match(self, text: str, already_searched: int) -> tuple[int, int] | None:
        """The end and start of the match that ends first, so the split into tokens cannot matter."""
        matches = []
        for stop in self._stops:
            if stop in text and (start := text.find(stop, max(0, already_searched - len(stop) + 1))) >= 0:
                matches.append((start + len(stop), start))
        return min(matches, default=None)

    def _could_start_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
