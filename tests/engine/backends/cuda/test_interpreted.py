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
@pytest.mark.timeout(900)  # a whole folder of tests
def test_under_the_interpreter():
    plugins = ["-p", "no:cacheprovider", "-p", "pytest_timeout", "-p", "tests.engine.backends.cuda.bare_machine"]
    command = [sys.executable, "-m", "pytest", "-q", *plugins, f"--confcutdir={HERE}", HERE / "device"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run(command, env=environment, cwd=HERE.parents[3], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
