"""The launcher's flags in a YAML or JSON file.

Values stay the text that was typed and go through the flags' own parser, so `off` and `1.10` mean here what they
mean on the command line.
"""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml
from yaml.constructor import SafeConstructor

from deploy.cli.arguments import ArgumentParser

_NOT_IN_A_FILE = ("config", "add_model", "help")
_NULL, _BOOL = "tag:yaml.org,2002:null", "tag:yaml.org,2002:bool"
# As in text that was copied from a web page. To YAML it is a letter.
_NO_BREAK_SPACE = re.compile(r"[\w -]*:?\N{NO-BREAK SPACE}")


class Entry(NamedTuple):
    key: str
    value: yaml.Node
    place: str  # the file and the line


class ConfigFile(NamedTuple):
    settings: list[Entry]
    models: dict[str, list[Entry]]


def read_config(path: str) -> ConfigFile:
    """Raises `ValueError`."""
    try:
        root = yaml.compose(_read_text(path), yaml.SafeLoader)
        if root is None:
            raise ValueError(f"{path} is empty")
        settings = _entries(root, path, "the file must hold lines such as `port: 8080`")
        models = {}
        for listing in (entry.value for entry in settings if entry.key == "models"):
            for model in _entries(listing, path, "models must hold a line `NAME:` for each model, with no dash"):
                models[model.key] = _model_settings(model, path)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # its own message would quote the line, which may hold the key
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise ValueError(f"{_place(path, error.problem_mark)}: this is not valid YAML: {cause}") from None
    except (yaml.reader.ReaderError, UnicodeDecodeError) as error:
        position = error.start if isinstance(error, UnicodeDecodeError) else error.position
        raise ValueError(f"{path} is not UTF-8 text: {error.reason} at position {position}") from None
    except RecursionError:
        raise ValueError(f"{path} nests too deeply") from None
    _refuse_repeats(settings := [entry for entry in settings if entry.key != "models"])
    return ConfigFile(settings, models)


def apply_entries(parser: ArgumentParser, flags: argparse.Namespace, entries: Sequence[Entry]) -> None:
    """Exits on a bad one."""
    for entry in entries:
        with parser.reading(entry.place):
            try:
                _apply(parser, flags, _flag(entry), entry.value)
            except (ValueError, TypeError, yaml.YAMLError) as error:
                parser.error(f"{entry.key} {error}")


def _read_text(path: str) -> str:
    text = (data := Path(path).read_bytes()).decode(json.detect_encoding(data))
    for number, line in enumerate(text.split("\n"), 1):
        if _NO_BREAK_SPACE.match(line):
            raise ValueError(f"{path}, line {number}: this has a no-break space; type an ordinary one in its place")
    return text.expandtabs() if text.lstrip().startswith("{") else text  # JSON may be indented with tabs


def _apply(parser: ArgumentParser, flags: argparse.Namespace, flag: str, value: yaml.Node) -> None:
    action = parser.action_of(flag)
    if action is None or action.dest in _NOT_IN_A_FILE:
        raise ValueError(f"is not a setting{parser.suggestion(flag).replace('--', '')}")
    if value.tag == _NULL:
        if not value.value:
            raise ValueError("has no value; write null for the default")
        setattr(flags, action.dest, parser.get_default(action.dest))
    elif action.nargs == "+":
        parser.parse_args([flag, *_words(value)], flags)
    elif action.nargs != 0:
        if isinstance(value, yaml.CollectionNode) and action.type in (None, int, float):
            raise ValueError("takes one value, and no list or mapping")
        parser.parse_args([f"{flag}={_word(value)}"], flags)
    elif value.tag != _BOOL:
        raise ValueError("must be true or false, without quotes")
    elif SafeConstructor().construct_object(value):
        parser.parse_args([flag], flags)
    elif parser.action_of(opposite := f"--no_{flag[2:]}"):
        parser.parse_args([opposite], flags)
    elif action.const is True:
        setattr(flags, action.dest, False)


def _words(value: yaml.Node) -> list[str]:
    if isinstance(value, yaml.MappingNode):
        return [f"{_word(name)}={_word(each)}" for name, each in value.value]
    return list(map(_word, value.value if isinstance(value, yaml.SequenceNode) else [value]))


def _word(value: yaml.Node) -> str:
    if isinstance(value, yaml.ScalarNode):
        return value.value
    return json.dumps(SafeConstructor().construct_document(value))


def _model_settings(model: Entry, path: str) -> list[Entry]:
    if isinstance(model.value, yaml.ScalarNode):
        return [model._replace(key="model")]
    _refuse_repeats(settings := _entries(model.value, path, f"{model.key} must hold a model, or lines of settings"))
    return settings


def _entries(node: yaml.Node, path: str, expectation: str) -> list[Entry]:
    if not isinstance(node, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
        raise ValueError(f"{_place(path, node.start_mark)}: {expectation}")
    written = set()
    for key, _ in node.value:
        if key.value in written:
            raise ValueError(f"{_place(path, key.start_mark)}: {key.value} is given twice")
        written.add(key.value)
    merged = yaml.MappingNode(node.tag, list(node.value))
    SafeConstructor().flatten_mapping(merged)  # what `<<: *anchor` brings comes first, and so gives way
    entries = {key.value: Entry(key.value, value, _place(path, key.start_mark)) for key, value in merged.value}
    return list(entries.values())


def _refuse_repeats(settings: Sequence[Entry]) -> None:
    """Under two spellings."""
    flags = list(map(_flag, settings))
    for index, entry in enumerate(settings):
        if flags[index] in flags[:index]:
            raise ValueError(f"{entry.place}: {entry.key} is given twice")


def _flag(entry: Entry) -> str:
    return "--" + entry.key.removeprefix("--").replace("-", "_")


def _place(path: str, mark: yaml.Mark | None) -> str:
    return path if mark is None else f"{path}, line {mark.line + 1}"
