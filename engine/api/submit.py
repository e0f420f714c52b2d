"""The caller's side of handing requests to the engine thread."""

import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from engine.concurrency.sync_async import Procedure, wait_until
from engine.errors import InvalidRequestError, QueueFullError
from engine.params import SamplingParams
from engine.request import Request
from engine.result import InferenceRequest, RequestId
from engine.runtime.channel import Channel, current_task, timeout_error
from engine.runtime.core import Core

# How many requests to handle before an async caller's loop gets a turn.
GROUP_SIZE = 256


def new_request(prompt: Any, params: Any, request_id: Any = None, arrival: float | None = None) -> Request:
    request_id = uuid.uuid4().hex if request_id is None else checked_id(request_id)
    return Request(request_id, prompt, checked_params(params), arrival or time.monotonic())


def checked_params(params: Any) -> SamplingParams:
    if params is None:
        return SamplingParams()
    if not isinstance(params, SamplingParams):
        raise InvalidRequestError("sampling_params", f"must be SamplingParams, got {type(params).__name__}")
    return params


def checked_id(request_id: Any) -> RequestId:
    request_id = request_id.tolist() if hasattr(request_id, "tolist") else request_id
    if not isinstance(request_id, str | int):
        raise InvalidRequestError("request_id", f"must be text or an integer, got {type(request_id).__name__}")
    return request_id


def wrong_task(task: str, wanted: str) -> InvalidRequestError:
    kind = {"generate": "a language model", "embed": "an embedding model", "rerank": "a cross-encoder"}[task]
    return InvalidRequestError("model", f"is {kind}, which can {task} but cannot {wanted}")


def submit(core: Core, channels: list[Channel]) -> None:
    """Returns at once. Every channel that it accepts is sure to finish."""
    if core.executor.task != "generate" and channels[0].request.generates:
        raise wrong_task(core.executor.task, "generate")
    was_open = core.thread.failure is None
    core.intake.add(channels)
    core.thread.post(core.accept, channels)
    if (failure := core.thread.failure) is not None:  # the engine ended, and may have missed these
        is_abort = was_open and not core.thread.crashed  # as the engine thread ends those that it has seen
        for channel in channels:
            core.intake.discard(channel)
            channel.finish_now("abort" if is_abort else "error", None if is_abort else failure)


def pair_up(prompts: Any, params: Any) -> tuple[list[Any], list[Any]]:
    """The prompts as a list, and a list with each one's parameters."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise InvalidRequestError("prompts", f"must be a list of prompts, got {type(prompts).__name__}")
    prompts = list(prompts)
    if not isinstance(params, list | tuple):
        return prompts, [params] * len(prompts)
    if len(params) != len(prompts):
        raise InvalidRequestError("sampling_params", f"has {len(params)} entries for {len(prompts)} prompts")
    return prompts, list(params)


def generate(
    core: Core,
    prompts: Any,
    params: Any,
    wait_for_room: bool,
    abort_on_failure: bool,
    *,
    watch_task: bool = False,
    make: Callable[..., Request] = new_request,
) -> Procedure[list[InferenceRequest]]:
    """Leaving this early, by an error, a cancellation or Ctrl-C, aborts whatever it submitted."""
    core.thread.check_usable()
    core.thread.check_may_wait()
    prompts, params = pair_up(prompts, params)
    if not wait_for_room and len(prompts) > core.intake.capacity:
        raise InvalidRequestError("prompts", f"has {len(prompts)} entries; the limit is {core.intake.capacity}")
    arrival = time.monotonic()
    group_size = max(GROUP_SIZE, core.executor.context.capacity)
    channels: list[Channel] = []
    results: list[InferenceRequest] = []

    def abort_the_rest(result: InferenceRequest) -> None:
        if result.finish_reason in ("error", "timeout") and not channels[-1].abort_wanted:
            core.post_abort(*channels)

    try:
        for start in range(0, len(prompts), group_size):
            pairs = zip(prompts[start : start + group_size], params[start : start + group_size], strict=True)
            group = [Channel(make(*pair, arrival=arrival)) for pair in pairs]
            for channel in group if watch_task else ():
                channel.watch_reader(current_task())
            for channel in group if abort_on_failure else ():
                channel.on_finish = abort_the_rest
            channels += group
            if wait_for_room:
                yield from _feed(core, group)
            else:
                submit(core, group)
            if len(channels) < len(prompts):
                yield None
        for channel in channels:
            results.append((yield from channel.wait_for_result()))
        return results
    finally:
        if len(results) < len(channels):
            core.post_abort(*channels[len(results) :])
        for channel in channels if abort_on_failure else ():
            channel.on_finish = None  # or the outputs would wait for the cycle collector


def _feed(core: Core, channels: list[Channel]) -> Procedure[None]:
    """Submits as many as fit, each time there is room."""
    intake, thread = core.intake, core.thread
    while channels:
        deadline = channels[0].request.deadline
        if (yield from wait_until(intake.room_changed, lambda: intake.room > 0 or bool(thread.failure), deadline)):
            count = max(1, intake.room)
            try:
                submit(core, channels[:count])
            except QueueFullError:  # another caller took the room
                if thread.failure is None:
                    continue
                for channel in channels[:count]:
                    channel.finish_now("error", core.thread.failure)
        else:
            count = 1
            channels[0].finish_now("timeout", timeout_error(channels[0].request))
        channels = channels[count:]
