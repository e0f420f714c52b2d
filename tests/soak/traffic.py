"""Rounds of traffic under changes and kills, each followed by an idle gap in which the server must hold nothing."""

import asyncio
import math
import random
import time
from dataclasses import dataclass

from tests.soak import calls, changes, refusals
from tests.soak.bulk_job import bulk_job
from tests.soak.connection import Connection
from tests.soak.expectations import PASSING, REPLACED, Question, ServerState
from tests.soak.processes import Processes
from tests.soak.resources import measure
from tests.soak.tally import HANG_S, Tally

BURST_CALLS = (*calls.UNARY, *calls.STREAMING, calls.triton_grpc_rows, *refusals.REFUSED)
DENSE_CLIENTS = 128  # these and a bulk job fit in the queue
# The cheapest calls weigh most.
DENSE_CALLS = {
    calls.openai_completion: 156,
    calls.triton_http: 14,
    calls.triton_grpc: 6,
    calls.triton_grpc_unary_on_stream: 2,
    calls.openai_response: 8,
    calls.openai_chat: 5,
    **dict.fromkeys((*calls.STREAMING, *refusals.REFUSED), 1),
}
ROWS_IN_A_CALL = 4
BULK_ROWS = 200
_ZERO_WHEN_IDLE = ("requests_running", "requests_waiting", "kv_blocks_used")


@dataclass(frozen=True)
class Plan:
    requests: int
    rounds: int
    rounds_with_kills: int  # the first ones
    replicas: int = 2
    seed: int = 0
    seconds: float = math.inf  # each round's dense phase ends early, once its share of this has passed
    bursts: tuple[int, ...] = (1, 10, 40, 80, 120, 160, 400)  # in each round; the largest overflows the queue


class Traffic:
    def __init__(self, launcher, plan, cases, folder):
        self.faults = []
        self.requests = Tally(self.faults)  # each is a call on the wire
        self.others = Tally(self.faults)  # changes, kills and bulk jobs
        self.samples = []  # for each round, what each part of the server held after it
        self.metrics = {}
        self._state = ServerState()
        self.processes = Processes(launcher, self._state, plan.replicas)
        self._ports, self._plan, self._folder = launcher.ports, plan, folder
        self._varied_cases, self._short_cases = cases
        self._draw = random.Random(plan.seed)
        self._sent = 0

    async def run(self):
        self._start = time.monotonic()
        self._server = Connection(self._ports)
        try:
            await changes.replace_adapter(self._server, self._state)
            for number in range(self._plan.rounds):
                await self._round(number)
                if self.faults:
                    return
                await self._take_idle_sample()
                held = "; ".join(
                    f"{part} {each.resident_mib} MiB, {each.descriptors} descriptors"
                    for part, each in self.samples[-1].items()
                )
                print(f"{time.monotonic() - self._start:5.0f} s: {self._sent} requests; {held}", flush=True)
        finally:
            await self._server.close()

    async def _round(self, number):
        share = (number + 1) / self._plan.rounds
        self._goal, self._deadline = share * self._plan.requests, self._start + share * self._plan.seconds
        async with asyncio.TaskGroup() as tasks:
            traffic = tasks.create_task(self._bursts_then_dense())
            work = [traffic, *(tasks.create_task(self._kill(kill, traffic)) for kill in self._kills(number))]
            if number % 3 == 0:
                tasks.create_task(self._bulk_job())
            for series in changes.SERIES:
                tasks.create_task(self._keep_changing(series, work))

    async def _bursts_then_dense(self):
        with self._state.queue_may_fill.holding(True):
            async with asyncio.TaskGroup() as tasks:
                for size in self._draw.sample(self._plan.bursts, len(self._plan.bursts)):
                    burst = [tasks.create_task(self._burst_call()) for _ in range(size)]
                    while sum(not call.done() for call in burst) > size // 4:
                        await asyncio.sleep(0.05)
        await asyncio.gather(*(self._dense_client() for _ in range(DENSE_CLIENTS)))

    async def _burst_call(self):
        draw = self._draw
        call = draw.choice(BURST_CALLS)
        rows = ROWS_IN_A_CALL if call is calls.triton_grpc_rows else 1
        options = {"stall": True} if call in calls.STREAMING and draw.random() < 0.1 else {}
        cancel_after = draw.expovariate(5) if draw.random() < 0.12 else None
        await self._request(call, self._questions(self._varied_cases, rows), cancel_after, **options)

    async def _dense_client(self):
        kinds = [call for call, weight in DENSE_CALLS.items() for _ in range(weight)]
        while self._sent < self._goal and time.monotonic() < self._deadline and not self.faults:
            outcome = await self._request(self._draw.choice(kinds), self._questions(self._short_cases, 1))
            if outcome != "right":  # or an outage's quick refusals would make up the count
                await asyncio.sleep(0.5 if outcome == "no replica up" else 0.05)

    def _questions(self, cases, count, adapters=(None, None, None, REPLACED, REPLACED, PASSING)):
        return [Question(self._state, self._draw.choice(cases), self._draw.choice(adapters)) for _ in range(count)]

    def _request(self, call, questions, cancel_after=None, **options):
        self._sent += 1
        return self.requests.judge(call.__name__, call(self._server, *questions, **options), questions, cancel_after)

    async def _bulk_job(self):
        questions = self._questions(self._varied_cases, BULK_ROWS, (None, REPLACED))
        await self.others.judge("bulk_job", bulk_job(self._folder, self._server, *questions), [])

    async def _keep_changing(self, series, work):
        """At least once through, and always to the series' end."""
        while True:
            for step in series:
                if not callable(step):
                    await asyncio.wait(work, timeout=self._draw.expovariate(1 / step))
                    continue
                outcome = None
                while outcome != "right" and not self.faults:
                    await asyncio.sleep(0 if outcome is None else 1)
                    question = Question(self._state)
                    outcome = await self.others.judge(step.__name__, step(self._server, self._state), [question])
            if self.faults or all(task.done() for task in work):
                return

    def _kills(self, number):
        if number >= self._plan.rounds_with_kills:
            return []
        processes = self.processes
        kills = [processes.kill_tritons_python if number % 2 else processes.kill_triton]
        if self._plan.replicas > 1:
            # All of them only once, as a bulk job would not outlast the growing pauses before their restarts.
            kills.append(processes.kill_all_replicas if number == 1 else processes.kill_replica)
        return kills

    async def _kill(self, kill, traffic):
        """During the bursts, or early in the dense phase."""
        moment = self._sent + self._draw.uniform(0, min(2 * sum(self._plan.bursts), self._goal - self._sent))
        while self._sent < moment and not traffic.done():
            await asyncio.sleep(0.05)
        await asyncio.sleep(self._draw.uniform(0, 0.2))
        await self.others.judge(kill.__name__, kill(self._server), [])

    async def _take_idle_sample(self):
        await self._server.close()  # so that open connections do not count as held
        self._server = Connection(self._ports)
        await asyncio.sleep(2.5)  # and nor do the launcher's own to Triton, which stay open for up to 2 s
        deadline = time.monotonic() + HANG_S
        while True:
            self.metrics = metrics = await asyncio.wait_for(self._server.metrics(), HANG_S)
            if not (held := {name: metrics[name] for name in _ZERO_WHEN_IDLE if metrics[name]}):
                break
            if time.monotonic() > deadline:
                self.faults.append(f"with no call open, the server still has {held}")
                break
            await asyncio.sleep(0.1)
        if (seen := (metrics["weights_version"], metrics["adapters"])) != (due := (self._state.version.value, 1)):
            self.faults.append(f"the version and the number of adapters are {seen}, not {due}")
        self.samples.append({part: measure(members) for part, members in self.processes.by_part().items()})
