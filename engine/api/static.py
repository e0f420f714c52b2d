"""Static batching: a fixed batch runs to its end before the next one starts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from engine.api.base import Params, Prompt
from engine.api.future import SteppedChannel
from engine.api.step_api import SteppableEngine
from engine.api.submit import checked_params, new_request, pair_up
from engine.concurrency.sync_async import run_blocking
from engine.errors import InvalidRequestError
from engine.params import SamplingParams, with_changes
from engine.result import InferenceRequest, RequestId
from engine.scheduling.scheduler import StaticScheduler


class StaticInferenceEngine(SteppableEngine):
    _scheduler_type = StaticScheduler

    @property
    def scheduler(self) -> SimpleNamespace:
        """Megatron's programs read results from its `completed_request_pool`."""
        return SimpleNamespace(completed_request_pool=_Completed(self._added))

    def generate(
        self,
        prompts: Iterable[Prompt] | None = None,
        sampling_params: Params = None,
        *,
        add_BOS: bool = False,
        encoder_prompts: None = None,
        common_inference_params: SamplingParams | None = None,
        inference_requests: Sequence[InferenceRequest] | None = None,
        wait_for_room: bool = True,
        abort_on_failure: bool = False,
    ) -> list[InferenceRequest]:
        """As on the dynamic engine. The other keyword arguments are Megatron's."""
        _refuse_encoder("encoder_prompts", encoder_prompts)
        if inference_requests is not None:
            prompts = list(map(_prompt_of, inference_requests))
            sampling_params = [request.sampling_params for request in inference_requests]
        prompts, params = pair_up(prompts, common_inference_params or sampling_params)
        params = [_with_bos(each, add_BOS) for each in params]
        return super().generate(prompts, params, wait_for_room=wait_for_room, abort_on_failure=abort_on_failure)

    def add_request(
        self,
        prompt: Prompt | None = None,
        add_BOS: bool = False,
        encoder_prompt: None = None,
        sampling_params: SamplingParams | None = None,
        streaming: bool = False,
        inference_request: InferenceRequest | None = None,
    ) -> int:
        """Only queues, and returns the request's id. Any request can be streamed, whatever `streaming` is."""
        _refuse_encoder("encoder_prompt", encoder_prompt)
        if inference_request is not None:
            prompt, sampling_params = _prompt_of(inference_request), inference_request.sampling_params
        request_id = next(self._ids)
        self._add(new_request(prompt, _with_bos(sampling_params, add_BOS), request_id))
        return request_id

    def run_engine(self) -> list[InferenceRequest]:
        """Runs the requests added so far to their end, and reports them."""
        return run_blocking(self._drain())


class _Completed(Mapping[RequestId, InferenceRequest]):
    def __init__(self, added: Mapping[RequestId, SteppedChannel]) -> None:
        self._added = added

    def __getitem__(self, request_id: RequestId) -> InferenceRequest:
        if (result := self._added[request_id].result) is None:
            raise KeyError(request_id)
        return result

    def __iter__(self) -> Iterator[RequestId]:
        return (request_id for request_id, channel in list(self._added.items()) if channel.result is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _refuse_encoder(name: str, value: object) -> None:
    if value is not None:
        raise InvalidRequestError(name, "is not supported: these models have no encoder")


def _prompt_of(request: InferenceRequest) -> Prompt:
    return request.prompt_tokens or request.prompt or ""


def _with_bos(params: Any, add_bos: bool) -> Any:
    return with_changes(checked_params(params), add_BOS=True) if add_bos else params
