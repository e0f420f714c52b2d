"""Stands in for a transformers tokenizer, which it loads only when asked for something that the engine never needs."""

import copy
import inspect
import json
import tempfile
import threading
from pathlib import Path
from typing import Any

import tokenizers

NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

# Also for the import: a thread that waits for another to import transformers gets a module without its classes.
_loading = threading.Lock()


class LazyTokenizer:
    """Once transformers' tokenizer is loaded it answers everything, so that a caller's changes to it take effect."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: list[str],
        class_name: str,
        settings: dict[str, Any],
        serialized: bytes,
        name_or_path: str,
    ) -> None:
        """`settings` and `serialized` are the two files, which may be gone or changed by the time they are needed."""
        self._backend, self._class_name, self._settings, self._serialized = backend, class_name, settings, serialized
        self._loaded: Any = None
        self._renderer: Any = None
        self._named: dict[str, Any] = {name: settings.get(name) for name in NAMED_TOKENS}
        added = backend.get_added_tokens_decoder()
        ids = {added[index].content: index for index in sorted(added)}
        self._known = {
            **self._named,
            **{f"{name}_id": ids.get(token) for name, token in self._named.items()},
            "added_tokens_decoder": added,
            "all_special_ids": [ids[token] for token in dict.fromkeys(special_tokens)],
            "backend_tokenizer": backend,
            "chat_control_tokens": None,
            "chat_template": settings.get("chat_template"),
            "get_added_vocab": ids.copy,
            "get_vocab": backend.get_vocab,
            "is_fast": True,
            "name_or_path": name_or_path,
        }

    def encode(self, text: Any, *more: Any, add_special_tokens: bool = True, **options: Any) -> Any:
        if self._loaded is None and isinstance(text, str) and not more and options.keys() <= {"verbose"}:
            # Of the two, only the form for a batch releases the GIL.
            return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return self._load().encode(text, *more, add_special_tokens=add_special_tokens, **options)

    def apply_chat_template(self, *arguments: Any, **options: Any) -> Any:
        tokenizer = self._load() if options.get("tokenize", True) else self._for_rendering()
        return tokenizer.apply_chat_template(*arguments, **options)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes it for the tokenizer that it stands in for."""
        return type(self._load())

    def __getattr__(self, name: str) -> Any:
        return self._known[name] if self._loaded is None and name in self._known else getattr(self._load(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._load(), name, value)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._load()(*arguments, **options)

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._load(),)

    def _for_rendering(self) -> Any:
        """transformers runs every template, in its sandbox. For that it needs the special tokens and no vocabulary."""
        with _loading:
            if self._renderer is None:
                from transformers import TokenizersBackend

                empty = tokenizers.Tokenizer(tokenizers.models.BPE())
                template = self._known["chat_template"]
                self._renderer = TokenizersBackend(tokenizer_object=empty, chat_template=template, **self._named)
        return self._renderer

    def _load(self) -> Any:
        with _loading:
            if self._loaded is None:
                import transformers

                with tempfile.TemporaryDirectory() as folder:
                    Path(folder, "tokenizer.json").write_bytes(self._serialized)
                    Path(folder, "tokenizer_config.json").write_text(json.dumps(self._settings))
                    loaded = getattr(transformers, self._class_name).from_pretrained(folder)
                loaded.name_or_path = self._known["name_or_path"]
                self._loaded = self._renderer = loaded
        return self._loaded


def as_transformers(tokenizer: Any) -> Any:
    """For a caller who may ask for its type. Anything but a `LazyTokenizer` is returned as it is."""
    return tokenizer._load() if isinstance(tokenizer, LazyTokenizer) else tokenizer


def class_name(tokenizer: Any) -> str:
    return tokenizer._class_name if isinstance(tokenizer, LazyTokenizer) else type(tokenizer).__name__


def template_arguments(tokenizer: Any) -> set[str]:
    """The names that `apply_chat_template` takes for itself."""
    renderer = tokenizer._for_rendering() if isinstance(tokenizer, LazyTokenizer) else tokenizer
    return set(inspect.signature(renderer.apply_chat_template).parameters)
