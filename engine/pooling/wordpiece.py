"""Builds BERT's usual tokenizer as transformers would, which takes seconds to import.

Files with any other setting are left to transformers, and so are faulty ones.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from engine.text.lazy_tokenizer import LazyTokenizer

_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_FIXED: dict[str, Any] = _TOKENS | {"truncation_side": "right", "extra_special_tokens": {}, "never_split": None}
_READ = {"tokenizer_class", "do_lower_case", "strip_accents", "tokenize_chinese_chars", "model_max_length"}
# These change no id of a text that is tokenized alone.
_UNUSED = {
    *("name_or_path", "special_tokens_map_file", "do_basic_tokenize", "clean_up_tokenization_spaces"),
    *("backend", "is_local", "local_files_only", "max_length", "stride", "truncation_strategy"),
    *("padding_side", "pad_to_multiple_of", "pad_token_type_id"),
}


class _BertTokenizer(LazyTokenizer):
    def __init__(self, backend: Tokenizer, settings: dict[str, Any], serialized: bytes, folder: Path) -> None:
        super().__init__(backend, list(_TOKENS.values()), "BertTokenizer", _TOKENS | settings, serialized, str(folder))
        self._known |= {
            "model_max_length": int(settings["model_max_length"]),
            "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
            "truncation_side": "right",
        }


def plain_wordpiece(folder: Path) -> LazyTokenizer | None:
    try:
        return _read(folder)
    except Exception:  # `tokenizers` raises no narrower kind, and transformers will say what is wrong
        return None


def _read(folder: Path) -> LazyTokenizer | None:
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    if settings["tokenizer_class"].removesuffix("Fast") != "BertTokenizer" or (folder / "added_tokens.json").exists():
        return None
    stored = Tokenizer.from_buffer(serialized := (folder / "tokenizer.json").read_bytes())
    special = {stored.token_to_id(token): AddedToken(token, special=True) for token in _TOKENS.values()}
    if not _is_usual(folder, settings, stored, special):
        return None
    backend = Tokenizer(models.WordPiece(stored.get_vocab(with_added_tokens=False), unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    backend.add_special_tokens(list(special.values()))
    markers = [(token, backend.token_to_id(token)) for token in ("[CLS]", "[SEP]")]
    backend.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", markers)
    return _BertTokenizer(backend, settings, serialized, folder)


def _is_usual(folder: Path, settings: dict[str, Any], stored: Tokenizer, special: dict[Any, AddedToken]) -> bool:
    listed = {int(index): AddedToken(**each) for index, each in settings.get("added_tokens_decoder", {}).items()}
    older = json.loads(path.read_bytes()) if (path := folder / "special_tokens_map.json").exists() else {}
    return (
        settings.keys() <= {*_FIXED, *_READ, *_UNUSED, "added_tokens_decoder"}
        and all(settings.get(name, value) == value for name, value in _FIXED.items())
        and isinstance(stored.model, models.WordPiece)
        and stored.get_added_tokens_decoder() == special
        and (listed == special if listed else older.items() <= _TOKENS.items())
        and (stored.truncation or {}).get("direction", "right") == "right"
    )
