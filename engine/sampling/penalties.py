"""Penalties, biases and bans, kept up to date token by token as a sparse list of logit edits."""

from array import array
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from engine.params import SamplingParams

BANNED = float("-inf")
# For `undo`: a token's earlier scale and bias, whether it was new, and the context after which it is now banned.
Change = tuple[float, float, bool, bytes | None]


@dataclass
class LogitEdits:
    """Edit i divides a positive logit by `scales[i]`, multiplies a negative one, then adds `biases[i]`."""

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    scales: "array[float]" = field(default_factory=lambda: array("f"))
    biases: "array[float]" = field(default_factory=lambda: array("f"))

    def add(self, tokens: Collection[int], bias: float) -> None:
        self.tokens += array("i", tokens)
        self.scales += array("f", [1.0]) * len(tokens)
        self.biases += array("f", [bias]) * len(tokens)

    def extend(self, other: "LogitEdits") -> None:
        self.tokens += other.tokens
        self.scales += other.scales
        self.biases += other.biases


def _packed(tokens: list[int]) -> bytes:
    """Far quicker to slice and hash than a tuple."""
    return array("i", tokens).tobytes()


class Penalties:
    @staticmethod
    def needed(params: SamplingParams) -> bool:
        penalizes = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        return bool(penalizes or params.logit_bias or params.bad_words or params.no_repeat_ngram_size)

    def __init__(self, params: SamplingParams, prompt: list[int], bad_spellings: list[list[int]]) -> None:
        self._params = params
        self._edits = LogitEdits()
        self._slots: dict[int, int] = {}
        self._generated: set[int] = set()
        # Bad words and repeated n-grams are one rule: after these tokens, not those.
        self._banned_after: defaultdict[bytes, set[int]] = defaultdict(set)
        self._context_sizes: set[int] = set()  # in bytes
        self._longest_ban = 0  # in tokens

        for token, bias in (params.logit_bias or {}).items():
            self._edits.biases[self._slot(token)] = bias
        if params.repetition_penalty != 1:
            for token in dict.fromkeys(prompt):
                self._edits.scales[self._slot(token)] = params.repetition_penalty
        for spelling in bad_spellings:
            self._ban_sequence(spelling)
        if size := params.no_repeat_ngram_size:
            for end in range(size, len(prompt) + 1):
                self._ban_sequence(prompt[end - size : end])

    def observe(self, tokens: list[int]) -> Change:
        """Takes in the last of `tokens`, which was just generated."""
        params, token, edits = self._params, tokens[-1], self._edits
        slot = self._slot(token)
        scale, bias, is_new = edits.scales[slot], edits.biases[slot], token not in self._generated
        edits.scales[slot] = params.repetition_penalty
        edits.biases[slot] -= params.frequency_penalty
        if is_new:
            self._generated.add(token)
            edits.biases[slot] -= params.presence_penalty
        size = params.no_repeat_ngram_size
        return scale, bias, is_new, self._ban_sequence(tokens[-size:]) if 0 < size <= len(tokens) else None

    def undo(self, token: int, change: Change) -> None:
        """Restores the earlier values, as adding a penalty back would round differently."""
        slot = self._slots[token]
        self._edits.scales[slot], self._edits.biases[slot], was_new, context = change
        if was_new:
            self._generated.remove(token)
        if context is not None:
            self._banned_after[context].remove(token)

    def write(self, tokens: list[int], edits: LogitEdits) -> None:
        """Appends the edits for the token that follows `tokens`."""
        edits.extend(self._edits)
        recent = _packed(tokens[-self._longest_ban :]) if self._longest_ban else b""
        for size in self._context_sizes:
            if size <= len(recent) and (banned := self._banned_after.get(recent[len(recent) - size :])):
                edits.add(banned, BANNED)

    def _slot(self, token: int) -> int:
        if token not in self._slots:
            self._slots[token] = len(self._slots)
            self._edits.add([token], 0.0)
        return self._slots[token]

    def _ban_sequence(self, sequence: list[int]) -> bytes | None:
        """Returns its context, unless it was banned already."""
        if sequence[-1] in (banned := self._banned_after[context := _packed(sequence[:-1])]):
            return None
        banned.add(sequence[-1])
        self._context_sizes.add(len(context))
        self._longest_ban = max(self._longest_ban, len(sequence))
        return context
