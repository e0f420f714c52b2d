"""The front's view of one live replica: the requests that it holds, and how far they have come."""

import itertools
import time

from engine.execution.context import InferenceContext
from engine.execution.step import Outcome
from engine.replicas.messages import NO_TOKEN, Add, Call, Command, KeepStepping, Remove, Report, WriteRow
from engine.replicas.routing import Seen
from engine.replicas.supervisor import Up
from engine.request import Request


class ReplicaProxy:
    """Commands wait for `flush`, so requests that arrive together start together."""

    def __init__(self, up: Up, context: InferenceContext) -> None:
        self.name = up.name
        self.stats = up.ready.stats
        self.seen = Seen()
        self.keys: dict[Request, int] = {}
        self.on_trial: Request | None = None  # a suspect of another replica's death, until it has a new token
        self.in_transit: set[int] = set()  # the keys of resumed requests that it may not have seen
        self.unanswered_calls = 0
        self.call_error: Exception | None = None
        self._send = up.send
        self._context = context
        self._requests: dict[int, Request] = {}
        self._next_key = itertools.count()
        self._commands: list[Command] = []
        self._keeps_stepping = False

    @property
    def load(self) -> int:
        return len(self.keys)

    def add(self, request: Request, *, resumed: bool = False) -> None:
        key = self.keys[request] = next(self._next_key)
        self._requests[key] = request
        if resumed:
            self.in_transit.add(key)
        self._commands.append(Add.of(key, request, resumed=resumed))

    def remove(self, request: Request) -> None:
        self._commands.append(Remove(self.keys[request]))
        self.forget(request)

    def forget(self, request: Request) -> None:
        del self._requests[self.keys.pop(request)]
        if request.row >= 0:
            self._context.remove(request)
        if request is self.on_trial:
            self.on_trial = None

    def write_rows(self) -> None:
        active = ((key, request) for request, key in self.keys.items() if request.row >= 0)
        self._commands += [WriteRow(key, self._context.read(request)) for key, request in active]

    def call(self, call: Call) -> None:
        self.unanswered_calls += 1
        self.call_error = None
        self._commands.append(call)

    def flush(self, keep_stepping: bool) -> None:
        if keep_stepping != self._keeps_stepping and self.keys:
            self._keeps_stepping = keep_stepping
            self._commands.append(KeepStepping(keep_stepping))
        if self._commands:
            self._send(self._commands)
            self._commands = []

    def absorb(self, report: Report, outcomes: dict[Request, Outcome]) -> None:
        """Copies a step's outputs into the requests. A key that is unknown was removed in the meantime."""
        requests, now = self._requests, time.monotonic()
        if report.stats.preemptions != self.stats.preemptions:
            for key in requests.keys() - report.keys:
                if requests[key].row >= 0:
                    self._context.remove(requests[key])
        self.stats = report.stats
        for key, count in report.cached_tokens.items():
            if key in requests and requests[key].cached_tokens is None:
                requests[key].cached_tokens = count
        for key, ends in report.details.items():
            for each, end in zip(requests[key].details, ends, strict=True) if key in requests else ():
                each += end
        on_trial = self.on_trial
        for key, token, piece in zip(report.keys, report.tokens, report.pieces, strict=True):
            if (request := requests.get(key)) is None:
                continue
            if request.row < 0:
                self._context.add(request)
            if token != NO_TOKEN:
                request.token_ids.append(token)
                request.token_times.append(now)
                request.pieces.append(piece)
                if request is on_trial:
                    self.on_trial = None
            outcomes[request] = Outcome(request)
        for key, (reason, exception) in report.endings.items():
            if (request := requests.get(key)) is not None:
                self.forget(request)
                outcomes[request] = Outcome(request, reason, exception)
        if report.answers_call:
            self.unanswered_calls -= 1
            self.call_error = report.call_error
