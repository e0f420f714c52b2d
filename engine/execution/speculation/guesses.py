"""Guesses that cost nothing, and how often each kind of guess is right."""

import sys
from typing import NamedTuple

from engine.request import Request

MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 20)
MEMORY = 40  # about how many guesses of a kind its rate reflects

Kind = tuple[str, int]  # where a guess came from, and how sure that source was


class Guess(NamedTuple):
    token: int
    kind: Kind
    prior: float  # the chance that it is right, until that has been measured


class AcceptanceRates:
    def __init__(self) -> None:
        self._rates: dict[Kind, float] = {}

    def of(self, kind: Kind, prior: float) -> float:
        return self._rates.get(kind, prior)

    def observe(self, kind: Kind, prior: float, was_right: bool) -> None:
        rate = self.of(kind, prior)
        self._rates[kind] = rate + (was_right - rate) / MEMORY


def forced_guess(request: Request) -> Guess | None:
    """The one token that the request's grammar allows."""
    allowed = 0 if request.guide is None else int.from_bytes(request.guide.mask, "little")
    return Guess(allowed.bit_length() - 1, ("grammar", 0), 1) if allowed.bit_count() == 1 else None


class Lookup:
    """Guesses that a request repeats its own text. That is kept as a string, for the speed of `str.rfind`."""

    def __init__(self) -> None:
        self._final = ""

    def guess(self, request: Request) -> Guess | None:
        """What followed the latest of the longest matches of its last tokens."""
        tokens = request.token_ids
        final_length = len(tokens) - len(request.drafts)
        self._final += _characters(tokens[len(self._final) : final_length])
        text = self._final + _characters(tokens[final_length:])
        end, matched = len(text) - 1, 0
        for length in MATCH_LENGTHS:
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end, matched = start + length, length
        return Guess(tokens[end], ("lookup", matched), matched / (matched + 2.5)) if matched else None


def _characters(tokens: list[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])
