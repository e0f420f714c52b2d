"""The two ways to know another program's flag that has no twin here.

One that cannot change what is served is accepted with a note. One that asks for something else is refused.
"""

import argparse
from collections.abc import Mapping
from typing import Any

Reasons = Mapping[str, str]  # by a flag's names, with spaces between them


def add_without_effect(parser: argparse.ArgumentParser, reasons: Reasons, **options: Any) -> None:
    """Each that is used adds to `notes`, unless its value is `neutral`."""
    _add(parser, _Note, reasons, options)


def add_refused(parser: argparse.ArgumentParser, reasons: Reasons, **options: Any) -> None:
    """Each is an error, unless its value is `neutral`."""
    _add(parser, _Refusal, reasons, options)


def _add(parser: argparse.ArgumentParser, action: type["_Foreign"], reasons: Reasons, options: dict[str, Any]) -> None:
    hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
    for names, reason in reasons.items():
        parser.add_argument(*names.split(), action=action, reason=reason, **hidden, **options)


class _Foreign(argparse.Action):
    def __init__(self, reason: str, neutral: Any = argparse.SUPPRESS, **options: Any) -> None:
        super().__init__(**options)
        self.reason, self.neutral = reason, neutral


class _Note(_Foreign):
    def __call__(self, parser: argparse.ArgumentParser, flags: Any, value: Any, name: str | None = None) -> None:
        if value != self.neutral:
            name = name if str(name).startswith("--") else next(each for each in self.option_strings if "--" in each)
            flags.notes = [*flags.notes, f"{name} has no effect: {self.reason}"]


class _Refusal(_Foreign):
    def __call__(self, parser: argparse.ArgumentParser, flags: Any, value: Any, name: str | None = None) -> None:
        if value != self.neutral:
            raise argparse.ArgumentError(self, f"cannot apply: {self.reason}")
