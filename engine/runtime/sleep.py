"""Gives the model's memory back while the engine sleeps."""

from engine.execution.executor import Executor
from engine.runtime.engine_thread import Reply

AWAKE = 0
CACHE_LEVEL = 1
WEIGHTS_LEVEL = 2


class Sleep:
    def __init__(self, runner: Executor) -> None:
        self.wanted = AWAKE  # the level asked for; requests accepted before that still finish
        self._runner = runner
        self._replies: list[Reply[None]] = []

    def request(self, level: int, reply: Reply[None]) -> None:
        self.wanted = max(self.wanted, level)
        self._replies.append(reply)

    def begin(self) -> None:
        self._runner.set_sleep_level(self.wanted)
        self._reply()

    def end(self) -> None:
        """If this raises, the engine sleeps on, and a later call can try again."""
        try:
            self._runner.set_sleep_level(AWAKE)
        finally:
            self.wanted = self._runner.sleep_level
        self._reply()

    def _reply(self) -> None:
        while self._replies:
            self._replies.pop().settle(lambda: None)
