"""Gives the model's memory back while the engine sleeps."""

from engine.concurrency.engine_thread import Reply
from engine.execution.executor import AWAKE, Executor


class Sleep:
    def __init__(self, executor: Executor) -> None:
        self.wanted = AWAKE  # the level asked for; requests accepted before that still finish
        self._executor = executor
        self._replies: list[Reply[None]] = []

    def request(self, level: int, reply: Reply[None]) -> None:
        self.wanted = max(self.wanted, level)
        self._replies.append(reply)

    def begin(self) -> None:
        self._executor.set_sleep_level(self.wanted)
        self._reply()

    def end(self) -> None:
        """If this raises, the engine sleeps on, and a later call can try again."""
        try:
            self._executor.set_sleep_level(AWAKE)
        finally:
            self.wanted = self._executor.sleep_level
        self._reply()

    def _reply(self) -> None:
        while self._replies:
            self._replies.pop().settle(lambda: None)
