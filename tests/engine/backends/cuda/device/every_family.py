"""Every tiny checkpoint, with a context that decode attention splits. It is slow, and runs only when it is named."""

import pytest

from tests.engine.backends.cuda.whole_decoder import assert_same_logits, weights_of
from tests.families import CHECKPOINTS


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_of_a_long_context(name, tmp_path):
    assert_same_logits(weights_of(name, tmp_path), 200)
