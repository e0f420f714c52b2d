"""Builds the tokenizer that a GGUF file describes, and finds the tokens that end a text."""

from pathlib import Path
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from engine.errors import ModelLoadError
from engine.text.lazy_tokenizer import LazyTokenizer


class _Splitting(NamedTuple):
    """How a byte-level tokenizer cuts a text into words. The file only names it."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # whether a word in the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False  # if the file does not say
    composes: bool = False  # whether the text is first put in Unicode's form NFC


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_BEFORE, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: int) -> str:
    return rf"(?i:{_ENDINGS})|{_BEFORE}\p{{L}}+|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: int, ending: str = "") -> str:
    words = f"{_BEFORE}{_UPPER}*{_LOWER}+{ending}|{_BEFORE}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 olmo": _Splitting((_GPT2,)),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3": _Splitting((_words(3),), whole_words=True, adds_bos=True),
        "dbrx smaug-bpe": _Splitting((_words(3),)),
        "qwen2 deepseek-r1-qwen": _Splitting((_words(1),), composes=True),
        "tekken pixtral": _Splitting((_cased_words(1),), whole_words=True, adds_bos=True),
        "gpt-4o": _Splitting((_cased_words(3, f"(?i:{_ENDINGS})?"),)),
    }.items()
    for name in names.split()
}
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
# A file names one or two of the tokens that end a text, and its model may end a turn with another of these.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<eos>"),
    *("<|end|>", "<|return|>", "<|call|>"),
}
_KEEP_SPACE = ("<unk>", "<s>", "<|endoftext|>")
_TEMPLATE = "tokenizer.chat_template"


class Vocabulary:
    def __init__(self, path: Path, metadata: dict[str, Any]) -> None:
        self._path, self._metadata = path, metadata
        self._tokens: list[str] = self._setting("tokens", [])
        self._types: list[int] = self._setting("token_type", [TokenType.NORMAL] * len(self._tokens))
        pairs = zip(self._tokens, self._types, strict=True)
        self._added = {token: kind for token, kind in pairs if kind in (*_SPECIAL, TokenType.USER_DEFINED)}

    def token_id(self, name: str) -> int | None:
        token = self._setting(f"{name}_token_id")
        return token if isinstance(token, int) and 0 <= token < (len(self._tokens) or 2**31) else None

    def eos_ids(self) -> list[int]:
        ends = _ENDS - {"<|end|>"} if "<|return|>" in self._added else _ENDS  # gpt-oss goes on after it
        ids = [*map(self.token_id, ("eos", "eot", "eom")), *sorted(map(self._tokens.index, ends & self._added.keys()))]
        return [token for token in dict.fromkeys(ids) if token is not None]

    def tokenizer(self) -> LazyTokenizer | None:
        if not self._tokens:
            return None
        size = 1 + max(index for index, kind in enumerate(self._types) if kind != TokenType.UNUSED)
        if len(ids := {token: index for index, token in enumerate(self._tokens[:size])}) != size:
            raise self._refusal("the same token twice")
        for name in ("remove_extra_whitespaces", "precompiled_charsmap"):
            if self._setting(name):
                raise self._refusal(f"the setting tokenizer.ggml.{name}")
        if (kind := self._setting("model")) not in ("gpt2", "llama"):
            raise self._refusal(f"the tokenizer {kind!r}")
        backend, adds_bos = self._byte_level(ids) if kind == "gpt2" else (self._sentencepiece(ids), True)

        named = {name: self._tokens[i] for name, key in _NAMED.items() if (i := self.token_id(key)) is not None}
        special = [token for token, type_ in self._added.items() if type_ in _SPECIAL] + list(named.values())
        # Phi-3's markers swallow the newline after them.
        strips = kind == "llama" and self._metadata["general.architecture"] == "phi3"
        added = dict.fromkeys(self._added, False) | dict.fromkeys(special, True)
        backend.add_tokens(
            [
                AddedToken(token, special=is_special, normalized=False, rstrip=strips and token not in _KEEP_SPACE)
                for token, is_special in added.items()
            ]
        )
        before, after = self._framing("bos", adds_bos), self._framing("eos", False)
        backend.post_processor = processors.TemplateProcessing(
            single=[*before, "$A", *after],
            pair=[*before, "$A", *after, *before, "$B", *after],
            special_tokens=[
                {"id": name, "ids": [i], "tokens": [self._tokens[i]]} for name, i in (before | after).items()
            ],
        )
        settings = named | {"chat_template": self._chat_template(), "clean_up_tokenization_spaces": False}
        return LazyTokenizer(
            backend, special, "TokenizersBackend", settings, backend.to_str().encode(), str(self._path)
        )

    def _byte_level(self, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
        if (splitting := _SPLITTINGS.get(self._setting("pre"))) is None:
            raise self._refusal(f"the pre-tokenizer {self._setting('pre')!r}")
        backend = Tokenizer(models.BPE(ids, self._merges(), ignore_merges=splitting.whole_words))
        stages = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*stages, to_bytes]), decoders.ByteLevel()
        if splitting.composes:
            backend.normalizer = normalizers.NFC()
        return backend, splitting.adds_bos

    def _sentencepiece(self, ids: dict[str, int]) -> Tokenizer:
        unknown = next((token for token, kind in self._added.items() if kind == TokenType.UNKNOWN), None)
        merges = self._merges() or self._merges_by_score(ids)
        backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        adds_space = self._setting("add_space_prefix", True)
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁")] * adds_space + [normalizers.Replace(" ", "▁")]
        )
        stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(stages + [decoders.Strip(" ", left=1)] * adds_space)
        return backend

    def _merges(self) -> list[tuple[str, str]]:
        return [merge.partition(" ")[::2] for merge in self._setting("merges", [])]

    def _merges_by_score(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the pair whose result scores best, and of equal ones the leftmost."""
        scores = self._setting("scores", [0] * len(self._tokens))
        pieces = {token: scores[index] for token, index in ids.items() if self._types[index] == TokenType.NORMAL}
        if len(set(pieces.values())) == 1:  # a file made without the scores has the pieces in their order
            pieces = {token: -ids[token] for token in pieces}
        ranked = sorted(
            (-score, -cut, ids[token], token[:cut], token[cut:])
            for token, score in pieces.items()
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        )
        return [each[3:] for each in ranked]

    def _framing(self, name: str, default: bool) -> dict[str, int]:
        token = self.token_id(name)
        return {name: token} if token is not None and self._setting(f"add_{name}_token", default) else {}

    def _chat_template(self) -> str | dict[str, str] | None:
        named = {
            key.rpartition(".")[2]: text for key, text in self._metadata.items() if key.startswith(f"{_TEMPLATE}.")
        }
        default = self._metadata.get(_TEMPLATE)
        return {"default": default} | named if named and default else default

    def _setting(self, name: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{name}", default)

    def _refusal(self, what: str) -> ModelLoadError:
        return ModelLoadError(
            f"{self._path} has {what}, which is not supported; give the original model as tokenizer or "
            "--tokenizer_id_path"
        )
