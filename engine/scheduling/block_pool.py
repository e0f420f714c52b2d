"""Which KV blocks are in use, and which prefix each holds. The backend owns the memory."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def block_key(previous_key: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full block by its tokens and all before them. A collision would leak text, hence BLAKE2."""
    return hashlib.blake2b(previous_key + array("i", tokens).tobytes(), digest_size=16).digest()


NO_BLOCK = -1  # in a block table, behind a window


def most_blocks(tokens: int, windows: Sequence[int], block_size: int, step_tokens: int) -> int:
    """That a sequence of that length holds at one time, with a step in flight and the next one planned."""
    whole = -(-tokens // block_size)
    return sum(min(whole, (window + 2 * step_tokens) // block_size + 3) if window else whole for window in windows)


class BlockPool:
    """Reference-counted blocks. A released block with a key stays cached until it is needed.

    Memory is touched only when a block is first used. So once `cache_allowance` idle blocks are
    cached, the oldest is reused before a fresh one. An allowance of 0 turns prefix caching off.
    """

    def __init__(self, num_blocks: int, block_size: int, cache_allowance: int, windows: Sequence[int] = (0,)) -> None:
        """A run of `block_size` tokens takes a block for each group of layers. `windows` are those groups'."""
        self.windows = windows
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.cache_allowance = cache_allowance
        self._users: dict[int, int] = {}
        self._touched = 0
        self._empty: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self._users)

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._users)

    def is_used(self, block: int) -> bool:
        return block in self._users

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self._touched < self.num_blocks and len(self._cached) <= self.cache_allowance:
            block = self._touched
            self._touched += 1
        else:
            block, _ = self._cached.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._users[block] = 1
        return block

    def share(self, block: int) -> None:
        self._cached.pop(block, None)
        self._users[block] = self._users.get(block, 0) + 1

    def publish(self, block: int, key: bytes) -> None:
        if self.cache_allowance and key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first: the end of a prefix is useless without its start, so it is evicted earlier.
        for block in reversed(blocks):
            if block == NO_BLOCK:
                continue
            self._users[block] -= 1
            if self._users[block] == 0:
                del self._users[block]
                if block in self._key_of:
                    self._cached[block] = None
                else:
                    self._empty.append(block)

    def forget(self, keys: Iterable[bytes]) -> None:
        """Takes prefixes out of the cache; their current users keep the blocks."""
        for key in keys:
            block = self._block_of.pop(key, None)
            if block is not None:
                del self._key_of[block]
                if block in self._cached:
                    del self._cached[block]
                    self._empty.append(block)

    def forget_all(self) -> None:
        self.forget(list(self._block_of))

    def audit(self) -> None:
        """Raises unless each touched block is exactly one of used, cached and empty."""
        if sorted([*self._users, *self._cached, *self._empty]) != list(range(self._touched)):
            raise AssertionError("a KV block is lost or listed twice")
        if {block: key for key, block in self._block_of.items()} != self._key_of:
            raise AssertionError("the prefix index disagrees with itself")
        if not self._cached.keys() <= self._key_of.keys() or self._key_of.keys() & set(self._empty):
            raise AssertionError("the prefix index disagrees with the pool")
