import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from deploy.command import TOOLS

HEAVY = {"torch", "transformers", "numpy", "pytriton", "tritonclient", "fastapi", "openai", "aiohttp", "engine"}


def tideloop(*arguments):
    command = [Path(sys.executable).with_name("tideloop"), *arguments]
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("words", [[], *([tool] for tool in TOOLS)], ids=str)
def test_help_imports_nothing_heavy(words):
    done = tideloop(*words, "--help")
    assert done.returncode == 0 and done.stdout.startswith(" ".join(["usage: tideloop", *words]))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported and not imported & HEAVY


def test_version():
    assert tideloop("--version").stdout == f"tideloop {version('tideloop')}\n"


def test_an_unknown_command_lists_the_known():
    done = tideloop("run")
    assert done.returncode == 2 and all(tool in done.stderr.splitlines()[-1] for tool in TOOLS)
