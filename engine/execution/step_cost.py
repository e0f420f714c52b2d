"""Predicts a step's time from the steps before it."""

import math
from collections.abc import Mapping, Sequence

from engine.request import Request

FIRST_BALANCE = 5.0
BALANCE_LIMITS = (1.0, 256.0)
LEARNING_RATE = 0.15
MAX_ERROR = 0.3  # as a logarithm: a step that was held up says little about the next
MIN_PROMPT_TOKENS = 32  # in a step; fewer would leave the multipliers waiting for memory


class StepCost:
    """A step takes `hypot(1, work / balance)` times as long as reading the weights.

    Work is counted in tokens at the start of a text. `balance` is the work that takes as long as that reading.
    """

    def __init__(self, attention_balance: float) -> None:
        """At a position of `attention_balance`, a token's attention takes as long as its products."""
        self._attention_balance = attention_balance
        self._balance = FIRST_BALANCE
        self._reading_seconds = 1.0
        self._latest: tuple[float, float] | None = None

    @property
    def is_measured(self) -> bool:
        return self._latest is not None

    def token_work(self, position: int) -> float:
        return 1 + position / self._attention_balance

    def work(self, chunks: Mapping[Request, int]) -> float:
        return sum([count * self.token_work(request.computed + count // 2) for request, count in chunks.items()])

    def seconds(self, work: float) -> float:
        return self._reading_seconds * math.hypot(1, work / self._balance)

    def observe(self, work: float, seconds: float) -> None:
        """The balance follows from neighbouring steps alone, so a machine whose speed drifts does not move it."""
        if self._latest is None:
            self._reading_seconds *= seconds / self.seconds(work)
        else:
            last_work, last_seconds = self._latest
            error = _clipped_log(seconds / last_seconds * self.seconds(last_work) / self.seconds(work))
            slope = self._arithmetic_share(last_work) - self._arithmetic_share(work)
            low, high = BALANCE_LIMITS
            self._balance = min(max(self._balance * math.exp(LEARNING_RATE * error * slope), low), high)
            self._reading_seconds *= math.exp(2 * LEARNING_RATE * _clipped_log(seconds / self.seconds(work)))
        self._latest = work, seconds

    def step_tokens(self, running: Sequence[Request], slowdown: float) -> int | None:
        """How many tokens make a step that many times as long as its decodes alone. None if nobody is decoding."""
        if not (decodes := {request: 1 for request in running if request.is_decoding}):
            return None
        work, newest = self.work(decodes), running[-1]
        most_work = math.sqrt((slowdown * math.hypot(self._balance, work)) ** 2 - self._balance**2)
        prompt_tokens = (most_work - work) / self.token_work(0 if newest in decodes else newest.computed)
        return len(decodes) + max(MIN_PROMPT_TOKENS, int(prompt_tokens))

    def _arithmetic_share(self, work: float) -> float:
        return work**2 / (work**2 + self._balance**2)


def _clipped_log(ratio: float) -> float:
    return min(max(math.log(ratio), -MAX_ERROR), MAX_ERROR)
