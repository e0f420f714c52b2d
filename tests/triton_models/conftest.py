import pytest

from engine import DynamicInferenceEngine
from tests.triton_models.support import is_idle
from tests.waiting import wait_until


@pytest.fixture(scope="module")
def engine(tiny_model):
    with DynamicInferenceEngine.from_pretrained(tiny_model, num_threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def observed(engine):
    results = []
    engine.add_observer(results.append)
    return results


@pytest.fixture
def ended(engine, observed):
    """Waits for the engine to be idle, and gives the results of the test's requests."""

    def results():
        wait_until(lambda: is_idle(engine))
        return engine.run_on_engine_thread(observed.copy)

    results()
    observed.clear()
    return results
