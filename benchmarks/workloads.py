"""The workloads. Only the standard library is used, since peers' environments import this too."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmarks import prompts

MAX_CONCURRENT_REQUESTS = 32
TEMPERATURE = 0.8
TOP_P = 0.95
LONGEST_ANSWER = 256
WARM_UP_ANSWER = 48


class Lengths(NamedTuple):
    prompt: int
    output: int


class Request(NamedTuple):
    prompt: list[int]
    output_length: int  # exact, unless a stop token ends it first


class Decoding(NamedTuple):
    temperature: float = 0  # 0 is greedy
    top_p: float = 1
    log_probs: bool = False
    stop_token: int | None = None


GREEDY = Decoding()


class Job(NamedTuple):
    """What an engine is given for one round."""

    requests: list[Request]
    decoding: Decoding = GREEDY
    one_at_a_time: bool = False


@dataclass(frozen=True)
class Workload:
    """Random token ids, all sent at once. A model soon loops on these, which would flatter any drafter."""

    name: str
    lengths: tuple[Lengths, ...]
    decoding: Decoding = GREEDY

    @property
    def generated_tokens(self) -> int:
        return sum(request.output for request in self.lengths)

    def shortened(self, factor: int) -> "Workload":
        """The same number of requests, each `factor` times shorter but still with a decode step."""
        lengths = (Lengths(max(2, prompt // factor), max(2, out // factor)) for prompt, out in self.lengths)
        return replace(self, lengths=tuple(lengths))

    def warm_ups(self) -> tuple["Workload", "Workload"]:
        """Cheap runs with this load's batch size and prefill size, for engines that compile per shape."""
        return self.shortened(16), replace(self, lengths=(Lengths(min(self.lengths[0].prompt, 256), 2),))

    def requests(self, token_ids: Sequence[int], round_name: str) -> list[Request]:
        """Random prompts that differ between rounds and between workloads, so that no cache helps."""
        generator = random.Random(f"{self.name}/{round_name}")
        return [Request(generator.choices(token_ids, k=prompt), output) for prompt, output in self.lengths]


@dataclass(frozen=True)
class NaturalWorkload:
    """Chat messages, sent one at a time and answered up to EOS."""

    name: str
    messages: tuple[str, ...]
    warm_ups: tuple[str, ...]
    temperature: float = 0

    def messages_of(self, round_index: int, count: int) -> tuple[str, ...]:
        return self.messages[round_index * count : (round_index + 1) * count]


def _mixed_lengths() -> tuple[Lengths, ...]:
    generator = random.Random(0)
    return tuple(Lengths(generator.randint(16, 256), generator.randint(8, 128)) for _ in range(64))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", (Lengths(128, 128),)),
        Workload("batch", (Lengths(128, 64),) * 32),
        Workload("mixed", _mixed_lengths()),
        Workload("long", (Lengths(2048, 64),) * 4),
        Workload("sampled", (Lengths(128, 64),) * 32, Decoding(TEMPERATURE, TOP_P, log_probs=True)),
    )
}
NATURAL_WORKLOADS = {
    workload.name: workload
    for workload in (
        NaturalWorkload("chat", prompts.CHAT, prompts.CHAT_WARM_UPS),
        NaturalWorkload("edit", prompts.EDIT, prompts.EDIT_WARM_UPS),
        NaturalWorkload("chat-sampled", prompts.CHAT, prompts.CHAT_WARM_UPS, TEMPERATURE),
    )
}
WORKLOAD_NAMES = (*WORKLOADS, *NATURAL_WORKLOADS)
LONGEST_REQUEST = max(sum(lengths) for workload in WORKLOADS.values() for lengths in workload.lengths)
