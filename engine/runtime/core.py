"""The life of requests on the engine thread: accept, step, finish, and sleep in between."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial

from engine.concurrency.engine_thread import EngineThread, Reply
from engine.concurrency.sync_async import Wakeups
from engine.config import EngineConfig
from engine.errors import (
    EngineError,
    EngineSuspendedError,
    EngineUnavailableError,
    InvalidRequestError,
    StepError,
    describe,
)
from engine.execution.executor import AWAKE, CACHE_LEVEL, WEIGHTS_LEVEL, Executor, Outcome
from engine.execution.prepare import preparation_cost
from engine.models.lora import Lora
from engine.models.versions import Update
from engine.request import Request
from engine.result import FinishReason, InferenceRequest
from engine.runtime.adapters import Adapters
from engine.runtime.channel import Channel, timeout_error
from engine.runtime.intake import Intake

logger = logging.getLogger(__name__)

# Preparation that costs more than this many microseconds leaves the engine thread.
INLINE_PREPARATION = 2000


def _reply_to(replies: list[Reply[None]]) -> None:
    while replies:
        replies.pop().settle(lambda: None)


class Core:
    """All but `post_abort` and `stalled_seconds` runs on the engine thread.

    It never refers to the engine, so that can be collected.
    """

    def __init__(self, executor: Executor, config: EngineConfig) -> None:
        self.executor = executor
        self.adapters = Adapters(executor, config.max_adapter_bytes)
        self.intake = Intake(config.max_queued_requests, executor.context.__len__)
        self.thread = EngineThread(self._shut_down)
        self.drivers = 0  # callers of `run_engine`, for whom every request is stepped
        self.is_suspended = False
        self.observers: list[Callable[[InferenceRequest], None]] = []
        self._preparing: set[Channel] = set()
        self._scheduled: dict[Request, Channel] = {}
        self._automatic: set[Channel] = set()
        self._held: dict[Channel, None] = {}  # until the engine wakes
        self._sleep_wanted = AWAKE  # the level asked for; requests accepted before that still finish
        self._updates: list[tuple[Update, Reply[int]]] = []  # they wait for the requests that have begun
        self._after_update: dict[Channel, None] = {}
        self._unloading: list[tuple[int, list[Channel], Reply[None]]] = []  # each with the requests that it waits for
        self._after_sleep: list[Reply[None]] = []
        self._after_preparation: list[Reply[None]] = []
        self._last_step_end = 0.0
        self._last_progress = 0.0
        self._wakeups = Wakeups()
        self.wake_readers = self._wakeups.send
        executor.attach(self.thread, self._deliver)

    def stalled_seconds(self) -> float:
        oldest = self.intake.oldest_runnable()
        if oldest is None or self.executor.sleep_level:
            return 0.0
        return max(0.0, time.monotonic() - max(self._last_progress, oldest.runnable_since))

    def accept(self, channels: list[Channel]) -> None:
        channels = [channel for channel in channels if channel in self.intake]
        for channel in channels:
            if not self._assign_adapter(channel):
                continue
            deadline = channel.request.deadline
            if deadline is not None:
                channel.timer = self.thread.loop.call_at(deadline, self.thread.guard, self._expire, channel)
            if self._sleep_wanted and deadline is None:
                problem = "the engine is asleep; call wake_up, or give the request a timeout to wait for it"
                self._finish(channel, "error", EngineUnavailableError(problem))
            elif self._sleep_wanted:
                self._held[channel] = None
            elif self.is_suspended and channel.automatic and deadline is None:
                problem = "the engine is suspended; call resume, or give the request a timeout to wait for it"
                self._finish(channel, "error", EngineSuspendedError(problem))
        if not self._sleep_wanted:
            self._prepare([channel for channel in channels if channel in self.intake])
        self._after_change()

    def post_abort(self, *channels: Channel) -> None:
        """From any thread, finalizers included. The ids are free for reuse at once."""
        self.thread.post(self.abort, *channels)
        for channel in channels:
            channel.abort_wanted = True

    def abort(self, *channels: Channel) -> None:
        for channel in channels:
            self._finish(channel, "abort")
        self._after_change()

    def drive(self, *channels: Channel) -> None:
        """From now on these need no step calls."""
        for channel in channels:
            channel.automatic = True
            if channel.request in self._scheduled:
                self._automatic.add(channel)
        self._after_change()

    def drive_unless_stepped(self, channel: Channel, since: float) -> None:
        """Judged here, between steps, so that one long step is not mistaken for none."""
        if self._last_step_end < since:
            self.drive(channel)

    def add_drivers(self, count: int) -> None:
        self.drivers += count
        self._after_change()

    def when_prepared(self, reply: Reply[None]) -> None:
        """Replies once each request that waits for step calls has reached the scheduler."""
        self._after_preparation.append(reply)
        self._after_change()

    def step(self) -> None:
        self._deliver(self.executor.step())

    def go_to_sleep(self, level: int, reply: Reply[None]) -> None:
        if self.is_suspended:  # its requests could never finish
            reply.settle(self.check_not_suspended)
            return
        self._sleep_wanted = max(self._sleep_wanted, level)
        self._after_sleep.append(reply)
        self._after_change()

    def wake_up(self) -> None:
        """If this raises, the engine sleeps on, and a later call can try again."""
        try:
            self.wake_weights()
            self.executor.set_sleep_level(AWAKE)
        finally:
            self._sleep_wanted = AWAKE if self.is_suspended else self.executor.sleep_level
        self.is_suspended = False
        _reply_to(self._after_sleep)
        self._last_progress = time.monotonic()
        held, self._held = list(self._held), {}
        self._prepare([channel for channel in held if self._assign_adapter(channel)])  # it may have been replaced
        self._after_change()

    def wake_weights(self) -> None:
        """It sleeps on, at level 1."""
        executor = self.executor
        if executor.sleep_level == WEIGHTS_LEVEL:
            if executor.version is not None and (current := executor.version.reread()) != executor.version:
                executor.use_weights(current)
            executor.set_sleep_level(CACHE_LEVEL)
        self._sleep_wanted = min(self._sleep_wanted, CACHE_LEVEL)

    def update_weights(self, update: Update, reply: Reply[int]) -> None:
        if self.is_suspended and (self._scheduled or self._preparing):  # they would go on with other weights
            reply.fail(EngineSuspendedError("the engine is suspended with requests; call resume, or abort them"))
            return
        self._updates.append((update, reply))
        self._after_change()

    def load_adapter(self, name: str, lora: Lora, replace: bool, reply: Reply[None]) -> None:
        old = self.adapters.ids.get(name)
        try:
            channels = [] if old is None else self._requests_of(old)
            self.adapters.load(name, lora, replace)
        except Exception as error:
            reply.fail(error)
            return
        if old is None:
            reply.settle(lambda: None)
        else:
            self._unloading.append((old, channels, reply))
            self._after_change()

    def unload_adapter(self, name: str, reply: Reply[None]) -> None:
        try:
            adapter = self.adapters.find(name, "name")
            channels = self._requests_of(adapter)
        except EngineError as error:
            reply.fail(error)
            return
        self.adapters.forget_name(name)
        self._unloading.append((adapter, channels, reply))
        self._after_change()

    def suspend(self) -> None:
        if self._updates or self._unloading:
            raise EngineUnavailableError("the engine cannot be suspended while its weights or adapters change")
        if self._sleep_wanted:
            raise EngineUnavailableError("the engine is asleep, so it cannot be suspended; call wake_up first")
        self.is_suspended = True
        self._after_change()
        self.executor.set_sleep_level(CACHE_LEVEL)

    def resume(self) -> None:
        if self.is_suspended:
            self.wake_up()

    def check_not_suspended(self) -> None:
        if self.is_suspended:
            raise EngineSuspendedError("the engine is suspended; call resume")

    def reset(self) -> None:
        self.abort(*self.intake.all())
        self.executor.forget_prefixes()
        self.executor.context.reset_counters()

    def _assign_adapter(self, channel: Channel) -> bool:
        try:
            self.adapters.assign(channel.request)
        except InvalidRequestError as error:
            self._finish(channel, "error", error.with_traceback(None))
        return channel in self.intake

    def _requests_of(self, adapter: int) -> list[Channel]:
        """Those that its unloading must wait for. Not those that wait for `wake_up`, which its caller may call next."""
        if channels := [
            each for each in self.intake.all() if each.request.adapter == adapter and each not in self._held
        ]:
            self.check_not_suspended()
        return channels

    def _apply_changes(self) -> None:
        """Those that no request holds up any more."""
        for unloading in self._unloading[:]:
            adapter, channels, reply = unloading
            while channels and channels[-1] not in self.intake:
                channels.pop()
            if not channels:
                self._unloading.remove(unloading)
                reply.settle(partial(self.executor.change_adapter, adapter, None))
        if self._updates and not self._scheduled and not self._preparing:
            updates, self._updates = self._updates, []
            for update, answer in updates:
                answer.settle(partial(self._update_now, update))
            self._last_progress = time.monotonic()
            waiting, self._after_update = list(self._after_update), {}
            self._prepare(waiting)

    def _update_now(self, update: Update) -> int:
        assert self.executor.version is not None
        self.executor.use_weights(self.executor.version.updated(update))
        return self.executor.weights_version

    def _prepare(self, channels: list[Channel]) -> None:
        if self._updates:
            self._after_update.update(dict.fromkeys(channels))
            return
        for channel in channels:
            channel.request.weights_version = self.executor.weights_version
        self._preparing.update(channels)
        self._prepare_prompts([channel for channel in channels if self._load_grammar(channel)])

    def _load_grammar(self, channel: Channel) -> bool:
        then = partial(self.thread.post, self._after_compiling, channel)
        if self.executor.preparer.load_grammar(channel.request, self.thread, lambda: channel.result is None, then):
            return True
        channel.runnable_since = math.inf
        return False

    def _after_compiling(self, channel: Channel) -> None:
        channel.runnable_since = time.monotonic()
        self._prepare_prompts([channel])

    def _prepare_prompts(self, channels: list[Channel]) -> None:
        if sum(preparation_cost(channel.request) for channel in channels) <= INLINE_PREPARATION:
            self._schedule(self._tokenize(channels))
        else:
            self.thread.tokenizing.post(partial(self._prepare_elsewhere, channels))

    def _prepare_elsewhere(self, channels: list[Channel]) -> None:
        self.thread.post(self._schedule, self._tokenize(channels))

    def _tokenize(self, channels: list[Channel]) -> dict[Channel, EngineError | None]:
        """Touches only these requests, so any thread may run it."""
        errors: dict[Channel, EngineError | None] = dict.fromkeys(channels)
        for channel in channels:
            try:
                if channel.result is None:
                    self.executor.preparer.prepare(channel.request)
            except InvalidRequestError as error:
                errors[channel] = error.with_traceback(None)
            except Exception as error:
                errors[channel] = InvalidRequestError("prompt", f"cannot be read: {describe(error)}")
        return errors

    def _schedule(self, errors: dict[Channel, EngineError | None]) -> None:
        for channel, error in errors.items():
            request = channel.request
            if channel not in self._preparing:
                continue
            if error is not None:
                self._finish(channel, "error", error)
            elif request.deadline is not None and request.deadline <= time.monotonic():
                self._finish(channel, "timeout", timeout_error(request))
            elif not request.needs_model:
                self._finish(channel, "length")
            elif self.executor.outage is not None:
                self._finish(channel, "error", EngineUnavailableError(self.executor.outage))
            else:
                self._preparing.remove(channel)
                self._scheduled[request] = channel
                self.executor.add(request)
                if channel.automatic:
                    self._automatic.add(channel)
        self._after_change()

    def _deliver(self, outcomes: list[Outcome]) -> None:
        self._last_step_end = time.monotonic()
        if outcomes:
            self._last_progress = self._last_step_end
        for outcome in outcomes:
            channel = self._scheduled[outcome.request]
            if outcome.finish_reason is not None:
                self._finish(channel, outcome.finish_reason, outcome.exception)
            elif channel.streams and outcome.tokens and channel.publish(self._wakeups):
                continue  # its reader has come back since the last token
            elif channel.is_abandoned():
                self._finish(channel, "abort")
        self._after_change()

    def _expire(self, channel: Channel) -> None:
        self._finish(channel, "timeout", timeout_error(channel.request))
        self._after_change()

    def _finish(self, channel: Channel, reason: FinishReason, exception: EngineError | None = None) -> None:
        if channel not in self.intake:
            return
        if self._scheduled.pop(channel.request, None) is not None:
            self.executor.remove(channel.request, tainted=isinstance(exception, StepError))
        self.intake.discard(channel)  # only now: after a crash, the intake is the list of whom to tell
        self._preparing.discard(channel)
        self._automatic.discard(channel)
        self._held.pop(channel, None)
        self._after_update.pop(channel, None)
        if channel.timer is not None:
            channel.timer.cancel()
        self._announce(channel, reason, exception)

    def _announce(self, channel: Channel, reason: FinishReason, exception: EngineError | None) -> None:
        channel.finish(reason, exception, self._wakeups)
        assert channel.result is not None
        for observer in self.observers:
            try:
                observer(channel.result)
            except Exception:
                logger.exception("An observer failed")

    def _after_change(self) -> None:
        """Ends every change of state: wakes whoever it concerns, and sees to what comes next."""
        self.intake.room_changed.notify(self._wakeups)
        if self._updates or self._unloading:
            self._apply_changes()
        is_driven = self.drivers or self._sleep_wanted or self._updates or self._unloading
        has_work = bool(self._automatic or (self._scheduled and is_driven))
        keeps_stepping = has_work and not self.is_suspended
        # Readers would take the GIL just when the GPU needs its next launch, so they get the time of the wait for it.
        if not (keeps_stepping and self.executor.call_after_launch(self.wake_readers)):
            self.wake_readers()
        if self._sleep_wanted and not self._scheduled and not self._preparing:
            self.executor.set_sleep_level(self._sleep_wanted)
            _reply_to(self._after_sleep)
        self.executor.keep_stepping(keeps_stepping)
        if self._after_preparation:  # only now, when the replicas have been given their requests
            elsewhere = [self._scheduled[request] for request in self.executor.preparing()]
            if all(channel.automatic for channel in (*self._preparing, *self._after_update, *elsewhere)):
                _reply_to(self._after_preparation)

    def _shut_down(self) -> None:
        """Tells the callers first and trusts no other state, as a crash may have left it half changed."""
        failure = self.thread.failure if self.thread.crashed else None
        for channel in self.intake.all():
            self.intake.discard(channel)
            self._announce(channel, "error" if failure else "abort", failure)
        self.intake.room_changed.notify(self._wakeups)
        self.thread.changed.notify(self._wakeups)
        self._wakeups.send()
        for request in self._scheduled if failure is None else ():
            self.executor.remove(request, tainted=False)
        self.executor.preparer.close()
        self.executor.close(crashed=failure is not None)
        self._updates.clear()  # which deletes their files
        if self.executor.version is not None:
            self.executor.version.updates.clear()
