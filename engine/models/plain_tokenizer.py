"""Builds a common tokenizer with the `tokenizers` library, so that it gives the ids that transformers' would.

Files with any setting that is not listed here are left to transformers, and so are faulty ones.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from engine.models.files import first_file
from engine.text.lazy_tokenizer import NAMED_TOKENS, LazyTokenizer

_GENERIC, _GPT2, _LLAMA, _QWEN2 = "TokenizersBackend", "GPT2Tokenizer", "LlamaTokenizer", "Qwen2Tokenizer"
# For a model type, the class that AutoTokenizer takes for each one that the file may name.
_AS_NAMED = {name: name for name in (_GENERIC, _GPT2, _LLAMA, _QWEN2)} | {"PreTrainedTokenizer": _GENERIC}
_CLASSES = {
    "llama": _AS_NAMED,
    "smollm3": _AS_NAMED,
    "mistral": dict.fromkeys(_AS_NAMED, _GENERIC),
    "qwen2": {_QWEN2: _QWEN2},
    "qwen3": {_QWEN2: _QWEN2},
}
_DEFAULT_TOKENS = {
    _GENERIC: {},
    _GPT2: dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    _LLAMA: {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    _QWEN2: dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"),
}
_SETTINGS = {
    *NAMED_TOKENS,
    *("tokenizer_class", "added_tokens_decoder", "additional_special_tokens", "extra_special_tokens"),
    *("add_prefix_space", "legacy", "chat_template", "split_special_tokens"),
    # These change neither ids nor text. With a tokenizer.json, transformers ignores the first two.
    *("add_bos_token", "add_eos_token", "clean_up_tokenization_spaces", "spaces_between_special_tokens", "errors"),
    *("model_max_length", "model_input_names", "padding_side", "sp_model_kwargs", "use_default_system_prompt"),
    *("vocab_size", "backend", "fast", "is_local", "local_files_only"),
}
_OLDER_FILES = ("special_tokens_map.json", "added_tokens.json")
_LARGEST_PLAIN_MISTRAL = 100_000  # transformers has its own rules for Tekken, the larger vocabulary
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def plain_tokenizer(folder: Path, model_type: str) -> LazyTokenizer | None:
    try:
        return _read(folder, model_type)
    except Exception:  # `tokenizers` raises no narrower kind, and transformers will say what is wrong
        return None


def _read(folder: Path, model_type: str) -> LazyTokenizer | None:
    settings = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
    if (template := folder / "chat_template.jinja").is_file():
        settings["chat_template"] = template.read_text("utf-8")
    kind = _CLASSES[model_type].get(settings["tokenizer_class"].removesuffix("Fast"))
    if kind is None or not _has_plain_settings(folder, settings):
        return None

    serialized = (folder / "tokenizer.json").read_bytes()
    if kind == _LLAMA and b'"ByteLevel"' in serialized:  # the file names the wrong class
        return None
    stored = Tokenizer.from_buffer(serialized)
    backend = stored if kind == _GENERIC else _rebuilt(stored, kind, settings)
    is_tekken = model_type == "mistral" and stored.get_vocab_size() > _LARGEST_PLAIN_MISTRAL
    if backend is None or is_tekken or stored.padding or stored.truncation:
        return None

    # transformers adds or changes tokens where the two files disagree.
    added, settings = stored.get_added_tokens_decoder(), _DEFAULT_TOKENS[kind] | settings
    listed = {int(index): AddedToken(**each) for index, each in settings.get("added_tokens_decoder", {}).items()}
    special = [settings[name] for name in NAMED_TOKENS if settings.get(name) is not None]
    special += settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    if "added_tokens_decoder" in settings and listed != added:
        return None
    if not all(AddedToken(token, special=True) in added.values() for token in special):
        return None
    return LazyTokenizer(backend, special, kind, settings, serialized, str(folder))


def _has_plain_settings(folder: Path, settings: dict[str, Any]) -> bool:
    return (
        settings.keys() <= _SETTINGS
        and not settings.get("split_special_tokens")
        and isinstance(settings.get("extra_special_tokens") or [], list)
        and isinstance(settings.get("chat_template"), str | None)
        and not any((folder / name).exists() for name in ("additional_chat_templates", "chat_template.json"))
        and ("added_tokens_decoder" in settings or first_file(folder, _OLDER_FILES) is None)
    )


def _rebuilt(stored: Tokenizer, kind: str, settings: dict[str, Any]) -> Tokenizer | None:
    """A model's own class keeps the file's vocabulary, merges and post-processor, and replaces the other stages."""
    model, is_llama = stored.model, kind == _LLAMA
    if not isinstance(model, models.BPE) or model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    model.dropout, model.unk_token, model.ignore_merges = None, None, False
    model.fuse_unk = model.byte_fallback = is_llama
    backend, adds_space = Tokenizer(model), settings.get("add_prefix_space")
    backend.post_processor, backend.decoder = stored.post_processor, decoders.ByteLevel()
    if kind == _GPT2:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(adds_space))
    elif kind == _QWEN2:
        words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(adds_space), use_regex=False)
        backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence([words, to_bytes])
    else:
        adds_space = adds_space is None or adds_space
        scheme = "never" if not adds_space else "always" if settings.get("legacy") else "first"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*stages, decoders.Strip(" ", left=1)] if adds_space else stages)
    backend.add_tokens([token for _, token in sorted(stored.get_added_tokens_decoder().items())])
    return backend
