import pytest

from tests.soak.__main__ import soak
from tests.soak.cases import Case
from tests.soak.checkpoints import ADAPTERS, WEIGHTS
from tests.soak.expectations import UNLOADED, CallError, Question, ServerState
from tests.soak.resources import Holdings, growth
from tests.soak.traffic import Plan

ANSWERS = {("text", weights, adapter): f"{weights} {adapter}" for weights in WEIGHTS for adapter in (None, *ADAPTERS)}
CASE = Case("tide", 2, 0.0, 0, ("text",), ANSWERS)


@pytest.mark.timeout(600)
def test_a_short_soak(smollm, tmp_path):
    plan = Plan(requests=2400, rounds=3, rounds_with_kills=1, bursts=(1, 40, 360))
    # Allocators are still warming up, so only a gross leak shows.
    faults, _ = soak(tmp_path, plan, cases=10, memory_share=0.15)
    assert faults == []


def test_a_steady_leak_is_growth_and_warm_up_is_not():
    leaking = [Holdings(500 + 5 * step, 10, 100 + 4 * step, 50, 6) for step in range(12)]
    assert [line.split()[0] for line in growth(leaking, 0.02)] == ["resident_mib", "descriptors"]
    assert growth([*leaking[:4], *[leaking[4]] * 8], 0.02) == []


def test_an_answer_must_be_whole_and_of_a_version_that_was_current():
    state = ServerState()
    with state.version.changing_to(1):
        during = Question(state, CASE)
    after = Question(state, CASE)
    during.check("text", "spring None", 0)
    during.check("text", "neap None", 1)
    stale, mislabelled, mixed, early = ("spring None", 0), ("spring None", 1), ("sprap None", 1), ("slack None", 2)
    for text, version in (stale, mislabelled, mixed, early, ("neap", 1), ("neap wide", 1)):
        with pytest.raises(AssertionError):
            after.check("text", text, version)


def test_an_adapter_answers_only_while_it_is_loaded():
    state, unknown = ServerState(), CallError(404, "'passing' is unknown")
    with state.adapters["passing"].changing_to("wide"):
        pass
    loaded = Question(state, CASE, "passing")
    assert loaded.excuse(unknown, through_triton=False) is None
    with state.adapters["passing"].changing_to(UNLOADED):
        pass
    loaded.check("text", "spring wide", 0)
    assert loaded.excuse(unknown, through_triton=False) == "adapter unloaded"
    for question, text in ((loaded, "spring None"), (Question(state, CASE, "passing"), "spring wide")):
        with pytest.raises(AssertionError):
            question.check("text", text, 0)


def test_an_outage_excuses_only_the_calls_that_met_it():
    state, error = ServerState(), CallError(503, "Triton is restarting")
    with state.triton_is_down.holding(True):
        during = Question(state)
    assert during.excuse(error, through_triton=True) == "Triton down"
    assert during.excuse(error, through_triton=False) is None
    assert during.excuse(CallError(500, error.message), through_triton=True) is None
    assert Question(state).excuse(error, through_triton=True) is None
