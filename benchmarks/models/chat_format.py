"""A message as the token ids that every engine is given."""

import json
from pathlib import Path

from jinja2.sandbox import SandboxedEnvironment
from tokenizers import Tokenizer


class ChatFormat:
    """Renders the template itself, because transformers would bring torch into the measuring process."""

    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "tokenizer_config.json").read_text())
        self._template = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(config["chat_template"])
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.stop_token = self._tokenizer.token_to_id(config["eos_token"])

    def prompt(self, message: str) -> list[int]:
        text = self._template.render(messages=[{"role": "user", "content": message}], add_generation_prompt=True)
        return self._tokenizer.encode(text, add_special_tokens=False).ids
