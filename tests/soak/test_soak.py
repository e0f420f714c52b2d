import pytest

from tests.soak.__main__ import soak
from tests.soak.resources import Holdings, growth


@pytest.mark.timeout(400)
def test_a_minute_of_mixed_traffic(tiny_model, tmp_path):
    # Allocators are still warming up after a minute, so only a gross leak shows.
    assert soak(tiny_model, tmp_path, seconds=60, requests=0, memory_share=0.15) == []


def test_a_steady_leak_is_growth_and_warm_up_is_not():
    leaking = [Holdings(500 + 5 * step, 10, 100 + 4 * step, 50, 6, 0) for step in range(12)]
    assert [line.split()[0] for line in growth(leaking, 0.02)] == ["resident_mib", "descriptors"]
    assert growth([*leaking[:4], *[leaking[4]] * 8], 0.02) == []
