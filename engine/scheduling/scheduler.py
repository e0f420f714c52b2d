"""Decides what runs in each step, in token counts and block ids. No tensors."""

import hashlib
import sys
from array import array
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Generic, TypeVar

from engine.scheduling.block_pool import NO_BLOCK, BlockPool, block_key, most_blocks
from engine.scheduling.request_queue import RequestQueue


class TokenSequence:
    """The scheduler's view of a request."""

    # What every step reads. Side by side in slots, it costs far fewer cache misses than in a large dictionary.
    __slots__ = ("__dict__", "__weakref__", "blocks", "computed", "token_ids")

    def __init__(self, token_ids: list[int], priority: int = 0, cache_salt: bytes = b"") -> None:
        self.token_ids = token_ids
        self.priority = priority
        self.cache_salt = cache_salt  # names what its keys and values depend on besides the tokens, such as an adapter
        self.computed = 0  # leading tokens whose keys and values are in the cache
        self.cached_tokens: int | None = None  # of those, how many the prefix cache gave at first
        self.blocks = array("i")  # the pool's groups take turns, here and in the keys
        self.block_keys: list[bytes] = []

    def reusable_tokens(self) -> int:
        """How many leading tokens may come from the cache. The last must run, for its logits."""
        return len(self.token_ids) - 1

    def goes_on(self) -> bool:
        """Whether it wants another token after the one that is being sampled."""
        return True

    def take_back_token(self) -> None:
        self.token_ids.pop()


S = TypeVar("S", bound=TokenSequence)


@dataclass
class Plan(Generic[S]):
    chunks: dict[S, int] = field(default_factory=dict)  # each sequence's number of tokens to run
    admitted: list[S] = field(default_factory=list)
    preempted: list[S] = field(default_factory=list)


class Scheduler(Generic[S]):
    """Continuous batching: a sequence joins as soon as there is a slot, blocks and token budget."""

    def __init__(self, pool: BlockPool, max_batch_size: int, max_step_tokens: int) -> None:
        self.pool = pool
        self.max_batch_size = max_batch_size
        self.max_step_tokens = max(max_step_tokens, max_batch_size)
        self._groups = len(pool.windows)
        # A prompt takes all its blocks at once, unless windows free the first of them before the last are needed.
        self._lookahead = 2 * self.max_step_tokens if any(pool.windows) else sys.maxsize
        self.running: list[S] = []  # oldest first
        self.preemptions = 0
        self.prefix_hit_tokens = 0
        self._queue: RequestQueue[S] = RequestQueue()
        self._ahead_of_queue: deque[S] = deque()  # goes before the queue

    def has_work(self) -> bool:
        return bool(self.running or self._ahead_of_queue or self._queue)

    def add(self, sequence: S) -> None:
        self._queue.push(sequence, sequence.priority)

    def resume(self, sequence: S) -> None:
        """Takes one that had started elsewhere. Like a preempted one, it does not queue again."""
        self._ahead_of_queue.append(sequence)

    def remove(self, sequence: S, *, tainted: bool = False) -> None:
        """`tainted` also takes what the sequence computed out of the prefix cache."""
        if sequence in self._queue:
            self._queue.remove(sequence)
        elif sequence in self._ahead_of_queue:
            self._ahead_of_queue.remove(sequence)
        elif sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        if tainted:
            self.pool.forget(sequence.block_keys)

    def plan(self, tokens: int | None = None) -> Plan[S]:
        """`tokens` may make this step smaller than `max_step_tokens`, but has one for each running sequence."""
        plan: Plan[S] = Plan()
        budget = min(self.max_step_tokens, tokens or self.max_step_tokens)
        index = 0
        # Only the newest sequence can be in mid-prefill, so every decode gets its token first.
        while index < len(self.running):
            sequence = self.running[index]
            if self._grow(sequence):
                budget -= self._add_chunk(plan, sequence, budget)
                index += 1
            else:
                plan.preempted.append(self.preempt_newest())
        if not plan.preempted:
            self._admit(plan, budget)
        return plan

    def plan_ahead(self, in_flight: Mapping[S, int]) -> Plan[S]:
        """The step after the one whose chunks are `in_flight`, assuming that no sequence stops early.

        It is empty if blocks run out: a sequence in flight cannot be preempted, so that is left to the next `plan`.
        """
        plan: Plan[S] = Plan()
        budget, chunks, size = self.max_step_tokens, plan.chunks, self.pool.block_size
        for sequence in self.running:
            length = len(sequence.token_ids)
            if left := length - sequence.computed - in_flight[sequence]:
                if not self._grow(sequence):
                    return Plan()
                budget -= chunks.setdefault(sequence, min(left, budget))
            elif sequence.goes_on():
                if not length % size and not self._grow(sequence, extra_tokens=1):
                    return Plan()
                chunks[sequence] = 1
                budget -= 1
        self._admit(plan, budget)
        return plan

    def reserve(self, sequence: S, wanted: int) -> int:
        """Makes room for up to `wanted` more tokens without preempting anybody, and returns how many."""
        self._grow(sequence, wanted)
        return min(wanted, len(sequence.blocks) // self._groups * self.pool.block_size - len(sequence.token_ids))

    def rewind(self, sequence: S, count: int) -> None:
        """Takes back the last tokens and their blocks. `advance` has not counted them, so none was published."""
        for _ in range(count):
            sequence.take_back_token()
        needed = -(-len(sequence.token_ids) // self.pool.block_size) * self._groups
        self.pool.release(sequence.blocks[needed:])
        del sequence.blocks[needed:]

    def advance(self, sequence: S, count: int) -> None:
        """Records that a chunk ran: its full blocks go to the prefix cache, and those behind a window are freed."""
        size = self.pool.block_size
        first = sequence.computed // size
        sequence.computed += count
        if (end := sequence.computed // size) == first:
            return
        blocks, groups = sequence.blocks, self._groups
        for entry in range(first * groups, end * groups):
            self.pool.publish(blocks[entry], self._key(sequence, entry))
        for group, window in enumerate(self.pool.windows):
            for index in range(self._first_seen(window, first), self._first_seen(window, end)) if window else ():
                self.pool.release([blocks[entry := index * groups + group]])
                blocks[entry] = NO_BLOCK

    def _first_seen(self, window: int, index: int) -> int:
        """The first block that a token in block `index` may attend to."""
        return max(0, index + (1 - window) // self.pool.block_size) if window else 0

    def _admit(self, plan: Plan[S], budget: int) -> None:
        while budget and len(self.running) < self.max_batch_size:
            newcomer = self._admit_next()
            if newcomer is None:
                break
            plan.admitted.append(newcomer)
            budget -= self._add_chunk(plan, newcomer, budget)

    def _admit_next(self) -> S | None:
        if self._ahead_of_queue:
            return self._ahead_of_queue.popleft() if self._start(self._ahead_of_queue[0]) else None
        if self._queue and self._start(self._queue.peek()):
            return self._queue.pop()
        return None

    @staticmethod
    def _add_chunk(plan: Plan[S], sequence: S, budget: int) -> int:
        count = plan.chunks[sequence] = min(len(sequence.token_ids) - sequence.computed, budget)
        return count

    def _start(self, sequence: S) -> bool:
        """Needs room for the whole prompt, so that a prefill is not starved halfway."""
        hits = self._cached_prefix(sequence)
        needed = most_blocks(len(sequence.token_ids), self.pool.windows, self.pool.block_size, self.max_step_tokens)
        if needed - sum(map(self.pool.is_used, hits)) > self.pool.num_free:
            return False
        for block in hits:
            if block != NO_BLOCK:
                self.pool.share(block)
        sequence.blocks.extend(hits)
        sequence.computed = len(hits) // self._groups * self.pool.block_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.prefix_hit_tokens += sequence.computed
        self._grow(sequence)
        self.running.append(sequence)
        return True

    def _cached_prefix(self, sequence: S) -> list[int]:
        """The table of the longest prefix for which each group has all that the next token sees."""
        found: list[int] = []
        windows, hits = self.pool.windows, 0
        whole_from = [0] * len(windows)  # for each group, the block after the last one that is missing
        for index in range(sequence.reusable_tokens() // self.pool.block_size):
            for group, window in enumerate(windows):
                block = self.pool.find(self._key(sequence, len(found)))
                if block is None and not window:
                    return self._seen_blocks(found, hits)
                if block is None:
                    whole_from[group] = index + 1
                found.append(NO_BLOCK if block is None else block)
            if all(self._first_seen(window, index + 1) >= at for window, at in zip(windows, whole_from, strict=True)):
                hits = index + 1
        return self._seen_blocks(found, hits)

    def _seen_blocks(self, table: list[int], count: int) -> list[int]:
        firsts = [self._first_seen(window, count) for window in self.pool.windows]
        places = product(range(count), firsts)
        return [block if index >= first else NO_BLOCK for block, (index, first) in zip(table, places, strict=False)]

    def _key(self, sequence: S, entry: int) -> bytes:
        keys, size, groups = sequence.block_keys, self.pool.block_size, self._groups
        if entry == len(keys):
            tokens = sequence.token_ids[entry // groups * size : (entry // groups + 1) * size]
            # The salt's hash is longer than a key, so no salt can stand for a prefix.
            key = block_key(keys[-groups] if keys else hashlib.sha256(sequence.cache_salt).digest(), tokens)
            keys.append(key)
            for group in range(1, groups):
                keys.append(key + group.to_bytes(2))
        return keys[entry]

    def _grow(self, sequence: S, extra_tokens: int = 0) -> bool:
        tokens = min(len(sequence.token_ids) + extra_tokens, sequence.computed + self._lookahead)
        while len(sequence.blocks) // self._groups * self.pool.block_size < tokens:
            if self.pool.num_free < self._groups:
                return False
            for _ in range(self._groups):
                sequence.blocks.append(self.pool.allocate())
        return True

    def preempt_newest(self) -> S:
        """The oldest sequence is never the victim while others run, so it always finishes."""
        victim = self.running.pop()
        self._release(victim)
        self._ahead_of_queue.appendleft(victim)
        self.preemptions += 1
        return victim

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = array("i")
        sequence.computed = 0


class StaticScheduler(Scheduler[S]):
    """A batch is fixed when it starts, and nobody joins until all of it has ended."""

    def _admit_next(self) -> S | None:
        if not self.running and not self._ahead_of_queue:
            count = min(len(self._queue), self.max_batch_size)
            self._ahead_of_queue.extend(self._queue.pop() for _ in range(count))
        return super()._admit_next() if self._ahead_of_queue else None
