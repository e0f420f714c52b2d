"""A request inside a replica: rebuilt from what the front knows of it, and reported back step by step."""

import time

from engine.errors import EngineError, StepError, describe
from engine.execution.prepare import Preparer
from engine.params import SamplingParams
from engine.replicas.messages import NO_TOKEN, Add, Report
from engine.request import Request


class ReplicaRequest(Request):
    """Its id is the front's key for it."""

    id: int

    def __init__(self, add: Add) -> None:
        super().__init__(add.key, add.prompt, SamplingParams(**add.params), time.monotonic())
        self.add = add
        self.problem: EngineError | None = None
        self._reported_tokens = len(add.generated)
        self._reported_details = add.detail_counts
        self._reported_before = False

    def restore(self, preparer: Preparer) -> None:
        """Replaying its tokens rebuilds the held-back text, the penalties and the grammar's state."""
        try:
            preparer.prepare(self)
            self.max_new_tokens, self.metadata = self.add.max_new_tokens, self.add.metadata
            for token in self.add.generated:
                self.record_token(token, self.arrival, is_stop_token=False)
            for each, count in zip(self.details, self.add.detail_counts, strict=True):
                each += [None] * count  # only their number matters here
        except Exception as error:
            self.problem = StepError(f"the replica cannot take this request: {describe(error)}")

    def report_to(self, report: Report) -> None:
        has_token = self.num_generated > self._reported_tokens
        self._reported_tokens = self.num_generated
        report.keys.append(self.id)
        report.tokens.append(self.token_ids[-1] if has_token else NO_TOKEN)
        report.pieces.append(self.pieces[-1] if has_token else "")
        if not self._reported_before:
            self._reported_before = True
            report.cached_tokens[self.id] = self.cached_tokens or 0
        details = self.details
        if any(details):
            report.details[self.id] = [
                each[count:] for each, count in zip(details, self._reported_details, strict=True)
            ]
            self._reported_details = list(map(len, details))
