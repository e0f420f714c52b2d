"""What the command-line tools share: each failure is one line and a non-zero status."""

import argparse
import contextlib
import copy
import difflib
import json
import math
import os
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

_MAX_SECONDS = 10_000_000


class ArgumentParser(argparse.ArgumentParser):
    """Takes hyphens for the underscores of any flag, and keeps the value of `--api_key` out of the process list."""

    _place = ""

    def add_alias(self, flag: str, *names: str, **changes: Any) -> None:
        """Other names for a flag, which `--help` leaves out."""
        alias = copy.copy(self._option_string_actions[flag])
        vars(alias).update(option_strings=list(names), default=argparse.SUPPRESS, help=argparse.SUPPRESS, **changes)
        self._add_action(alias)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        _hide_api_key()
        declared = {name.replace("_", "-"): name for name in self._option_string_actions if name.startswith("--")}
        words = list(sys.argv[1:] if args is None else args)
        for index, word in enumerate(words):
            if word == "--":
                break
            name, equals, value = word.partition("=")
            if name.startswith("--"):
                words[index] = declared.get(name.replace("_", "-"), name) + equals + value
        return super().parse_known_args(words, namespace)

    def action_of(self, flag: str) -> argparse.Action | None:
        return self._option_string_actions.get(flag)

    def suggestion(self, typed: str) -> str:
        flag = "--" + typed.partition("=")[0].replace("-", "_").lstrip("_")
        close = difflib.get_close_matches(flag, self._option_string_actions, n=1, cutoff=0.8)
        return f"; did you mean {close[0]}?" if close else ""

    @contextlib.contextmanager
    def reading(self, place: str) -> Iterator[None]:
        """An error meanwhile says where its flag came from."""
        outer, self._place = self._place, f"{place}: "
        try:
            yield
        finally:
            self._place = outer

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: "):
            message += self.suggestion("".join(message.split()[2:3]))
        fail(f"{self._place}{message} (see --help)", status=2)


def _hide_api_key() -> None:
    """Every user of the machine can read a process's arguments."""
    shown = list(sys.orig_argv)
    for index, word in enumerate(sys.orig_argv):
        name, equals, _ = word.partition("=")
        if name in ("--api_key", "--api-key"):
            if equals:
                shown[index] = f"{name}=***"
            else:
                shown[index + 1 : index + 2] = ["***"]
    if shown != sys.orig_argv:
        from setproctitle import setproctitle

        setproctitle(" ".join(shown).encode(errors="backslashreplace").decode())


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


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"must be a JSON object, got {text!r}")
    return value


def name_and_value(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"must be a name, = and a path, got {text!r}")
    return name, value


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
