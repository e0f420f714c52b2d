"""Triton chooses its interpreter when it is imported, so the tests that need it get a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.engine.backends.cuda.support import INTERPRETED

HERE = Path(__file__).parent


@pytest.mark.skipif(INTERPRETED or torch.cuda.is_available(), reason="they run in this process")
@pytest.mark.timeout(600)  # a whole file of tests
@pytest.mark.parametrize("path", sorted((HERE / "device").glob("test_*.py")), ids=lambda path: path.stem)
def test_under_the_interpreter(path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--confcutdir={HERE}", str(path)]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
