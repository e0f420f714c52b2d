"""The tests in device/ run kernels: on a GPU, or under TRITON_INTERPRET=1. Otherwise test_interpreted.py runs them."""

import pytest
import torch

from tests.checkpoints import save_tiny
from tests.engine.backends.cuda.support import INTERPRETED

if INTERPRETED:
    from tests.engine.backends.cuda import quick_interpreter

    quick_interpreter.install()
elif not torch.cuda.is_available():
    collect_ignore = ["device"]


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """One KV head, since the interpreter takes its time over each program."""
    return save_tiny(tmp_path_factory.mktemp("small"), num_attention_heads=2, num_key_value_heads=1)
