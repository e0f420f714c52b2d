import pytest

from engine import DynamicInferenceEngine
from tests.public_api import breaks, describe, read_record


@pytest.fixture(scope="module")
def current(tiny_model):
    with DynamicInferenceEngine.from_pretrained(tiny_model) as engine:
        return describe(engine)


def test_nothing_that_was_released_is_gone(current):
    assert breaks(read_record(), current) == []


def test_what_is_new_is_recorded(current):
    recorded = read_record()
    new = [(name, part) for name, parts in current.items() for part in parts if part not in recorded.get(name, ())]
    assert new == [], "run `python -m tests.public_api`"


@pytest.mark.parametrize(
    ("parts", "harms"),
    [
        (["0:a!", "1:b=1", "c=2"], False),
        (["0:a=0", "1:b=1"], False),
        (["0:a!"], True),
        (["0:a!", "1:b=2"], True),
        (["0:a!", "b=1"], True),
        (["0:a!", "1:b=1", "c!"], True),
    ],
)
def test_which_changes_are_breaks(parts, harms):
    assert bool(breaks({"f": ["0:a!", "1:b=1"]}, {"f": parts})) == harms
