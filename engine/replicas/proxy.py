"""The front's view of one live replica: the requests that it holds, and how far they have come."""

import itertools
import time
from collections import OrderedDict

from engine.execution.context import InferenceContext
from engine.execution.executor import Outcome
from engine.replicas.messages import NO_TOKEN, Add, Call, CatchUp, Command, KeepStepping, Remove, Report, WriteRow
from engine.replicas.supervisor import Up
from engine.request import Request

REMEMBERED_PREFIXES = 16384  # for each replica


class RecentPrefixes:
    """The hashes of a replica's latest requests. It is a guess at its cache, and a wrong one only costs time."""

    def __init__(self) -> None:
        self._hashes: OrderedDict[int, None] = OrderedDict()

    def add(self, hashes: list[int]) -> None:
        for each in hashes:
            self._hashes[each] = None
            self._hashes.move_to_end(each)
        while len(self._hashes) > REMEMBERED_PREFIXES:
            self._hashes.popitem(last=False)

    def strength(self, hashes: list[int]) -> int:
        return sum(1 << place for place, each in enumerate(hashes) if each in self._hashes)


class ReplicaProxy:
    """Commands wait for `flush`, so requests that arrive together start together."""

    def __init__(self, up: Up, context: InferenceContext) -> None:
        self.name = up.name
        self.stats = up.ready.stats
        self.prefixes = RecentPrefixes()
        self.keys: dict[Request, int] = {}
        self.retrying: Request | None = None  # one that may have crashed another replica, until it has a new token
        self.in_transit: set[int] = set()  # the keys of resumed requests that it may not have seen
        self.compiling: set[Request] = set()  # guided ones that its next step may not include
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
        if request.params.is_guided:
            self.compiling.add(request)
        self._commands.append(Add.of(key, request, resumed=resumed))

    def remove(self, request: Request) -> None:
        self._commands.append(Remove(self.keys[request]))
        self.forget(request)

    def forget(self, request: Request) -> None:
        del self._requests[self.keys.pop(request)]
        self.compiling.discard(request)
        if request.row >= 0:
            self._context.remove(request)
        if request is self.retrying:
            self.retrying = None

    def write_rows(self) -> None:
        active = ((key, request) for request, key in self.keys.items() if request.row >= 0)
        self._commands += [WriteRow(key, self._context.read(request)) for key, request in active]

    def call(self, call: Call | CatchUp) -> None:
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

    def apply_report(self, report: Report, outcomes: dict[Request, Outcome]) -> None:
        """Copies a step's outputs into the requests. A key that is unknown was removed in the meantime."""
        requests, now = self._requests, time.monotonic()
        if report.stats.preemptions != self.stats.preemptions:
            for key in requests.keys() - report.keys:
                if requests[key].row >= 0:
                    self._context.evict(requests[key])
        self.stats = report.stats
        if report.compiled in requests:
            self.compiling.discard(requests[report.compiled])
        for key, count in report.cached_tokens.items():
            if key in requests and requests[key].cached_tokens is None:
                requests[key].cached_tokens = count
        for key, ends in report.details.items():
            for each, end in zip(requests[key].details, ends, strict=True) if key in requests else ():
                each += end
        for key, token, piece in zip(report.keys, report.tokens, report.pieces, strict=True):
            if (request := requests.get(key)) is None:
                continue
            if request.row < 0:
                self._context.add(request)
                now = time.monotonic()  # its first token comes after that
            if (outcome := outcomes.get(request)) is None:
                outcome = outcomes[request] = Outcome(request, [])
            if token != NO_TOKEN:
                outcome.tokens.append(token)
                request.token_ids.append(token)
                request.token_times.append(now)
                request.pieces.append(piece)
                if request is self.retrying:
                    self.retrying = None
        for key, (reason, exception) in report.endings.items():
            if (request := requests.get(key)) is not None:
                self.forget(request)
                outcomes[request] = Outcome(
                    request, outcomes[request].tokens if request in outcomes else [], reason, exception
                )
        if report.answers_call:
            self.unanswered_calls -= 1
            self.call_error = report.call_error
