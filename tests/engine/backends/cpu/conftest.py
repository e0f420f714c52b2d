import pytest

from engine.backends.cpu import _native
from engine.backends.cpu.instruction_set import SETTING


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request, monkeypatch):
    """Each path that this processor runs, and AVX-512's logic on emulated vectors."""
    monkeypatch.setenv(SETTING, request.param)
    return request.param
