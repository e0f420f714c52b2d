import pytest

from tests.engine.support import ENGINES, OPTIONS, save_long


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    return save_long(tmp_path_factory.mktemp("long"))


@pytest.fixture(params=list(ENGINES))
def kind(request):
    return request.param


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
