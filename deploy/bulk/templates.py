"""Prompt templates: Python format strings, filled from a row's fields."""

import re
import string
from pathlib import Path
from typing import Any

import yaml

from deploy.bulk.errors import RowError
from deploy.bulk.options import FilePath
from deploy.bulk.rows import find_field

_BRACES = "write {{ and }} for a literal brace"


class Template:
    def __init__(self, name: str, text: str) -> None:
        self.text = text
        self._name = name
        try:
            fields = [field for _, field, _, _ in string.Formatter().parse(text) if field is not None]
        except ValueError as error:
            raise ValueError(f"{name}: {error}; {_BRACES}") from None
        self._keys = [re.split(r"[.\[]", field)[0] for field in fields]
        if any(not key or key.isdecimal() or key[0] in "\"' \n" for key in self._keys):
            raise ValueError(f"{name} has braces without a field's name in them; {_BRACES}")
        self.columns = tuple(key for key in self._keys if key != "examples")
        self.reads_inside_columns = fields != self._keys

    def fill(self, fields: dict[str, Any]) -> str:
        values = {"examples": "", **fields}  # NeMo-Skills' templates have this place for few-shot examples
        for key in self._keys:
            if key not in values and (spelled := find_field(fields, key)) in fields:
                values[key] = fields[spelled]
            if values.get(key) is None:
                raise RowError(
                    f"{self._name} needs the field {key!r}, which is {'null' if key in values else 'missing'}"
                )
        try:
            return self.text.format_map(values)
        except (ArithmeticError, LookupError, AttributeError, TypeError, ValueError) as error:
            raise RowError(f"cannot fill {self._name}: {error!r}") from None


def read_prompt_config(path: FilePath) -> tuple[Template, Template | None]:
    """The user template and the system template."""
    try:
        data = Path(path).read_bytes()
        config = yaml.safe_load(data)  # from bytes, it finds the encoding
    except OSError as error:
        raise ValueError(f"cannot read prompt_config {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = "a colon has a no-break space after it" if ":\xa0".encode() in data else " ".join(str(error).split())
        raise ValueError(f"prompt_config {path} is not valid YAML: {problem}") from None
    if not isinstance(config, dict) or not config.get("user"):
        raise ValueError(f"prompt_config {path} must have a line 'user: ...', with a plain space after the colon")
    # NeMo-Skills' files say how examples would be laid out, even when they have none.
    layout = config.get("few_shot_examples")
    if isinstance(layout, dict) and layout.keys() <= {"prefix", "template", "suffix"}:
        del config["few_shot_examples"]
    for key, text in config.items():
        if key not in ("user", "system"):
            raise ValueError(f"prompt_config {path} has the key {key!r}; only user and system are supported")
        if not isinstance(text, str | None):
            raise ValueError(f"{key} in prompt_config {path} must be text: put it in quotes")
    system = Template("the system template", config["system"]) if config.get("system") else None
    return Template("the user template", config["user"]), system
