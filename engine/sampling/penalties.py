"""Penalties, biases and bans, kept up to date token by token as a sparse list of logit edits."""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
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


class _Bans:
    """Bad words and repeated n-grams are one rule: after these tokens, not those."""

    def __init__(self, sequences: Iterable[list[int]]) -> None:
        self.after: defaultdict[bytes, set[int]] = defaultdict(set)
        self._context_sizes: set[int] = set()  # in bytes
        self._longest = 0  # in tokens
        for sequence in sequences:
            self.add(sequence)

    def add(self, sequence: list[int]) -> bytes | None:
        """Returns its context, unless it was banned already."""
        if sequence[-1] in (banned := self.after[context := _packed(sequence[:-1])]):
            return None
        banned.add(sequence[-1])
        self._context_sizes.add(len(context))
        self._longest = max(self._longest, len(sequence))
        return context

    def write(self, tokens: list[int], edits: LogitEdits) -> None:
        recent = _packed(tokens[-self._longest :]) if self._longest else b""
        for size in self._context_sizes:
            if size <= len(recent) and (banned := self.after.get(recent[len(recent) - size :])):
                edits.add(banned, BANNED)


class FixedEdits:
    """Biases and bad words. No token changes them, so the samples of a request share one of these."""

    def __init__(self, logit_bias: Mapping[int, float], bad_spellings: Iterable[list[int]]) -> None:
        self.edits = LogitEdits(
            array("i", logit_bias), array("f", [1.0]) * len(logit_bias), array("f", logit_bias.values())
        )
        self.slots = {token: slot for slot, token in enumerate(logit_bias)}
        self.bad_words = _Bans(bad_spellings)


class Penalties:
    @staticmethod
    def needed(params: SamplingParams) -> bool:
        penalizes = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        return bool(penalizes or params.logit_bias or params.bad_words or params.no_repeat_ngram_size)

    def __init__(self, params: SamplingParams, prompt: list[int], fixed: FixedEdits) -> None:
        self._params, self._fixed = params, fixed
        self._edits = LogitEdits()
        self._edits.extend(fixed.edits)
        self._slots: dict[int, int] = {}
        self._generated: set[int] = set()
        size = params.no_repeat_ngram_size
        self._ngrams = _Bans(prompt[end - size : end] for end in (range(size, len(prompt) + 1) if size else ()))
        if params.repetition_penalty != 1:
            for token in dict.fromkeys(prompt):
                self._edits.scales[self._slot(token)] = params.repetition_penalty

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
        return scale, bias, is_new, self._ngrams.add(tokens[-size:]) if 0 < size <= len(tokens) else None

    def undo(self, token: int, change: Change) -> None:
        """Restores the earlier values, as adding a penalty back would round differently."""
        slot = self._slots[token]
        self._edits.scales[slot], self._edits.biases[slot], was_new, context = change
        if was_new:
            self._generated.remove(token)
        if context is not None:
            self._ngrams.after[context].remove(token)

    def write(self, tokens: list[int], edits: LogitEdits) -> None:
        """Appends the edits for the token that follows `tokens`."""
        edits.extend(self._edits)
        if self._params.bad_words:
            self._fixed.bad_words.write(tokens, edits)
        if self._params.no_repeat_ngram_size:
            self._ngrams.write(tokens, edits)

    def _slot(self, token: int) -> int:
        if token not in self._slots:
            self._slots[token] = self._fixed.slots.get(token, len(self._edits.tokens))
            if token not in self._fixed.slots:
                self._edits.add([token], 0.0)
        return self._slots[token]
