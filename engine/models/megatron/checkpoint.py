"""A Megatron or NeMo checkpoint, presented as a Hugging Face one."""

import json
import logging
from pathlib import Path
from typing import Any

from engine.errors import ModelLoadError
from engine.models.files import reading, trim_heap
from engine.models.megatron.families import build_config, choose_family
from engine.models.megatron.frameworks import read_settings
from engine.models.megatron.layout import find_layout
from engine.models.megatron.parameters import EMBEDDING, Parameters
from engine.models.megatron.settings import Settings
from engine.models.megatron.storage import Folder
from engine.models.megatron.tensors import MegatronTensors
from engine.models.megatron.tokenizer import find_tokenizer, fit_vocabulary, fits, load_tokenizer, require_same_ids
from engine.models.megatron.torch_dist import Index

logger = logging.getLogger(__name__)


class MegatronCheckpoint:
    """Opening one checks the settings, and every tensor's shape and place on disk. It reads no weights."""

    has_own_code = False

    def __init__(self, path: Path, tokenizer: Any = None) -> None:
        """A loaded `tokenizer` replaces the checkpoint's own. It is needed now, to tell tokens from padding."""
        layout = find_layout(path.resolve())
        index = Index(layout.weights)
        stored = read_settings(layout, index)
        settings = stored.validate()
        parameters = Parameters(index, settings)
        embedding = parameters.peek(EMBEDDING)
        if settings.vocab_size > (rows := embedding.shape[0]):
            raise ModelLoadError(
                f"{stored.source} sets vocab_size={settings.vocab_size}, but the embedding has {rows} rows"
            )

        self.tokenizer = tokenizer = _choose_tokenizer(layout.root, tokenizer, settings, rows)
        vocab_size = fit_vocabulary(tokenizer, settings, rows)
        special = {name: getattr(tokenizer, name, None) for name in ("bos_token_id", "eos_token_id")}
        special = {name: token if token is not None and token < vocab_size else None for name, token in special.items()}
        family = choose_family(stored, settings, tokenizer)
        with reading(stored.source):
            self.config = build_config(
                family, settings, vocab_size=vocab_size, dtype=embedding.dtype, pad_token_id=None, **special
            )
        self.tensors = MegatronTensors(parameters, settings, self.config)
        self.generation_config = _generation_config(layout.root)
        trim_heap()  # of the parsed index and vocabulary
        if tokenizer is None:
            logger.warning(
                "%s has no tokenizer, so prompts must be token ids; give one as tokenizer or --tokenizer_id_path%s",
                layout.root,
                f" (it was trained with {stored.tokenizer_name!r})" if stored.tokenizer_name else "",
            )

    def load_tokenizer(self) -> Any:
        return self.tokenizer


def _choose_tokenizer(root: Folder, given: Any, settings: Settings, rows: int) -> Any:
    if (found := find_tokenizer(root)) is None:
        return given
    if given is None:
        return load_tokenizer(*found)
    try:
        own = load_tokenizer(*found)
    except ModelLoadError:  # which may be why another was given
        return given
    if fits(own, settings, rows):
        require_same_ids(given, own)
    return given


def _generation_config(root: Folder) -> dict[str, Any]:
    for folder in (root / "context" / "artifacts", root / "context", root / "tokenizer", root):
        if source := folder.file("generation_config.json"):
            with reading(source):
                return dict(json.loads(source.read_settings()))
    return {}
