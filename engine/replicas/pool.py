"""Runs an engine's requests on replicas, and moves them when one dies."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterable

from engine.concurrency.engine_thread import EngineThread
from engine.errors import EngineError, EngineUnavailableError, StepError
from engine.execution.context import InferenceContext
from engine.execution.executor import Deliver, Executor, Outcome, with_adapter
from engine.models.lora import Lora
from engine.models.versions import WeightVersion
from engine.replicas.backlog import Backlog
from engine.replicas.fleet import Fleet
from engine.replicas.messages import Call, CatchUp, Failed, Received, Report
from engine.replicas.proxy import ReplicaProxy
from engine.replicas.supervisor import Up
from engine.request import Request
from engine.result import EngineStats

logger = logging.getLogger(__name__)

OUTAGE_TIMEOUT = 60.0  # how long accepted requests wait while no replica is up
MAX_FAILED_STARTS = 3  # in a row, by every replica, before the engine gives up

_COUNTERS = ("preemptions", "prefix_hit_tokens", "prefill_tokens", "steps", "drafted_tokens", "accepted_tokens")
_GAUGES = ("used_kv_blocks", "cached_kv_blocks", "total_kv_blocks")


class ReplicaPool(Executor):
    """Its context mirrors the rows of all replicas."""

    def __init__(self, fleet: Fleet) -> None:
        self.preparer = fleet.preparer
        self.description = fleet.description
        self.context = InferenceContext(fleet.size * fleet.max_batch_size, fleet.preparer.max_seq_len, self.stats)
        self.replicas: dict[int, ReplicaProxy] = {}  # those that are up, by index
        self.version = fleet.version
        self._catching_up: dict[int, tuple[ReplicaProxy, CatchUp]] = {}
        self._fleet = fleet
        self._backlog = Backlog(fleet.max_batch_size)
        self._outcomes: dict[Request, Outcome] = {}  # one for each request, until delivered
        self._keeps_stepping = False
        self._collect_is_posted = False
        self._deaths = 0
        self._failed_starts = [0] * fleet.size
        self._earlier_counts: Counter[str] = Counter()
        for index, up in fleet.started.items():
            self._add_replica(index, ReplicaProxy(up, self.context))

    def attach(self, thread: EngineThread, deliver: Deliver) -> None:
        self._thread, self._deliver = thread, deliver
        self._fleet.on_event = self._post_collect
        self._post_collect()

    def add(self, request: Request) -> None:
        self._backlog.add(request)

    def remove(self, request: Request, *, tainted: bool) -> None:
        self._outcomes.pop(request, None)
        self._backlog.remove(request)
        for replica in self.replicas.values():
            if request in replica.keys:
                replica.remove(request)

    def keep_stepping(self, wanted: bool) -> None:
        self._keeps_stepping = wanted
        self._backlog.dispatch(list(self.replicas.values()))
        self._flush()

    def preparing(self) -> Iterable[Request]:
        return [request for replica in self.replicas.values() for request in replica.compiling]

    def step(self) -> list[Outcome]:
        """One step of each replica that has a request."""
        self._read_events(wait=not self.replicas)  # or a caller's step loop would spin through an outage
        self._admit_replicas()
        self.keep_stepping(self._keeps_stepping)
        self.apply_context()
        self._call(Call("step"), [replica for replica in self.replicas.values() if replica.load])
        return self._take_outcomes()

    def apply_context(self) -> None:
        for replica in self.replicas.values():
            replica.write_rows()
        self._flush()

    def set_sleep_level(self, level: int) -> None:
        if level != self.sleep_level:
            try:
                self._call(Call("set_sleep_level", (level,)), self.replicas.values())
                self.sleep_level = level
            finally:  # for one that woke while another could not
                self._call(Call("set_sleep_level", (self.sleep_level,)), self.replicas.values())

    def change_adapter(self, adapter: int, lora: Lora | None) -> None:
        if lora is not None:
            self._require_replica()
        try:
            self._call(Call("change_adapter", (adapter, lora)), self.replicas.values())
        except Exception:
            if lora is not None:  # some may have taken it
                self._call(Call("change_adapter", (adapter, None)), self.replicas.values())
            raise
        self.adapters = with_adapter(self.adapters, adapter, lora)

    def use_weights(self, version: WeightVersion) -> None:
        """No replica drops its weights until each has loaded the new ones."""
        self._require_replica()
        try:
            self._call(Call("stage_weights", (version,)), self.replicas.values())
            self._require_replica()  # or they may be what ended the last one
        except Exception:
            self._call(Call("commit_weights", (False,)), self.replicas.values())
            raise
        self.version = version
        self._call(Call("commit_weights", (True,)), self.replicas.values())

    def forget_prefixes(self) -> None:
        self._call(Call("forget_prefixes"), self.replicas.values())

    def stats(self) -> EngineStats:
        replicas, dead = list(self.replicas.values()), self._earlier_counts
        sums = {name: dead[name] + sum(getattr(each.stats, name) for each in replicas) for name in _COUNTERS + _GAUGES}
        own = {"running": len(self.context), "replicas": len(replicas), "replica_deaths": self._deaths}
        return dataclasses.replace(self._fleet.first_stats, **sums, **own)  # type: ignore[arg-type]

    def close(self, *, crashed: bool) -> None:
        self._fleet.close()
        self.replicas = {}

    def _require_replica(self) -> None:
        if self.outage is not None:
            raise EngineUnavailableError(self.outage)

    def _post_collect(self) -> None:
        if not self._collect_is_posted:
            self._collect_is_posted = True
            self._thread.post(self._collect)

    def _collect(self) -> None:
        self._collect_is_posted = False
        self._read_events()
        self._admit_replicas()
        if min(self._failed_starts) >= MAX_FAILED_STARTS:
            raise EngineUnavailableError(self.outage)  # which ends the engine
        self._deliver(self._take_outcomes())

    def _take_outcomes(self) -> list[Outcome]:
        outcomes, self._outcomes = self._outcomes, {}
        return list(outcomes.values())

    def _flush(self) -> None:
        for replica in self.replicas.values():
            replica.flush(self._keeps_stepping)

    def _call(self, call: Call, replicas: Iterable[ReplicaProxy]) -> None:
        """Holds the engine thread, as the same work would without replicas. One that dies is not waited for."""
        replicas = list(replicas)
        for replica in replicas:
            replica.call(call)
        self._flush()
        while self._thread.failure is None and any(replica.unanswered_calls for replica in replicas):
            self._read_events(wait=True)
        for replica in replicas:
            if replica.call_error is not None:
                raise replica.call_error

    def _read_events(self, *, wait: bool = False) -> None:
        for index, event in self._fleet.take_events(wait=wait):
            match event:
                case Report() if index in self._catching_up:
                    self._catching_up[index][0].apply_report(event, {})
                case Report():
                    self.replicas[index].apply_report(event, self._outcomes)
                case Received(keys):
                    self.replicas[index].in_transit.difference_update(keys)
                case Up():
                    self._catch_up(index, ReplicaProxy(event, self.context))
                case Failed(error):
                    self._handle_death(index, error)

    def _catch_up(self, index: int, replica: ReplicaProxy) -> None:
        assert self.version is not None
        replica.call(state := CatchUp(self.version, self.adapters, self.sleep_level))
        replica.flush(keep_stepping=False)
        self._catching_up[index] = replica, state

    def _admit_replicas(self) -> None:
        """Never in the middle of a change, which a replica would miss. One that missed any catches up again."""
        for index, (replica, state) in list(self._catching_up.items()):
            if replica.unanswered_calls:
                continue
            if (
                state.version is self.version
                and state.adapters is self.adapters
                and state.sleep_level == self.sleep_level
            ):
                self._add_replica(index, self._catching_up.pop(index)[0])
            else:
                self._catch_up(index, replica)

    def _add_replica(self, index: int, replica: ReplicaProxy) -> None:
        level = logging.WARNING if self._deaths else logging.INFO  # whoever saw the death should see the recovery
        logger.log(level, "Replica %d is up (%s)", index, replica.name)
        self.replicas = dict(sorted({**self.replicas, index: replica}.items()))
        self._failed_starts[index], self.outage = 0, None

    def _handle_death(self, index: int, error: Exception) -> None:
        self._catching_up.pop(index, None)
        if (replica := self.replicas.pop(index, None)) is None:
            logger.error("Replica %d could not start: %s", index, error)
            self._failed_starts[index] += 1
        else:
            self._earlier_counts.update({name: getattr(replica.stats, name) for name in _COUNTERS})
            logger.error("Replica %d (%s) died with %d requests: %s", index, replica.name, replica.load, error)
            self._deaths += 1
            replica.unanswered_calls = 0
            problem = f"two replicas died while they held this request; the second: {error}"
            self._fail(self._backlog.take_back(replica), StepError(problem))
            if not self.replicas:
                self._thread.loop.call_later(OUTAGE_TIMEOUT, self._thread.guard, self._give_up_waiting, self._deaths)
        if not self.replicas:
            self.outage = f"no replica is up; the last to fail: {error}"

    def _give_up_waiting(self, deaths: int) -> None:
        if self.outage is not None and deaths == self._deaths:  # it is still the same outage
            self._fail(self._backlog.take_all(), EngineUnavailableError(self.outage))
            self._deliver(self._take_outcomes())

    def _fail(self, requests: list[Request], error: EngineError) -> None:
        self._outcomes.update({request: Outcome(request, [], "error", error) for request in requests})
