"""A checkpoint's own tokenizer, and whether a tokenizer fits the model's vocabulary."""

import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

from engine.errors import ModelLoadError
from engine.models.files import reading
from engine.models.megatron.settings import Settings
from engine.models.megatron.storage import Folder, Span

logger = logging.getLogger(__name__)

MAX_TOKENS_PAST_END = 256
MAX_SPARE_ROWS = 1024  # of the embedding, beyond the tokenizer's ids and Megatron's own padding

_VOCABULARIES = ("tokenizer.json", "merges.txt", "tokenizer.model")
_COMPANIONS = (
    "vocab.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_MORE_TEMPLATES = "additional_chat_templates"


def find_tokenizer(root: Folder) -> tuple[Folder, dict[str, Span]] | None:
    """Its folder, and its files under the names that transformers expects. NeMo puts a prefix before those."""
    endings = {name: name for name in _VOCABULARIES + _COMPANIONS} | {".model": "tokenizer.model"}
    for folder in (root / "tokenizer", root / "context" / "nemo_tokenizer", root / "context", root):
        names = [name for name in folder.names() if not name.startswith(".")]
        files = {usual: folder.file(name) for name in names for end, usual in endings.items() if name.endswith(end)}
        templates = folder / _MORE_TEMPLATES
        files |= {f"{_MORE_TEMPLATES}/{name}": templates.file(name) for name in templates.names()}
        if any(map(files.get, _VOCABULARIES)):
            return folder, {name: file for name, file in files.items() if file}
    return None


def load_tokenizer(folder: Folder, files: dict[str, Span]) -> Any:
    import transformers

    is_sentencepiece = "tokenizer.model" in files and "tokenizer.json" not in files
    if is_sentencepiece and not transformers.is_sentencepiece_available():
        raise ModelLoadError(
            f"{files['tokenizer.model']} needs the package sentencepiece; install it, or give another tokenizer"
        )
    # Copies serve an archive as well as a folder, and leave behind any code that came with the tokenizer.
    with reading(f"the tokenizer in {folder}"), tempfile.TemporaryDirectory(prefix="tideloop-tokenizer-") as copies:
        Path(copies, _MORE_TEMPLATES).mkdir()
        for name, file in files.items():
            with file.open() as source, Path(copies, name).open("wb") as copy:
                shutil.copyfileobj(source, copy)
        if "tokenizer_config.json" in files:
            tokenizer = transformers.AutoTokenizer.from_pretrained(copies, trust_remote_code=False)
        elif is_sentencepiece or "tokenizer.json" in files:  # Llama's class would assume Llama's handling of spaces
            tokenizer = transformers.TokenizersBackend.from_pretrained(copies)
        else:
            tokenizer = transformers.GPT2Tokenizer.from_pretrained(copies)
    tokenizer.name_or_path = str(folder)
    return tokenizer


def fits(tokenizer: Any, settings: Settings, rows: int) -> bool:
    ids, end = tokenizer.get_vocab().values(), settings.vocab_size or rows
    past_end = {token for token in ids if token >= end}
    spare = MAX_SPARE_ROWS + settings.make_vocab_size_divisible_by * settings.tensor_model_parallel_size
    only_special = len(past_end) <= MAX_TOKENS_PAST_END and past_end <= tokenizer.added_tokens_decoder.keys()
    return only_special and max(ids, default=0) + 1 >= end - spare


def fit_vocabulary(tokenizer: Any, settings: Settings, rows: int) -> int:
    """How many of the embedding's rows are tokens. The rest is padding, which must never be generated."""
    end = settings.vocab_size or rows
    if tokenizer is None:
        return end
    size = max(tokenizer.get_vocab().values(), default=0) + 1
    if not fits(tokenizer, settings, rows):
        raise ModelLoadError(
            f"the tokenizer {tokenizer.name_or_path} is another model's: "
            f"it has {size:,} tokens, and this model's vocabulary has {end:,}"
        )
    if size > end:
        logger.warning(
            "The tokenizer has %d special tokens past the end of the model's vocabulary, such as %r; "
            "prompts cannot use them",
            size - end,
            tokenizer.convert_ids_to_tokens(size - 1),
        )
    return settings.vocab_size or min(size, rows)


def require_same_ids(given: Any, own: Any) -> None:
    """Catches another model's tokenizer of about the right size. Renamed special tokens are fine."""
    vocabulary, expected = given.get_vocab(), own.get_vocab()
    if 2 * sum(vocabulary.get(token) == number for token, number in expected.items()) < len(expected):
        raise ModelLoadError(
            f"the tokenizer {given.name_or_path} is another model's: "
            f"most of its ids differ from those of the checkpoint's own, in {own.name_or_path}"
        )
