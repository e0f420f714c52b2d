"""Decides what runs in each step, in token counts and block ids. No tensors."""

import hashlib
from array import array
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from engine.scheduling.block_pool import BlockPool, block_key
from engine.scheduling.request_queue import RequestQueue


class TokenSequence:
    """The scheduler's view of a request."""

    def __init__(self, token_ids: list[int], priority: int = 0, cache_salt: bytes = b"") -> None:
        self.token_ids = token_ids
        self.priority = priority
        self.cache_salt = cache_salt  # names what its keys and values depend on besides the tokens, such as an adapter
        self.computed = 0  # leading tokens whose keys and values are in the cache
        self.cached_tokens: int | None = None  # of those, how many the prefix cache gave at first
        self.blocks = array("i")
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
        budget = self.max_step_tokens
        for sequence in self.running:
            count = min(len(sequence.token_ids) - sequence.computed - in_flight[sequence], budget)
            if not count:
                if not sequence.goes_on():
                    continue
                if not self._grow(sequence, extra_tokens=1):
                    return Plan()
                count = 1
            plan.chunks[sequence] = count
            budget -= count
        self._admit(plan, budget)
        return plan

    def reserve(self, sequence: S, wanted: int) -> int:
        """Makes room for up to `wanted` more tokens without preempting anybody, and returns how many."""
        self._grow(sequence, wanted)
        return min(wanted, len(sequence.blocks) * self.pool.block_size - len(sequence.token_ids))

    def rewind(self, sequence: S, count: int) -> None:
        """Takes back the last tokens and their blocks. `advance` has not counted them, so none was published."""
        for _ in range(count):
            sequence.take_back_token()
        needed = -(-len(sequence.token_ids) // self.pool.block_size)
        self.pool.release(sequence.blocks[needed:])
        del sequence.blocks[needed:]

    def advance(self, sequence: S, count: int) -> None:
        """Records that a chunk ran, and offers the blocks it filled to the prefix cache."""
        size = self.pool.block_size
        first = sequence.computed // size
        sequence.computed += count
        for index in range(first, sequence.computed // size):
            self.pool.publish(sequence.blocks[index], self._key(sequence, index))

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
        """Takes blocks for the whole prompt at once, so a prefill is never starved halfway."""
        hits = self._cached_prefix(sequence)
        needed = -(-len(sequence.token_ids) // self.pool.block_size)
        if needed - sum(map(self.pool.is_used, hits)) > self.pool.num_free:
            return False
        for block in hits:
            self.pool.share(block)
        sequence.blocks.extend(hits)
        sequence.computed = len(hits) * self.pool.block_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.prefix_hit_tokens += sequence.computed
        self._grow(sequence)
        self.running.append(sequence)
        return True

    def _cached_prefix(self, sequence: S) -> list[int]:
        hits = []
        for index in range(sequence.reusable_tokens() // self.pool.block_size):
            block = self.pool.find(self._key(sequence, index))
            if block is None:
                break
            hits.append(block)
        return hits

    def _key(self, sequence: S, index: int) -> bytes:
        keys, size = sequence.block_keys, self.pool.block_size
        if index == len(keys):
            tokens = sequence.token_ids[index * size : (index + 1) * size]
            # The salt's hash is longer than a key, so no salt can stand for a prefix.
            keys.append(block_key(keys[-1] if keys else hashlib.sha256(sequence.cache_salt).digest(), tokens))
        return keys[index]

    def _grow(self, sequence: S, extra_tokens: int = 0) -> bool:
        while len(sequence.blocks) * self.pool.block_size < len(sequence.token_ids) + extra_tokens:
            if not self.pool.num_free:
                return False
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
