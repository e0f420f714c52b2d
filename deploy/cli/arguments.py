"""What the command-line tools share: each failure is one line and a non-zero status."""

import argparse
import contextlib
import difflib
import math
import os
import sys
from collections.abc import Iterator
from typing import NoReturn

_MAX_SECONDS = 10_000_000


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: "):
            typed = message.split()[2].partition("=")[0].replace("-", "_").lstrip("_")
            for meant in difflib.get_close_matches(f"--{typed}", self._option_string_actions, n=1, cutoff=0.8):
                message += f"; did you mean {meant}?"
        fail(f"{message} (see --help)", status=2)


def fail(message: str, status: int = 1) -> NoReturn:
    print("error:", *message.split(), file=sys.stderr)
    sys.exit(status)


@contextlib.contextmanager
def quiet_ctrl_c() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)


def write_out(text: str) -> None:
    """As UTF-8, so that a narrow locale cannot make a good answer fail. Exits if it cannot be written."""
    if sys.stdout is None:
        fail("standard output is closed")
    try:
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
        sys.stdout.buffer.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again at exit
        if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has had enough
            sys.exit(141)
        fail(f"cannot write to standard output: {error.strerror}")


def utf8(argument: str) -> str:
    """As UTF-8, whatever the locale."""
    try:
        return os.fsencode(argument).decode()
    except UnicodeError:
        raise argparse.ArgumentTypeError("is not valid UTF-8") from None


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 0, got {text!r}")
    return int(text)


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= _MAX_SECONDS:
        raise argparse.ArgumentTypeError(f"must be from 0 to {_MAX_SECONDS} seconds, got {text!r}")
    return value


def positive_seconds(text: str) -> float:
    if (value := seconds(text)) == 0:
        raise argparse.ArgumentTypeError(f"must be above 0 seconds, got {text!r}")
    return value
