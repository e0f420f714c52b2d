"""What the two engines share of Megatron's step API, in which the caller decides when steps run."""

import contextlib
import itertools
import time
from collections import OrderedDict, deque
from typing import NamedTuple, TypedDict

from engine.api.base import InferenceEngine
from engine.api.future import RequestFuture, SteppedChannel
from engine.api.stream import Stream
from engine.api.submit import checked_id, submit
from engine.concurrency.sync_async import Procedure, run_async, run_blocking
from engine.config import EngineConfig
from engine.errors import InvalidRequestError
from engine.execution.loading import LoadedModel
from engine.params import SamplingParams
from engine.pooling.loading import PoolingModel
from engine.replicas.fleet import Fleet
from engine.request import Request
from engine.result import InferenceRequest, RequestId
from engine.runtime.channel import Channel


class StepResult(TypedDict):
    active_request_ids: list[RequestId]
    finished_request_records: list[InferenceRequest]
    step_time: float
    cuda_graph_request_count: int | None


class DecodeOnly(NamedTuple):
    """Whether a step read no prompt, or None if no step ran. A call reports the step that it ran, so the two agree."""

    consumed: bool | None
    launched: bool | None

    def __bool__(self) -> bool:
        return bool(self.consumed)


class SteppableEngine(InferenceEngine):
    decode_only = DecodeOnly(None, None)  # of the last step call
    capture_stats = None  # Megatron times its capture of CUDA graphs, and we do not

    def __init__(self, model: LoadedModel | Fleet | PoolingModel, config: EngineConfig) -> None:
        super().__init__(model, config)
        self._memory = config.max_queued_requests + model.max_batch_size
        self._added: OrderedDict[RequestId, SteppedChannel] = OrderedDict()
        self._ids = itertools.count()  # for requests that come without one
        self._unfinished: set[Request] = set()
        self._unreported: deque[InferenceRequest] = deque(maxlen=self._memory)

    def step_modern(self) -> StepResult:
        """Runs exactly one step, and reports the added requests that finished since the last report."""
        return run_blocking(self._step())

    async def async_step(self) -> StepResult:
        return await run_async(self._step())

    def step(
        self, sampling_params: SamplingParams | None = None
    ) -> tuple[list[InferenceRequest], list[InferenceRequest], float]:
        """The active requests, the finished ones and the time. Requests keep their own parameters."""
        report = self.step_modern()
        channels = filter(None, map(self._core.intake.get, report["active_request_ids"]))
        active = [channel.request.snapshot() for channel in channels]
        return active, report["finished_request_records"], report["step_time"]

    def has_unfinished_requests(self) -> bool:
        """Also true while a finished request is still to be reported, so a step loop misses none."""
        self._thread.check_process()
        # In the order in which a finishing request passes through them, so it is always seen in one.
        return bool(len(self._core.intake) or self._unfinished or self._unreported)

    async def run_engine_async(self) -> list[InferenceRequest]:
        """Runs the requests added so far to their end, and reports them."""
        return await run_async(self._drain())

    def get_request(self, request_id: RequestId) -> InferenceRequest:
        """The result, or what the request has so far."""
        self._thread.check_process()
        channel = self._core.intake.get(checked_id(request_id)) or self._find_added(request_id)
        return channel.result or channel.request.snapshot()

    def get_stream_generator(self, request_id: RequestId) -> Stream:
        """The outputs of an added request, from its first token."""
        self._thread.check_process()
        return Stream(self, self._core, self._find_added(request_id))

    def reset(self) -> None:
        """Aborts every request, and forgets finished requests and cached prefixes."""
        self.run_on_engine_thread(self._core.reset)
        self._added.clear()
        self._unreported.clear()

    def suspend(self) -> None:
        """Frees the KV cache without waiting. Unfinished requests keep their tokens, and go on after `resume`."""
        run_blocking(self._thread.call(self._core.suspend))

    def resume(self) -> None:
        """Does nothing unless the engine is suspended."""
        run_blocking(self._thread.call(self._core.resume))

    async def shutdown(self) -> None:
        await self.aclose()

    def _add(self, request: Request) -> RequestFuture:
        self._thread.check_usable()
        core, unfinished, unreported = self._core, self._unfinished, self._unreported
        channel = SteppedChannel(core, request)
        future = RequestFuture(channel)

        def report(result: InferenceRequest) -> None:
            if not core.drivers:  # under `run_engine`, nobody collects reports
                unreported.append(result)
            unfinished.discard(request)

        channel.report, channel.on_finish = report, future.settle
        try:
            unfinished.add(request)
            submit(core, [channel])
        except BaseException:
            unfinished.discard(request)
            core.post_abort(channel)
            raise
        self._added.pop(request.id, None)
        self._added[request.id] = channel
        if len(self._added) > self._memory:
            self._added.popitem(last=False)
        return future

    def _find_added(self, request_id: RequestId) -> Channel:
        request_id = checked_id(request_id)
        channel = self._added.get(request_id) or self._core.intake.get(request_id)
        if not isinstance(channel, SteppedChannel):
            raise InvalidRequestError("request_id", f"{request_id!r} is not a request from add_request")
        return channel

    def _step(self) -> Procedure[StepResult]:
        yield from self._thread.ask(self._core.when_prepared)
        step_time, active = yield from self._thread.call(self._timed_step)
        self._thread.check_usable()
        return StepResult(
            active_request_ids=active,
            finished_request_records=self._take_unreported(),
            step_time=step_time,
            cuda_graph_request_count=None,
        )

    def _timed_step(self) -> tuple[float, list[RequestId]]:
        self._core.check_not_suspended()
        before, start = self._core.executor.stats(), time.perf_counter()
        self._thread.guard(self._core.step)
        seconds, after = time.perf_counter() - start, self._core.executor.stats()
        decode_only = None if after.steps == before.steps else after.prefill_tokens == before.prefill_tokens
        self.decode_only = DecodeOnly(decode_only, decode_only)
        return seconds, self.context.request_ids

    def _drain(self) -> Procedure[list[InferenceRequest]]:
        self._thread.check_usable()
        self._thread.check_may_wait()
        self._core.check_not_suspended()
        channels = [channel for channel in self._core.intake.all() if isinstance(channel, SteppedChannel)]
        try:
            yield from self._thread.ask(self._core.when_prepared)  # so that they start as one batch
            self._thread.post(self._core.drive, *channels)
            for channel in channels:
                yield from channel.wait()
        except BaseException:
            self._core.post_abort(*channels)
            raise
        return sorted(self._take_unreported(), key=self._arrival)

    def _arrival(self, result: InferenceRequest) -> float:
        return channel.request.arrival if (channel := self._added.get(result.request_id)) else 0.0

    def _take_unreported(self) -> list[InferenceRequest]:
        taken = []
        with contextlib.suppress(IndexError):
            while True:
                taken.append(self._unreported.popleft())
        return taken
