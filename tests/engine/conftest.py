import pytest

from engine.backends.cpu.instruction_set import SETTING
from tests.engine.support import ENGINES, INSTRUCTION_SETS, OPTIONS
from tests.engine.threaded_replicas import ThreadTransport


@pytest.fixture(params=list(ENGINES))
def kind(request):
    return request.param


@pytest.fixture
def threaded_replicas(monkeypatch):
    """From now on, `build` gives engines with two replicas, on threads. Returns their transport."""
    transport = ThreadTransport()
    monkeypatch.setattr("engine.replicas.fleet._choose_transport", transport.choose)
    monkeypatch.setitem(OPTIONS, "data_parallel_size", 2)
    return transport


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    """Each path that this processor runs, and without AVX-512, that path's logic on emulated vectors."""
    monkeypatch.setenv(SETTING, request.param)
    return request.param


@pytest.fixture(params=["alone", "replicas"])
def with_and_without_replicas(request):
    if request.param == "replicas":
        request.getfixturevalue("threaded_replicas")


@pytest.fixture
def build(long_model):
    """Builds engines that are closed when the test ends."""
    engines = []

    def build(kind="dynamic", model=long_model, **options):
        engines.append(ENGINES[kind].from_pretrained(model, **{**OPTIONS, **options}))
        return engines[-1]

    yield build
    for engine in engines:
        engine.close()


@pytest.fixture
def either(build, kind):
    """Each of the two engines in turn."""
    return build(kind)


@pytest.fixture
def dynamic(build):
    return build("dynamic")


@pytest.fixture(scope="session")
def text_engine(tiny_model):
    with ENGINES["dynamic"].from_pretrained(tiny_model, **OPTIONS) as engine:
        yield engine
