"""Gives a backend's memory back while the engine sleeps."""

from engine.backends.protocol import Backend
from engine.kv_cache import BlockPool
from engine.loop import Reply

CACHE_LEVEL = 1
WEIGHTS_LEVEL = 2


class Sleep:
    def __init__(self, backend: Backend, pool: BlockPool) -> None:
        self.wanted = 0  # the level asked for; requests accepted before that still finish
        self.level = 0  # the level reached
        self._backend = backend
        self._pool = pool
        self._replies: list[Reply[None]] = []

    def request(self, level: int, reply: Reply[None]) -> None:
        self.wanted = max(self.wanted, level)
        self._replies.append(reply)

    def begin(self) -> None:
        if self.level < CACHE_LEVEL:
            self._pool.forget_all()
            self._backend.release_cache()
        if self.level < WEIGHTS_LEVEL <= self.wanted:
            self._backend.release_weights()
        self.level = self.wanted
        self._reply()

    def end(self) -> None:
        """If this raises, the engine sleeps on, and a later call can try again."""
        if self.level == WEIGHTS_LEVEL:
            self._backend.load_weights()
            self.level = self.wanted = CACHE_LEVEL
        if self.level == CACHE_LEVEL:
            self._backend.allocate_cache(self._pool.num_blocks)
        self.level = self.wanted = 0
        self._reply()

    def _reply(self) -> None:
        while self._replies:
            self._replies.pop().settle(lambda: None)
