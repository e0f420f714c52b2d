"""Drafts neither use up a grammar's time nor hold up the batch. The clock is simulated."""

from types import SimpleNamespace

import pytest

from engine import InvalidRequestError
from engine.sampling import grammar
from engine.sampling.grammar import CompiledGrammar, Guide

MASK = b"\xff"
FREE, CHEAP, SLOW, STALL = range(4)
SECONDS = {FREE: 0, CHEAP: 0.001, SLOW: 0.015, STALL: 5}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(grammar, "time", SimpleNamespace(thread_time=lambda: clock.now))
    return clock


def make_guide(clock, rolls_back=True):
    class Matcher:
        def deep_copy(self):
            return Matcher()

        def consume_token(self, token):
            clock.now += SECONDS[token]

        def consume_tokens(self, tokens):
            clock.now += sum(map(SECONDS.get, tokens))

        def compute_bitmask(self):
            return MASK

        def rollback(self, count):
            return rolls_back

        def is_stopped(self):
            return False

        is_error = is_stopped

    return Guide(CompiledGrammar("grammar", Matcher(), MASK), len(MASK))


def test_a_slow_wrong_draft_stops_drafts_and_fails_nothing(clock):
    guide = make_guide(clock)
    guide.consume(STALL)
    guide.undo(MASK, [], 0)
    assert guide.observe(FREE) and not guide.allows(FREE)


def test_accepted_drafts_earn_time_and_spend_it_like_other_tokens(clock):
    guide = make_guide(clock)
    for _ in range(200):  # within the limit on average
        assert guide.allows(FREE) and guide.consume(FREE)
        guide.accept()
        guide.observe(SLOW)
    with pytest.raises(InvalidRequestError, match="too slow to follow"):
        for _ in range(200):
            guide.consume(SLOW)
            guide.accept()


def test_replays_after_wrong_drafts_take_a_bounded_share_of_the_time(clock):
    guide, tokens = make_guide(clock, rolls_back=False), []
    for _ in range(1000):
        drafts = sum(guide.allows(FREE) and guide.consume(FREE) for _ in range(16))
        for left in reversed(range(drafts)):
            guide.undo(MASK, tokens + [FREE] * left, 0)
        guide.observe(CHEAP)
        tokens.append(CHEAP)
    assert clock.now < 4 * len(tokens) * SECONDS[CHEAP]
