"""The jobs of a workload on one model: each round's, and the warm-ups before the first."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from benchmarks.models import word_token_ids
from benchmarks.models.chat_format import ChatFormat
from benchmarks.workloads import (
    LONGEST_ANSWER,
    NATURAL_WORKLOADS,
    WARM_UP_ANSWER,
    WORKLOADS,
    Decoding,
    Job,
    NaturalWorkload,
    Request,
    Workload,
)


class Jobs:
    def __init__(self, folder: Path, device: str, shortened_by: int, prompts_per_round: int) -> None:
        self._folder = folder
        self._device = device
        self._shortened_by = shortened_by
        self._prompts_per_round = prompts_per_round
        self._token_ids = word_token_ids(folder)

    def of_round(self, name: str, round_index: int) -> Job:
        if natural := NATURAL_WORKLOADS.get(name):
            messages = natural.messages_of(round_index, self._prompts_per_round)
            return self._natural(natural, messages, LONGEST_ANSWER)
        return self._random(WORKLOADS[name].shortened(self._shortened_by), str(round_index))

    def warm_ups(self, name: str) -> list[Job]:
        if natural := NATURAL_WORKLOADS.get(name):
            return [self._natural(natural, natural.warm_ups[:1], WARM_UP_ANSWER)]
        workload = WORKLOADS[name].shortened(self._shortened_by)
        # A GPU's kernels are compiled and captured for each shape, and a whole round there is short.
        loads = [workload] if self._device == "cuda" else workload.warm_ups()
        return [self._random(load, f"warm-up {index}") for index, load in enumerate(loads)]

    def _random(self, workload: Workload, round_name: str) -> Job:
        return Job(workload.requests(self._token_ids, round_name), workload.decoding)

    def _natural(self, workload: NaturalWorkload, messages: Sequence[str], longest: int) -> Job:
        requests = [Request(self._chat.prompt(message), longest // self._shortened_by) for message in messages]
        return Job(requests, Decoding(workload.temperature, stop_token=self._chat.stop_token), one_at_a_time=True)

    @cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self._folder)
