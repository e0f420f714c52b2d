"""The schedulers and the block pool, with no model."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from engine.scheduling.block_pool import NO_BLOCK, BlockPool, most_blocks
from engine.scheduling.request_queue import OLDEST_EVERY, RequestQueue
from engine.scheduling.scheduler import Scheduler, StaticScheduler, TokenSequence

BLOCK = 2
TOKENS = st.integers(0, 1)  # so few that equal blocks, after equal and unequal prefixes, are common


class SchedulerMachine(RuleBasedStateMachine):
    """Each cache slot holds the whole prefix it was computed from, as real keys and values do in effect."""

    scheduler_type = Scheduler

    @initialize(
        blocks=st.integers(3, 10),
        allowance=st.sampled_from([0, 1, 9]),
        batch=st.integers(1, 4),
        budget=st.integers(1, 9),
        windows=st.sampled_from([(0,), (0,), (1,), (4,), (0, 3), (0, 2, 2, 5)]),
    )
    def start(self, blocks, allowance, batch, budget, windows):
        self.pool = BlockPool(blocks * len(windows), BLOCK, allowance, windows)
        self.scheduler = self.scheduler_type(self.pool, batch, budget)
        self.longest = max(length for length in range(25) if self.most_blocks(length) <= self.pool.num_blocks)
        self.slots = {}
        self.final_length = {}  # of each live sequence
        self.started = set()

    def most_blocks(self, length):
        return most_blocks(length, self.pool.windows, BLOCK, self.scheduler.max_step_tokens)

    def slot(self, sequence, position, group):
        return sequence.blocks[position // BLOCK * len(self.pool.windows) + group], position % BLOCK

    @rule(prompts=st.lists(st.lists(TOKENS, min_size=1, max_size=5), min_size=1, max_size=3), data=st.data())
    def add(self, prompts, data):
        for prompt in prompts:
            sequence = TokenSequence(prompt, data.draw(st.integers(-1, 1)))
            self.final_length[sequence] = data.draw(st.integers(len(prompt) + 1, self.longest))
            self.scheduler.add(sequence)

    @precondition(lambda self: self.final_length)
    @rule(data=st.data(), tainted=st.booleans())
    def abort(self, data, tainted):
        self.remove(list(self.final_length)[data.draw(st.integers(0, len(self.final_length) - 1))], tainted)

    @rule()
    def forget_cached_prefixes(self):
        self.pool.forget_all()

    @rule(tokens=st.lists(TOKENS, min_size=1, max_size=4), drafts=st.lists(TOKENS, max_size=5), kept=st.integers(0, 5))
    def steps(self, tokens, drafts, kept):
        for token in tokens:
            self.step(token, drafts, kept)
            self.cache_is_right()

    def step(self, token, drafts=(), kept=0):
        before = list(self.scheduler.running)
        plan = self.scheduler.plan()
        self.check_plan(plan, before)
        self.started.update(plan.admitted)
        drafted = dict.fromkeys(plan.chunks, 0)
        for sequence in plan.chunks:
            if sequence.computed + plan.chunks[sequence] == len(sequence.token_ids):
                wanted = min(len(drafts), self.final_length[sequence] - len(sequence.token_ids) - 1)
                drafted[sequence] = self.scheduler.reserve(sequence, wanted)
                sequence.token_ids += drafts[: drafted[sequence]]
                plan.chunks[sequence] += drafted[sequence]
        for sequence, count in plan.chunks.items():
            assert len(set(sequence.blocks) - {NO_BLOCK}) <= self.most_blocks(len(sequence.token_ids))
            positions = range(sequence.computed, sequence.computed + count)
            for position, group in product(positions, range(len(self.pool.windows))):
                block, _ = slot = self.slot(sequence, position, group)
                assert sum(block in other.blocks for other in self.scheduler.running) == 1, "wrote to a shared block"
                self.slots[slot] = group, sequence.token_ids[: position + 1]
        for sequence, count in plan.chunks.items():
            rejected = max(0, drafted[sequence] - kept)
            self.scheduler.rewind(sequence, rejected)
            self.scheduler.advance(sequence, count - rejected)
            if sequence.computed == len(sequence.token_ids):
                sequence.token_ids.append(token)
        for sequence in plan.chunks:
            if len(sequence.token_ids) == self.final_length[sequence]:
                self.remove(sequence, tainted=False)

    def check_plan(self, plan, before):
        assert bool(plan.chunks) == bool(self.final_length), "stalled"
        assert list(plan.chunks) == self.scheduler.running
        assert self.scheduler.running == [each for each in before if each not in plan.preempted] + plan.admitted
        assert len(plan.chunks) <= self.scheduler.max_batch_size
        assert sum(plan.chunks.values()) <= self.scheduler.max_step_tokens
        assert all(0 < count <= len(each.token_ids) - each.computed for each, count in plan.chunks.items())
        assert not before or before[0] not in plan.preempted

    def remove(self, sequence, tainted):
        self.scheduler.remove(sequence, tainted=tainted)
        del self.final_length[sequence]
        self.started.discard(sequence)
        assert not (tainted and any(self.pool.find(key) is not None for key in sequence.block_keys))

    @invariant()
    def cache_is_right(self):
        self.pool.audit()
        in_tables = {block for sequence in self.final_length for block in sequence.blocks}
        assert self.pool.num_used == len(in_tables - {NO_BLOCK})
        assert self.scheduler.has_work() == bool(self.final_length)
        for sequence, (group, window) in product(self.scheduler.running, enumerate(self.pool.windows)):
            first = max(0, sequence.computed + 1 - window) if window else 0
            for position in range(first, sequence.computed):
                assert self.slots[self.slot(sequence, position, group)] == (group, sequence.token_ids[: position + 1])
            assert all(self.slot(sequence, position, group)[0] == NO_BLOCK for position in range(first - 2 * BLOCK))

    def teardown(self):
        if hasattr(self, "pool"):
            for _ in range(sum(length**2 for length in self.final_length.values())):
                if self.final_length:
                    self.step(0)
            assert not self.final_length and self.pool.num_free == self.pool.num_blocks


class StaticSchedulerMachine(SchedulerMachine):
    scheduler_type = StaticScheduler
    candidates = frozenset()  # who was waiting when the batch began

    def check_plan(self, plan, before):
        super().check_plan(plan, before)
        newcomers = set(plan.admitted) - self.started
        if self.started:
            assert newcomers <= self.candidates, "joined a batch that had begun"
        elif newcomers:
            self.candidates = set(self.final_length)


TestScheduler, TestStaticScheduler = SchedulerMachine.TestCase, StaticSchedulerMachine.TestCase
TestScheduler.settings = TestStaticScheduler.settings = settings(
    settings.get_profile("seeded"), max_examples=150, stateful_step_count=25
)


def run_alone(scheduler, tokens, salt=b""):
    sequence = TokenSequence(tokens, cache_salt=salt)
    scheduler.add(sequence)
    (count,) = scheduler.plan().chunks.values()
    scheduler.advance(sequence, count)
    scheduler.remove(sequence)
    return sequence.cached_tokens


def test_a_hit_needs_the_whole_prefix_and_leaves_a_token_to_run():
    scheduler = Scheduler(BlockPool(20, BLOCK, 20), 1, 99)
    prompts = [[1, 2, 3, 4], [1, 2, 3, 4, 5], [1, 2, 3, 4], [3, 4, 5], [1, 2, 9, 4, 5]]
    assert [run_alone(scheduler, prompt) for prompt in prompts] == [0, 4, 2, 0, 2]


def test_a_window_needs_only_the_end_of_a_prefix():
    scheduler = Scheduler(pool := BlockPool(40, BLOCK, 40, (0, 3)), 1, 99)
    run_alone(scheduler, [*range(9)])
    scheduler.add(first := TokenSequence([*range(9)]))
    scheduler.plan()
    scheduler.remove(first)
    windowed = first.block_keys[1::2]
    pool.forget(windowed[:2])
    assert run_alone(scheduler, [*range(9)]) == 8
    pool.forget(windowed[3:])
    assert run_alone(scheduler, [*range(9)]) == 6


def test_prefixes_are_shared_only_under_one_salt():
    scheduler = Scheduler(BlockPool(20, BLOCK, 20), 1, 99)
    assert [run_alone(scheduler, [1, 2, 3, 4, 5], salt) for salt in (b"", b"a", b"b", b"a", b"")] == [0, 0, 0, 4, 4]
    keys = list(scheduler.pool._block_of)
    assert not any(run_alone(scheduler, [3, 4, 5], salt=key) for key in keys), "a salt stood for a prefix"


def test_the_end_of_the_oldest_prefix_is_evicted_first():
    scheduler = Scheduler(BlockPool(5, BLOCK, 5), 1, 99)
    prompts = [[1, 2, 3, 4], [5, 6, 7, 8], [9, 9, 9], [5, 6, 7, 8, 0], [1, 2, 3]]
    assert [run_alone(scheduler, prompt) for prompt in prompts] == [0, 0, 0, 4, 2]


def test_the_audit_notices_a_lost_block():
    pool = BlockPool(2, BLOCK, 2)
    del pool._users[pool.allocate()]
    with pytest.raises(AssertionError, match="lost"):
        pool.audit()


@pytest.mark.parametrize("scheduler_type", [Scheduler, StaticScheduler])
def test_a_flood_of_small_urgent_requests_does_not_starve_a_large_one(scheduler_type):
    scheduler = scheduler_type(BlockPool(8, BLOCK, 0), 4, 99)
    large = TokenSequence([0] * 16, priority=9)
    scheduler.add(large)
    for _ in range(4 * OLDEST_EVERY):
        for _ in range(5):
            scheduler.add(TokenSequence([1], priority=-9))
        scheduler.plan()
        if large in scheduler.running:
            return
        scheduler.remove(scheduler.running[0])
    pytest.fail("it never started")


@given(st.lists(st.integers(-3, 3) | st.sampled_from(["pop", "remove"]), max_size=200))
def test_the_queue_serves_the_most_urgent_unless_the_oldest_is_due(actions):
    queue, waiting, passed_over = RequestQueue(), [], 0
    for ticket, action in enumerate(actions):
        if isinstance(action, int):
            waiting.append((action, ticket))
            queue.push(waiting[-1], action)
        elif waiting and action == "remove":
            queue.remove(waiting.pop())
        elif waiting:
            item = queue.pop()
            assert item == (waiting[0] if passed_over == OLDEST_EVERY - 1 else min(waiting))
            passed_over = 0 if item == waiting[0] else passed_over + 1
            waiting.remove(item)
        assert len(queue) == len(waiting)
