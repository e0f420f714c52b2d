import argparse
import importlib
import os
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest

from deploy import command
from deploy.cli.arguments import ArgumentParser
from deploy.command import TOOLS

TIDELOOP = Path(sys.executable).with_name("tideloop")
# The top of `engine` is light, and bulk jobs check their options with it.
HEAVY = {"torch", "transformers", "numpy", "pytriton", "tritonclient", "fastapi", "openai", "aiohttp", "engine.api"}


def tideloop(*arguments):
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    return subprocess.run([TIDELOOP, *arguments], env=environment, capture_output=True, text=True, timeout=60)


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


@pytest.mark.parametrize(
    ("typed", "ending"),
    [
        ("--max-batch-sise", "did you mean --max_batch_size? (see --help)"),
        ("--quantisation=int8", "did you mean --quantization? (see --help)"),
        ("--colour", "--colour (see --help)"),
    ],
)
def test_a_mistyped_flag_gets_the_nearest(typed, ending):
    done = tideloop("serve", "-hp", "none", typed)
    assert done.returncode == 2 and done.stderr.endswith(f"{ending}\n")


@pytest.mark.parametrize("tool", TOOLS)
def test_every_flag_can_be_typed_with_hyphens(tool):
    with mock.patch.object(ArgumentParser, "print_help", autospec=True) as print_help, pytest.raises(SystemExit):
        importlib.import_module(TOOLS[tool][0]).main(["--help"])
    parser = print_help.call_args.args[0]
    names = [name for name in parser._option_string_actions if name.startswith("--")]
    typed = [word for name in names for word in (name.replace("_", "-"), name.replace("_", "-") + "=a-b_c")]
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args") as parse:
        parser.parse_known_args([*typed, "--", *typed])
    assert parse.call_args.args[0] == [*(word for name in names for word in (name, f"{name}=a-b_c")), "--", *typed]


def test_no_spelling_of_the_key_stays_in_the_process_list():
    program = (
        "from deploy.cli.arguments import ArgumentParser; parser = ArgumentParser(); parser.add_argument('--api_key');"
        "print(parser.parse_args().api_key, open('/proc/self/cmdline').read().rpartition('#')[2].rstrip(chr(0))) #"
    )
    keys = ["--api_key", "one", "--api-key", "two", "--api_key=three", "--api-key=four"]
    printed = subprocess.check_output([sys.executable, "-c", program, *keys], text=True, timeout=60)
    assert printed.split() == ["four", "--api_key", "***", "--api-key", "***", "--api_key=***", "--api-key=***"]


def test_ctrl_c_during_a_tools_import_is_quiet(tmp_path, monkeypatch):
    (tmp_path / "interrupted.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(TOOLS, "bulk", ("interrupted", ""))
    monkeypatch.setattr(sys, "argv", ["tideloop", "bulk"])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(SystemExit, match="130"):
            command.main()
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    ("redirection", "status", "said"),
    [
        ("", 141, ""),
        (">/dev/full", 1, "error: cannot write to standard output: No space left on device\n"),
        (">&-", 1, "error: standard output is closed\n"),
    ],
)
def test_output_that_cannot_be_written_gives_no_traceback(redirection, status, said):
    reader, writer = os.pipe()
    os.close(reader)
    line = f"""echo '{{"prompt": "a"}}' | {TIDELOOP} bulk --input_file - --output_file out --dry_run {redirection}"""
    with open(writer) as unread:
        done = subprocess.run(line, shell=True, stdout=unread, stderr=subprocess.PIPE, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (status, said)
