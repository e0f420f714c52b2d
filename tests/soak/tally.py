"""Runs each call against a deadline, and counts how it ended."""

import asyncio
import traceback
from collections import Counter

from tests.soak.expectations import CallError

# Far more than any call needs on a busy machine, so a request that the server times out has hung too.
REQUEST_TIMEOUT_S = 120
HANG_S = REQUEST_TIMEOUT_S + 10


class Tally:
    def __init__(self, faults):
        self.outcomes = Counter()  # by kind of call and outcome
        self._faults = faults

    def count(self, kind=None, outcome=None):
        return sum(n for key, n in self.outcomes.items() if kind in (None, key[0]) and outcome in (None, key[1]))

    async def judge(self, kind, call, questions, cancel_after=None):
        """Returns the outcome."""
        try:
            async with asyncio.timeout(cancel_after or HANG_S):
                await call
            outcome = "right"
        except TimeoutError:
            outcome = "cancelled" if cancel_after else self._fault(kind, "HUNG", f"no end in {HANG_S} s")
        except CallError as error:
            excuses = filter(None, (question.excuse(error, kind.startswith("triton")) for question in questions))
            outcome = next(excuses, None) or self._fault(kind, "WRONG", "".join(traceback.format_exception_only(error)))
        except Exception as error:
            outcome = self._fault(kind, "WRONG", "".join(traceback.format_exception(error, limit=-2)))
        self.outcomes[kind, outcome] += 1
        return outcome

    def _fault(self, kind, outcome, cause):
        self._faults.append(f"{kind}: {outcome}: {cause:.1500}")
        return outcome
