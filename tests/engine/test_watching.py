from tests.engine.support import PROMPT, add, busy, endless, greedy, last
from tests.waiting import wait_until


def test_observers_see_every_outcome_once_and_cannot_harm_the_engine(either):
    seen = []
    either.add_observer(lambda result: 1 / 0)
    either.add_observer(lambda result: seen.append(result.finish_reason))
    either.generate([PROMPT, [], PROMPT], [greedy(2), greedy(2), endless(timeout=0)])
    unfinished = either.stream(PROMPT, endless())
    either.close()
    assert last(unfinished).finish_reason == "abort"
    assert sorted(seen) == ["abort", "error", "length", "timeout"]


def test_only_a_request_that_waits_for_the_engine_is_a_stall(either):
    add(either, PROMPT, endless())  # waits for its caller's steps
    assert either.stalled_seconds == 0
    either.reset()
    with busy(either):
        stream = either.stream(PROMPT, greedy(2))
        wait_until(lambda: either.stalled_seconds > 0.05)
    assert last(stream).generated_length == 2
    assert either.stalled_seconds == 0
    either.sleep()
    with either.stream(PROMPT, greedy(2, timeout=60)):
        assert either.stalled_seconds == 0


def test_one_failure_can_abort_the_prompts_submitted_with_it(either):
    results = either.generate([PROMPT, [], PROMPT], endless(), abort_on_failure=True)
    assert [result.finish_reason for result in results] == ["abort", "error", "abort"]
