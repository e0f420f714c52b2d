"""What every engine's adapter offers to its worker."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from benchmarks.workloads import Decoding, Request


@dataclass
class Completion:
    length: int = 0
    log_prob_count: int = 0
    token_times: list[float] = field(default_factory=list)  # time.monotonic(); empty if not exposed
    stopped: bool = False  # by the stop token, which counts toward the length

    def extend(self, token_count: int, now: float) -> None:
        self.length += token_count
        self.token_times += [now] * token_count


class Runner(ABC):
    """Built from a model folder, a weight format and a device, and ready to generate once built."""

    description: str  # version and configuration, for the report
    peak_kv_bytes = 0  # held by live requests during the last `generate`, if the engine tells
    drafted_tokens = 0  # since it was built, if the engine tells
    accepted_tokens = 0

    def prepare(self, requests: list[Request]) -> None:  # noqa: B027
        """Untimed, for settings that a user would choose at start-up to suit this kind of load."""

    @abstractmethod
    def generate(self, requests: list[Request], decoding: Decoding) -> list[Completion]:
        """Timed. Runs every request to its full length or to the stop token, and reuses no earlier prompt."""

    def close(self) -> None:  # noqa: B027
        """Stops whatever would outlive the worker."""
